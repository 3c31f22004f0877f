"""Numbers that follow from the sizes of open axes, in a form in which equal ones look the same.

An integer is a polynomial of atoms: axes, quotients, limits and roundings. So the length that a
"same" convolution of stride 2 leaves is `(n + 1) // 2`, however the padding was worked out.
"""

from __future__ import annotations

import functools
import hashlib
import math
import operator
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

FUNCTIONS: dict[str, Callable[..., Any]] = {
    "FloorDiv": operator.floordiv, "Max": max, "Min": min, "Add": operator.add,
    "Mul": operator.mul, "Div": operator.truediv, "Pow": math.pow, "Sqrt": math.sqrt,
    "Log": math.log, "Exp": math.exp, "Float": float, "Floor": math.floor, "Ceil": math.ceil,
    "Round": round,
}  # fmt: skip
ROUNDINGS = ("Floor", "Ceil", "Round")
_PROOF_DEPTH = 6  # Atoms that one bound looks into. Each limit may double the work.


class Formula:
    """`op` is "axis", "sum" of terms, "tensor" for a scalar's graph, or one of `FUNCTIONS`."""

    __slots__ = ("is_float", "key", "op", "operands")

    def __init__(self, op: str, operands: tuple[Any, ...], is_float: bool = False) -> None:
        self.op, self.operands, self.is_float = op, operands, is_float
        inner = [atom for _, atoms in operands for atom in atoms] if op == "sum" else operands
        depth = max([each.key[0] + 1 for each in inner if type(each) is Formula], default=0)
        self.key: tuple[int, str] = depth, hashlib.sha1(f"{op}{operands}".encode()).hexdigest()

    def __repr__(self) -> str:
        return self.key[1]

    def __hash__(self) -> int:
        return hash(self.key)

    def __eq__(self, other: object) -> bool:
        return type(other) is Formula and self.key == other.key

    def __lt__(self, other: Formula) -> bool:
        return self.key < other.key


Number = Any  # An int, a float or a Formula.
Terms = dict[tuple[Formula, ...], int]
"""A factor for each product of atoms, which are sorted."""


def is_float(x: Number) -> bool:
    return x.is_float if type(x) is Formula else isinstance(x, float)


def terms_of(x: Number) -> Terms:
    if type(x) is not Formula:
        return {(): x} if x else {}
    return {atoms: factor for factor, atoms in x.operands} if x.op == "sum" else {(x,): 1}


def _summed(terms: Terms) -> Number:
    kept = [(terms[atoms], atoms) for atoms in sorted(terms) if terms[atoms]]
    match kept:
        case []:
            return 0
        case [(constant, ())]:
            return constant
        case [(1, (atom,))]:
            return atom
    return Formula("sum", tuple(kept))


def applied(op: str, *operands: Number) -> Number:
    """Return one of `FUNCTIONS` as it is written. Floats are never regrouped."""
    if not any(type(each) is Formula for each in operands):
        return FUNCTIONS[op](*operands)
    if op in (*ROUNDINGS, "Float") and is_float(operands[0]) == (op == "Float"):
        return operands[0]
    is_whole = op in ("FloorDiv", "Max", "Min") and not any(map(is_float, operands))
    return Formula(op, operands, not (is_whole or op in ROUNDINGS))


def add(a: Number, b: Number) -> Number:
    if is_float(a) or is_float(b):
        return applied("Add", a, b)
    terms = terms_of(a)
    for atoms, factor in terms_of(b).items():
        terms[atoms] = terms.get(atoms, 0) + factor
    return _summed(terms)


def multiply(a: Number, b: Number) -> Number:
    if is_float(a) or is_float(b):
        return applied("Mul", a, b)
    terms: Terms = defaultdict(int)
    for left, one in terms_of(a).items():
        for right, other in terms_of(b).items():
            terms[tuple(sorted(left + right))] += one * other
    return _summed(terms)


def subtract(a: Number, b: Number) -> Number:
    return add(a, multiply(-1, b))


