"""Write any formula as a reduction of elementwise ops on views, which compiles to one loop nest."""

from __future__ import annotations

import math
from dataclasses import replace

from gingham.core.ops import Add, Barrier, Node, Reduce, Subtract, views
from gingham.core.ops.reductions import Combiner, identity
from gingham.formulas.subscripts import Read, Subscript, masked
from gingham.formulas.terms import Terms

# To choose the innermost loop, in units of one term that reads whole vectors:
_LANES = 8  # A shorter loop leaves some of a CPU's vector idle.
_STRIDED = 4  # An element of a vector that is put together from separate loads.
_FOLDING_A_VECTOR = 32  # Once for each result, if the innermost loop is a reduction.

_REUSE = 4  # A tensor whose elements are read this often repays a copy in another layout.


def as_nest(kind: Combiner, terms: Terms) -> Node:
    """Bounds on the kept indices alone are left to the caller."""
    order = [*terms.kept, *terms.reduced]
    if order:
        innermost = min(order[::-1], key=lambda index: _cost_as_innermost(terms, index))
        order.sort(key=lambda index: index == innermost)
        reads = {node: _laid_along(terms, read, innermost) for node, read in terms.reads.items()}
        terms = replace(terms, reads=reads)
    x = _all_terms(terms, terms.space(order), identity(kind, terms.value.dtype))
    axes = tuple([axis for axis, index in enumerate(order) if index not in terms.kept])
    left = [index for index in order if index in terms.kept]
    return views.transpose(Reduce(kind, axes)(x) if axes else x, list(map(left.index, terms.kept)))


def pads_with_infinity(terms: Terms, fill: float) -> bool:
    return terms.may_pad and math.isinf(fill) and isinstance(terms.value.op, Add | Subtract)


def _all_terms(terms: Terms, space: dict[str, int], fill: float) -> Node:
    value, bounds = terms.value, terms.inner_bounds()
    if not pads_with_infinity(terms, fill):
        return terms.evaluate(value, space, bounds, fill)
    # Padding with infinity saves a test of each term, which is most of the time of a dilation.
    fills = fill, fill if isinstance(value.op, Add) else -fill
    own = [terms.bounds_of(side) for side in value.inputs]
    sides = map(terms.evaluate, value.inputs, (space, space), own, fills)
    return masked(value.op(*sides), [b for b in bounds if b not in own[0] + own[1]], space, fill)


def _axis_to_move(terms: Terms, read: Read, index: str) -> int | None:
    """Return the axis to put last in a copy, so that `index` reads neighbours, if that pays."""
    is_reused = terms.size(terms.extents) >= _REUSE * read.tensor.size
    if read.stride(index) in (0, 1) or not is_reused or read.indices.count(index) > 1:
        return None
    steps = [abs(subscript.step(index)) for subscript in read.subscripts]
    return steps.index(1) if 1 in steps else None


def _laid_along(terms: Terms, read: Read, index: str) -> Read:
    if (axis := _axis_to_move(terms, read, index)) is None:
        return read
    x, subscripts = views.move_axis(read.tensor, axis, read.tensor.rank - 1), [*read.subscripts]
    last = subscripts.pop(axis)
    if last.step(index) < 0:
        x, last = views.reverse(x, [x.rank - 1]), last * -1 + Subscript((), x.shape[-1] - 1)
    if all(bound.always_holds(terms.extents) for bound in read.bounds):  # Or padding copies it.
        (x,) = Barrier()(x).results()
    return Read(x, (*subscripts, last))


def _cost_as_innermost(terms: Terms, index: str) -> float:
    extent, count = terms.extents[index], terms.size(terms.extents)
    strided = 0 if index not in terms.kept or index == terms.kept[-1] else terms.size(terms.kept)
    for read in terms.reads.values():
        if read.stride(index) not in (0, 1):
            strided += count if _axis_to_move(terms, read, index) is None else read.tensor.size
    folding = 0 if index in terms.kept else _FOLDING_A_VECTOR * terms.size(terms.kept)
    return _LANES * math.ceil(extent / _LANES) / extent + (_STRIDED * strided + folding) / count
