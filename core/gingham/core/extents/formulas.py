"""Numbers that follow from the sizes of open axes, in a form in which equal ones look the same.

An integer is a polynomial of atoms: axes, quotients, limits and roundings. So the length that a
"same" convolution of stride 2 leaves is `(n + 1) // 2`, however the padding was worked out.
"""

from __future__ import annotations

import functools
import hashlib
import math
import operator
import weakref
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, ClassVar

FUNCTIONS: dict[str, Callable[..., Any]] = {
    "FloorDiv": operator.floordiv, "Max": max, "Min": min, "Add": operator.add,
    "Mul": operator.mul, "Div": operator.truediv, "Pow": math.pow, "Sqrt": math.sqrt,
    "Log": math.log, "Exp": math.exp, "Float": float, "Floor": math.floor, "Ceil": math.ceil,
    "Round": round,
}  # fmt: skip
ROUNDINGS = ("Floor", "Ceil", "Round")
_PROOF_DEPTH = 6  # Atoms that one bound looks into. Each limit may double the work.
_remembered = functools.lru_cache(2**13, typed=True)


class Formula:
    """Equal ones are one object. `op` is one of `FUNCTIONS`, or else:

    | op   | operands                                 |
    |------|------------------------------------------|
    | axis | its number, and the least that it can be |
    | sum  | pairs of a factor and some atoms         |
    | call | any function, and its arguments          |
    """

    __slots__ = ("__weakref__", "inner", "is_float", "key", "op", "operands")
    _made: ClassVar[weakref.WeakValueDictionary[str, Formula]] = weakref.WeakValueDictionary()
    op: str
    operands: tuple[Any, ...]
    is_float: bool
    inner: list[Formula]
    key: tuple[int, str]  # Orders them, each after its `inner` ones, alike in every process.

    def __new__(cls, op: str, operands: tuple[Any, ...], is_float: bool = False) -> Formula:
        name = hashlib.sha1(f"{op}{operands}".encode()).hexdigest()
        if (self := cls._made.get(name)) is not None:
            return self
        self = object.__new__(cls)
        self.op, self.operands, self.is_float = op, operands, is_float
        parts = [atom for _, atoms in operands for atom in atoms] if op == "sum" else operands
        self.inner = [each for each in parts if type(each) is Formula]
        self.key = max([each.key[0] + 1 for each in self.inner], default=0), name
        return cls._made.setdefault(name, self)

    def __repr__(self) -> str:
        return self.key[1]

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


@_remembered
def add(a: Number, b: Number) -> Number:
    if is_float(a) or is_float(b):
        return applied("Add", a, b)
    terms = terms_of(a)
    for atoms, factor in terms_of(b).items():
        terms[atoms] = terms.get(atoms, 0) + factor
    return _summed(terms)


@_remembered
def multiply(a: Number, b: Number) -> Number:
    if is_float(a) or is_float(b):
        return applied("Mul", a, b)
    terms: Terms = defaultdict(int)
    for left, one in terms_of(a).items():
        for right, other in terms_of(b).items():
            terms[tuple(sorted(left + right))] += one * other
    return _summed(terms)


@_remembered
def subtract(a: Number, b: Number) -> Number:
    return add(a, multiply(-1, b))


@_remembered
def floor_divide(a: Number, b: Number) -> Number:
    if is_float(a) or is_float(b):
        return applied("Float", applied("Floor", applied("Div", a, b)))
    if type(b) is Formula:
        whole, left = long_division(a, b)
        is_exact = left == 0 or (least(left) >= 0 and least(subtract(b, left)) > 0)
        return whole if is_exact else applied("FloorDiv", a, b)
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


