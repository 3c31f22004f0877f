"""The terms of a formula: one scalar for each point of an index space, from reads of tensors."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from gingham.core.ops import Cast, Node, views
from gingham.core.ops.graph import ancestors
from gingham.formulas.subscripts import Bound, Extents, Read, Subscript, masked


@dataclass(frozen=True)
class Terms:
    """`value` is computed from scalar parameters, each of which stands for a read.

    The result has the `kept` indices, and combines the terms along the others. A term is left out
    if a read falls outside its tensor, or one of the `bounds` does not hold. If it `may_pad`,
    a read may give a zero or an infinity instead, so that the rest of the term can make a NaN.
    """

    extents: Extents
    kept: tuple[str, ...]
    value: Node
    reads: Mapping[Node, Read]
    bounds: tuple[Bound, ...] = ()
    may_pad: bool = True

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.space(self.kept).values())

    @property
    def reduced(self) -> list[str]:
        return [index for index in self.extents if index not in self.kept]

    def space(self, indices: Iterable[str]) -> dict[str, int]:
        return {index: self.extents[index] for index in indices}

    def size(self, indices: Iterable[str]) -> int:
        return math.prod(self.space(indices).values())

    def active_bounds(self) -> list[Bound]:
        """Return the bounds, the reads' among them, that leave some term out."""
        bounds = [*self.bounds, *[bound for read in self.reads.values() for bound in read.bounds]]
        return [bound for bound in dict.fromkeys(bounds) if not bound.always_holds(self.extents)]

    def outer_bounds(self) -> list[Bound]:
        """Return those that leave out all the terms of a result or none, so can wait for it."""
        return [each for each in self.active_bounds() if {*each.subscript.indices} <= {*self.kept}]

    def inner_bounds(self) -> list[Bound]:
        outer = self.outer_bounds()
        return [bound for bound in self.active_bounds() if bound not in outer]

    def reads_of(self, value: Node) -> list[Read]:
        return [self.reads[node] for node in ancestors([value]) if node in self.reads]

    def bounds_of(self, value: Node) -> list[Bound]:
        return [bound for read in self.reads_of(value) for bound in read.bounds]

    def plain_read(self, value: Node) -> Read | None:
        """Return the read that is all of `value`, apart from a cast."""
        if isinstance(value.op, Cast) and (read := self.reads.get(value.inputs[0])):
            return read._replace(tensor=value.op(read.tensor))
        return self.reads.get(value)

    def evaluate(self, value: Node, space: Extents, bounds: Sequence[Bound], fill: float) -> Node:
        """Return a scalar at each point of the space, or `fill` where one of `bounds` fails."""
        if read := self.plain_read(value):
            result = read.over(space, fill)
            bounds = [bound for bound in bounds if bound not in read.bounds]
        else:
            arrays: dict[Node, Node] = {}
            for node in ancestors([value]):
                if node in self.reads:
                    arrays[node] = self.reads[node].over(space)
                else:
                    arrays[node] = node.op(*[arrays[source] for source in node.inputs])
            result = arrays[value]
        return views.broadcast(masked(result, bounds, space, fill), list(space.values()))

    def reindexed(self, subscripts: Sequence[Subscript]) -> Terms:
        """Change variables, so that the subscripts are made of the kept indices alone.

        The terms that read one element through them then belong to one result, or to a few.
        """
        terms = replace(self, kept=())
        for position in range(len(subscripts)):
            while set(subscripts[position].indices) - set(terms.kept):
                terms, change = terms._keeping_one_more(subscripts[position])
                subscripts = [subscript.substituted(change) for subscript in subscripts]
        return terms

    def _keeping_one_more(self, subscript: Subscript) -> tuple[Terms, dict[str, Subscript]]:
        """Let the index that goes furthest absorb the others' moves, in multiples of its step.

        In `x[2*i + k]`, k becomes `2*k' + k` and i becomes `i - k'`, so that k' leaves the read.
        """
        extents, bounds, change = dict(self.extents), list(self.bounds), {}
        steps = {index: step for index, step in subscript.steps if index not in self.kept}
        pivot = max(steps, key=lambda index: abs(steps[index]) * (extents[index] - 1))
        unit, absorbed = steps.pop(pivot), Subscript()
        for index, step in steps.items():
            period = abs(unit) // math.gcd(unit, step)
            if extents[index] > period:
                coarse = f"{index}'{len(extents)}"
                fine = Subscript.of(index) if period > 1 else Subscript()
                change[index] = Subscript.of(coarse) * period + fine
                bounds.append(Bound(Subscript.of(index), extents[index]))
                extents[coarse], extents[index] = -(-extents[index] // period), period
                absorbed += Subscript.of(coarse) * (step * period // unit)
        low, high = absorbed.limits(extents)
        change[pivot] = Subscript.of(pivot) + absorbed * -1 + Subscript((), low)
        bounds.append(Bound(Subscript.of(pivot), extents[pivot]))
        extents[pivot] += high - low
        reads = {
            node: Read(read.tensor, tuple([each.substituted(change) for each in read.subscripts]))
            for node, read in self.reads.items()
        }
        moved = tuple([Bound(each.substituted(change), extent) for each, extent in bounds])
        return Terms(extents, (*self.kept, pivot), self.value, reads, moved, self.may_pad), change
