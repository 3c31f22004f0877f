"""The op behind every formula. Its gradients are formulas again, so none stores its terms."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

from gingham.core import dtypes
from gingham.core.ops import Case, Composite, Graph, Maximum, Node, Reduce, Spec, views
from gingham.core.ops.autodiff import backpropagate
from gingham.core.ops.elementwise import Gradients, cast, select
from gingham.core.ops.graph import ancestors
from gingham.core.ops.node import Batch, constant, parameter
from gingham.core.ops.reductions import Combiner, identity
from gingham.formulas.nests import as_nest, pads_with_infinity
from gingham.formulas.products import as_convolution, as_products, factors_of, regroups
from gingham.formulas.subscripts import Bound, Read, Subscript, masked
from gingham.formulas.terms import Terms

_MOST_REDONE = 2**32  # Terms: seconds of work. A chain of matrix products can have years of them.


@dataclass(frozen=True)
class Aggregate(Composite):
    """Combine `Terms`. Each input is read through its subscripts, and is a parameter of `term`."""

    kind: Combiner
    extents: tuple[tuple[str, int], ...]
    kept: tuple[str, ...]
    term: Graph
    subscripts: tuple[tuple[Subscript, ...], ...]
    are_weights: tuple[bool, ...]
    bounds: tuple[Bound, ...] = ()
    may_pad: bool = True
    may_regroup: bool = True
    is_written: bool = True  # By the user, whose order of factors counts. A gradient's does not.

    def infer(self, *inputs: Node) -> Spec:
        return Spec(self._terms(inputs).shape, self.term.outputs[0].dtype)

    def work(self, result: Node) -> int:
        return max(super().work(result), math.prod(extent for _, extent in self.extents))

    def _terms(self, inputs: tuple[Node, ...]) -> Terms:
        found = map(Read, inputs, self.subscripts, self.are_weights)
        reads = dict(zip(self.term.inputs, found, strict=True))
        value = self.term.outputs[0]
        return Terms(dict(self.extents), self.kept, value, reads, self.bounds, self.may_pad)

    def decompose(self, *inputs: Node) -> Node:
        result, is_padded, is_regrouped = self._fastest(*inputs)
        count = math.prod(extent for _, extent in self.extents)
        if is_regrouped and self.is_written and count <= _MOST_REDONE:
            plain = replace(self, may_pad=False, may_regroup=False)
            return _unless_nan(result, plain, inputs, or_infinite=True)
        return _unless_nan(result, replace(self, may_pad=False), inputs) if is_padded else result

    def _fastest(self, *inputs: Node) -> tuple[Node, bool, bool]:
        """Also return whether padding stands in for terms, and whether factors were regrouped."""
        terms = self._terms(inputs)
        fill = identity(self.kind, terms.value.dtype)
        if _is_empty(terms):
            return views.full(terms.shape, fill, terms.value.dtype), False, False
        contracts = self.kind == "sum" and self.may_regroup
        product = (as_convolution(terms) or as_products(terms)) if contracts else None
        result = product or as_nest(self.kind, terms)
        is_padded = bool(terms.inner_bounds() and (product or pads_with_infinity(terms, fill)))
        result = masked(result, terms.outer_bounds(), terms.space(self.kept), fill)
        return result, is_padded, bool(product and regroups(terms))

    def vectorize(self, batch: Batch, result: Node, *inputs: Node) -> Node:
        row = f"row'{len(self.extents)}"
        subscripts = [
            (Subscript.of(row), *own) if batch.varies(x) else own
            for x, own in zip(inputs, self.subscripts, strict=True)
        ]
        extents, kept = ((row, batch.count), *self.extents), (row, *self.kept)
        op = replace(self, extents=extents, kept=kept, subscripts=tuple(subscripts))
        return op(*[batch[x] for x in inputs])

    def gradient(self, upstream: Node, result: Node, *inputs: Node) -> Gradients:
        terms = self._terms(inputs)
        if _is_empty(terms):
            return (None,) * len(inputs)
        if self.kind == "sum" and as_convolution(terms):
            return self._convolution_gradient(upstream, result, inputs)
        reads = dict(terms.reads)

        def per_term(like_result: Node) -> Node:
            stand_in = parameter(Spec((), like_result.dtype))
            reads[stand_in] = Read(like_result, tuple(map(Subscript.of, self.kept)))
            return stand_in

        def combined(kind: Combiner, value: Node) -> Node:
            return _aggregate(kind, replace(terms, value=value, reads=reads))

        term, counts = terms.value, None
        if self.kind == "sum":
            seed = per_term(upstream)
        elif self.kind == "prod":  # Each term gets the product of the others.
            is_zero, nonzero = cast(term.equals(0), term.dtype), select(term.equals(0), 1, term)
            counts = per_term(combined("sum", is_zero)).equals(is_zero)
            seed = per_term(upstream * combined("prod", nonzero)) / nonzero
        else:  # Equal extremes share the gradient.
            counts = term.equals(per_term(result)) | term.differs(term)
            winners = combined("sum", cast(counts, term.dtype))
            seed = per_term(upstream / Maximum()(winners, constant(1, term.dtype)))
        slopes = [_slope(term, seed, source) for source in self.term.inputs]
        slopes = [select(counts, slope, 0) if counts and slope else slope for slope in slopes]
        return tuple(
            slope and _collected(replace(terms, value=slope, reads=reads), source)
            for slope, source in zip(slopes, self.term.inputs, strict=True)
        )

    def _convolution_gradient(
        self, upstream: Node, result: Node, inputs: tuple[Node, ...]
    ) -> Gradients:
        """That of `Conv` pads, even where the convolution does not."""
        sources = [views.Reshape(x.shape)(x) for x in inputs]  # Distinct, even if two are one.
        found = backpropagate([self._fastest(*sources)[0]], [upstream], sources)

        def by_terms(index: int, upstream: Node, *inputs: Node) -> Node:
            op = replace(self, may_pad=False)
            return op.gradient(upstream, result, *inputs)[index] or views.zeros_like(inputs[index])

        return tuple(
            each and _unless_nan(each, partial(by_terms, index), [upstream, *inputs])
            for index, each in enumerate(found)
        )


def _unless_nan(
    fast: Node, careful: Callable[..., Node], inputs: Sequence[Node], or_infinite: bool = False
) -> Node:
    """Take `careful(*inputs)` if padding may have made a NaN, or regrouping an infinity too."""
    if not dtypes.is_float(fast.dtype):
        return fast
    probe = fast - fast if or_infinite else fast
    has_nan = Reduce("max", tuple(range(fast.rank)))(cast(probe.differs(probe), "int32"))
    given, *operands = parameters = [parameter(x.spec) for x in (fast, *inputs)]
    branches = Graph(parameters, [given]), Graph(parameters, [careful(*operands)])
    return Case(branches)(has_nan, fast, *inputs).results()[0]


def _aggregate(kind: Combiner, terms: Terms) -> Node:
    """Apply `Aggregate`. Of a read that the value does not use, only the bounds remain."""
    needed = set(ancestors([terms.value]))
    used = {node: read for node, read in terms.reads.items() if node in needed}
    op = Aggregate(
        kind,
        tuple(terms.extents.items()),
        terms.kept,
        Graph(used, [terms.value]),
        tuple([read.subscripts for read in used.values()]),
        tuple([read.is_weight for read in used.values()]),
        tuple([b for b in terms.active_bounds() if b not in terms.bounds_of(terms.value)]),
        terms.may_pad,
        is_written=False,
    )
    return op(*[read.tensor for read in used.values()])


def _slope(term: Node, seed: Node, source: Node) -> Node | None:
    """Differentiate a term. That of a product is kept a product, whatever is inside a factor."""
    owners = [factor for factor in factors_of(term) if source in ancestors([factor])]
    if len(owners) == 1 and owners[0] is not source and owners[0] is not term:
        (outer,) = backpropagate([term], [seed], owners)
        (inner,) = backpropagate(owners, [constant(1, term.dtype)], [source])
        if outer and inner:
            return outer * inner
    return backpropagate([term], [seed], [source])[0]


def _collected(slopes: Terms, source: Node) -> Node | None:
    """Sum, for each element of a tensor, the slopes of the terms that read it as `source`."""
    slopes = slopes.reindexed(slopes.reads[source].subscripts)
    read, space = slopes.reads[source], slopes.space(slopes.kept)
    view = views.broadcast(read.over(space), slopes.shape)
    sums = cast(_aggregate("sum", slopes), read.tensor.dtype)
    return backpropagate([view], [sums], [read.tensor])[0]


def _is_empty(terms: Terms) -> bool:
    no_points = not terms.size(terms.extents)
    return no_points or any(bound.never_holds(terms.extents) for bound in terms.active_bounds())