@_remembered
def long_division(a: Number, b: Number) -> tuple[Number, Number]:
    """Divide polynomials. What is left may be negative, or larger than `b`."""

    def leading(x: Number) -> tuple[tuple[Formula, ...], int]:
        return max(terms_of(x).items(), key=lambda term: (len(term[0]), term[0][::-1]))

    total, left, (divisors, divisor) = 0, 0, leading(b)
    while a != 0:
        atoms, factor = leading(a)
        if factor // divisor and Counter(divisors) <= Counter(atoms):
            rest = tuple((Counter(atoms) - Counter(divisors)).elements())
            term = _summed({rest: factor // divisor})
            total, a = add(total, term), subtract(a, multiply(term, b))
        else:
            term = _summed({atoms: factor})
            left, a = add(left, term), subtract(a, term)
    return total, left


def modulo(a: Number, b: Number) -> Number:
    return subtract(a, multiply(b, floor_divide(a, b)))


def maximum(a: Number, b: Number) -> Number:
    return _limit("Max", a, b, a, b)


def minimum(a: Number, b: Number) -> Number:
    return _limit("Min", a, b, b, a)


@_remembered
def _limit(op: str, a: Number, b: Number, if_more: Number, if_less: Number) -> Number:
    if least(subtract(a, b)) >= 0:
        return if_more
    return if_less if least(subtract(b, a)) >= 0 else applied(op, *sorted((a, b), key=repr))


def truncate(x: Number) -> Number:
    if least(x) >= 0 or not is_float(x):
        return applied("Floor", x)
    return add(applied("Floor", maximum(x, 0.0)), applied("Ceil", minimum(x, 0.0)))


@_remembered
def least(x: Number, depth: int = _PROOF_DEPTH) -> float:
    """Return a number that `x` is never below."""
    if type(x) is not Formula:
        return x
    if x.is_float:
        is_signed = x.op in ("Log", "call") or min(map(least, x.operands)) < 0
        return -math.inf if is_signed and x.op not in ("Sqrt", "Exp") else 0
    terms = terms_of(x)
    bound = _least_sum(terms)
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


def _least_sum(terms: Terms) -> float:
    """Write each atom as its least value and an excess. No excess may then lower the sum."""
    excesses: dict[tuple[Formula, ...], float] = defaultdict(int)
    for atoms, factor in terms.items():
        parts: list[tuple[tuple[Formula, ...], float]] = [((), factor)]
        for atom in atoms:
            if math.isinf(low := _least_atom(atom)):
                return -math.inf
            parts = [x for kept, n in parts for x in ((kept, n * low), ((*kept, atom), n))]
        for kept, n in parts:
            excesses[kept] += n
    bound = excesses.pop((), 0)
    return bound if min(excesses.values(), default=0) >= 0 else -math.inf


@_remembered
def _least_atom(atom: Formula) -> float:
    if atom.op not in FUNCTIONS:
        return atom.operands[1] if atom.op == "axis" else -math.inf
    lows = [least(each) for each in atom.operands]
    if atom.op in ("Max", "Min"):
        return FUNCTIONS[atom.op](lows)
    if min(lows) < 0:
        return -math.inf
    return lows[0] // lows[1] if type(atom.operands[-1]) is int else 0


def parts_of(numbers: Iterable[Number]) -> list[Formula]:
    """Return the formulas among some numbers, and all that they are made of, inner ones first."""
    found = {each for each in numbers if type(each) is Formula}
    pending = list(found)
    while pending:
        new = set(pending.pop().inner) - found
        found |= new
        pending += new
    return sorted(found, key=lambda each: each.key)


def substituted(x: Number, known: dict[Formula, Number]) -> Number:
    """Return `x` with other formulas for the axes in `known`, which keeps what is worked out."""
    if type(x) is not Formula:
        return x
    if x not in known:
        of = functools.partial(substituted, known=known)
        if x.op == "sum":
            terms = [functools.reduce(multiply, map(of, atoms), n) for n, atoms in x.operands]
            known[x] = functools.reduce(add, terms)
        elif x.op in FUNCTIONS:
            known[x] = _SIMPLIFYING.get(x.op, functools.partial(applied, x.op))(
                *map(of, x.operands)
            )
        else:
            known[x] = Formula(x.op, tuple(map(of, x.operands)), x.is_float)
    return known[x]


_SIMPLIFYING: Mapping[str, Callable[..., Number]] = {
    "FloorDiv": floor_divide,
    "Max": maximum,
    "Min": minimum,
}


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
        elif x.op == "call":
            known[x] = x.operands[0](*map(of, x.operands[1:]))
        else:
            known[x] = FUNCTIONS[x.op](*map(of, x.operands))
    return known[x]


def evaluator(numbers: Sequence[Number]) -> Callable[[Sequence[int]], list[Any]]:
    """Return `value_of` for many numbers, as straight code. It is fifty times as fast."""
    names: dict[Formula, str] = {}
    constants: dict[str, Any] = {}

    def name_of(x: Any) -> str:
        if type(x) is Formula:
            return names[x]
        constants[name := f"c{len(constants)}"] = x
        return f"({x})" if type(x) is int else name

    lines = ["def evaluate(sizes):"]
    for each in parts_of(numbers):
        if each.op == "axis":
            text = f"sizes[{each.operands[0]}]"
        elif each.op == "sum":
            text = "+".join("*".join(map(name_of, (n, *atoms))) for n, atoms in each.operands)
        else:
            called = each.operands if each.op == "call" else (FUNCTIONS[each.op], *each.operands)
            text = f"{name_of(called[0])}({','.join(map(name_of, called[1:]))})"
        names[each] = f"v{len(names)}"
        lines.append(f" {names[each]} = {text}")
    lines.append(f" return [{','.join(map(name_of, numbers))}]")
    exec("\n".join(lines), constants)
    return constants.pop("evaluate")