def floor_divide(a: Number, b: Number) -> Number:
    if is_float(a) or is_float(b):
        return applied("Float", applied("Floor", applied("Div", a, b)))
    if type(b) is Formula:
        return applied("FloorDiv", a, b) if (exact := _quotient(a, b)) is None else exact
    if b < 0:
        return floor_divide(multiply(-1, a), -b)
    whole = _summed({atoms: factor // b for atoms, factor in terms_of(a).items()})
    rest = terms_of(subtract(a, multiply(whole, b)))
    common = math.gcd(b, *[factor for atoms, factor in rest.items() if atoms])
    offset, divisor = rest.pop((), 0) // common, b // common
    part = _summed({atoms: factor // common for atoms, factor in rest.items()})
    if type(part) is Formula and part.op == "FloorDiv" and type(part.operands[1]) is int:
        inner, first = part.operands
        return add(whole, floor_divide(add(inner, offset * first), first * divisor))
    return add(whole, applied("FloorDiv", add(part, offset), divisor))


def _quotient(a: Number, b: Formula) -> Number | None:
    """Divide polynomials, if that leaves nothing."""

    def leading(x: Number) -> tuple[tuple[Formula, ...], int]:
        return max(terms_of(x).items(), key=lambda term: (len(term[0]), term[0][::-1]))

    total, (divisors, divisor) = 0, leading(b)
    while a != 0:
        atoms, factor = leading(a)
        if factor % divisor or any(atoms.count(each) < divisors.count(each) for each in divisors):
            return None
        left = list(atoms)
        for each in divisors:
            left.remove(each)
        term = _summed({tuple(left): factor // divisor})
        total, a = add(total, term), subtract(a, multiply(term, b))
    return total


def modulo(a: Number, b: Number) -> Number:
    return subtract(a, multiply(b, floor_divide(a, b)))


def maximum(a: Number, b: Number) -> Number:
    return _limit("Max", a, b, a, b)


def minimum(a: Number, b: Number) -> Number:
    return _limit("Min", a, b, b, a)


def _limit(op: str, a: Number, b: Number, if_more: Number, if_less: Number) -> Number:
    if least(subtract(a, b)) >= 0:
        return if_more
    return if_less if least(subtract(b, a)) >= 0 else applied(op, *sorted((a, b), key=repr))


def truncate(x: Number) -> Number:
    if least(x) >= 0 or not is_float(x):
        return applied("Floor", x)
    return add(applied("Floor", maximum(x, 0.0)), applied("Ceil", minimum(x, 0.0)))


@functools.lru_cache(4096)
def least(x: Number, depth: int = _PROOF_DEPTH) -> float:
    """Return a number that `x` is never below, while each open axis has at least one element."""
    if type(x) is not Formula:
        return x
    if x.is_float:
        is_signed = x.op in ("Log", "tensor") or min(map(least, x.operands)) < 0
        return -math.inf if is_signed and x.op not in ("Sqrt", "Exp") else 0
    terms = terms_of(x)
    bound = sum(_least_term(factor, atoms) for atoms, factor in terms.items())
    single = [atoms[0] for atoms in terms if len(atoms) == 1 and atoms[0].op in FUNCTIONS]
    if not single or not depth:
        return bound
    atom = max(single)
    factor = terms.pop((atom,))
    rest = _summed(terms)
    if atom.op in ("Max", "Min"):  # It is one of its operands, and no worse than either.
        ends = [least(add(rest, multiply(factor, each)), depth - 1) for each in atom.operands]
        return max(bound, (max if (factor > 0) == (atom.op == "Max") else min)(ends))
    if atom.op == "FloorDiv" and type(divisor := atom.operands[1]) is int:
        scaled = least(add(multiply(rest, divisor), multiply(factor, atom.operands[0])), depth - 1)
        lost = max(factor, 0) * (divisor - 1)
        return bound if math.isinf(scaled) else max(bound, -((lost - scaled) // divisor))
    return bound


def greatest(x: Number) -> float:
    return -least(multiply(-1, x))


def _least_term(factor: int, atoms: tuple[Formula, ...]) -> float:
    lows = list(map(_least_atom, atoms))
    if atoms and (factor < 0 or (len(atoms) > 1 and min(lows) < 0)):
        return -math.inf
    return factor * math.prod(lows)


def _least_atom(atom: Formula) -> float:
    if atom.op in ("axis", "tensor"):
        return 1 if atom.op == "axis" else -math.inf
    lows = [least(each) for each in atom.operands]
    if atom.op in ("Max", "Min"):
        return FUNCTIONS[atom.op](lows)
    if min(lows) < 0:
        return -math.inf
    return lows[0] // lows[1] if type(atom.operands[-1]) is int else 0


def value_of(x: Number, sizes: Sequence[int], known: dict[Formula, Any]) -> Any:
    """`known` keeps what has been worked out for these sizes."""
    if type(x) is not Formula:
        return x
    if x not in known:
        of = functools.partial(value_of, sizes=sizes, known=known)
        if x.op == "axis":
            known[x] = sizes[x.operands[0]]
        elif x.op == "sum":
            known[x] = sum(factor * math.prod(map(of, atoms)) for factor, atoms in x.operands)
        elif x.op == "tensor":
            known[x] = x.operands[0].value(of)
        else:
            known[x] = FUNCTIONS[x.op](*map(of, x.operands))
    return known[x]
