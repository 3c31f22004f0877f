"""Composites that work along rows. Half floats are computed in float32 and rounded once."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any

from gingham.core.dtypes import FLOATS
from gingham.core.ops import views
from gingham.core.ops.composites.base import Composite
from gingham.core.ops.elementwise import (
    Exp,
    Gradients,
    Log,
    Relu,
    Sqrt,
    StopGradient,
    broadcast_shapes,
    cast,
    clamp,
    select,
)
from gingham.core.ops.node import Batch, Node, Spec, register_op
from gingham.core.ops.reductions import Combiner, Reduce, accumulator
from gingham.errors import ShapeError


def widened(x: Node) -> Node:
    return cast(x, accumulator(x.dtype))


def along(kind: Combiner, x: Node, axes: tuple[int, ...]) -> Node:
    """Reduce, keeping the axes with extent 1."""
    shape = [1 if axis in axes else extent for axis, extent in enumerate(x.shape)]
    return views.reshape(Reduce(kind, axes)(x), shape)


@register_op
@dataclass(frozen=True)
class Softmax(Composite):
    axes: tuple[int, ...]

    def infer(self, x: Node) -> Spec:
        views.require_axes(self, x, self.axes)
        return Spec(x.shape, self.require_dtype(FLOATS, x))

    def decompose(self, x: Node) -> Node:
        wide = widened(x)
        raised = Exp()(wide - along("max", StopGradient()(wide), self.axes))
        return cast(raised * (1 / along("sum", raised, self.axes)), x.dtype)

    def gradient(self, upstream: Node, result: Node, x: Node) -> Gradients:
        # In terms of the result alone, so that the backward pass keeps one array instead of two.
        upstream, weights = widened(upstream), widened(result)
        return (cast(weights * (upstream - along("sum", upstream * weights, self.axes)), x.dtype),)

    def vectorize(self, batch: Batch, result: Node, x: Node) -> Node:
        return Softmax(tuple([axis + 1 for axis in self.axes]))(batch[x])


@register_op
@dataclass(frozen=True)
class Normalize(Composite):
    """Layer normalisation of `x` over `axes`, or RMS normalisation if it is not `centred`.

    The other inputs, a scale and then an offset, are optional, and broadcast to the shape of `x`.
    """

    axes: tuple[int, ...]
    epsilon: float
    centred: bool = True

    def infer(self, x: Node, *affine: Node) -> Spec:
        views.require_axes(self, x, self.axes)
        shapes = [node.shape for node in affine]
        if len(affine) > 2 or broadcast_shapes(self.name, x.shape, *shapes) != x.shape:
            raise ShapeError(f"The shape {x.shape} cannot be scaled and offset by {shapes}.")
        return Spec(x.shape, self.require_dtype(FLOATS, x, *affine))

    def _mean(self, x: Node) -> Node:
        return along("sum", x, self.axes) / math.prod(x.shape[axis] for axis in self.axes)

    def _standardized(self, x: Node) -> tuple[Node, Node]:
        """Also return the inverse of the deviation."""
        x = widened(x)
        if (
            self.centred
        ):  # Before squaring, so that nothing cancels. `drift` is the mean's rounding.
            x = x - self._mean(x)
            drift = self._mean(x)
            x, variance = x - drift, Relu()(self._mean(x * x) - drift * drift)
        else:
            variance = self._mean(x * x)
        inverse = 1 / Sqrt()(variance + self.epsilon)
        return x * inverse, inverse

    def decompose(self, x: Node, scale: Node | None = None, offset: Node | None = None) -> Node:
        y = self._standardized(x)[0]
        y = y if scale is None else y * widened(scale)
        return cast(y if offset is None else y + widened(offset), x.dtype)

    def gradient(self, upstream: Node, result: Node, x: Node, *affine: Node) -> Gradients:
        (y, inverse), upstream = self._standardized(x), widened(upstream)
        to_y = upstream * widened(affine[0]) if affine else upstream
        to_x = to_y - y * self._mean(to_y * y)
        to_x = to_x - self._mean(to_y) if self.centred else to_x
        terms = zip([to_x * inverse, upstream * y, upstream], [x, *affine], strict=False)
        return tuple([cast(views.sum_to(term, of.shape), x.dtype) for term, of in terms])

    def vectorize(self, batch: Batch, result: Node, x: Node, *affine: Node) -> Node:
        op = replace(self, axes=tuple([axis + 1 for axis in self.axes]))
        return op(batch.stacked(x), *[batch.aligned(node, x.rank) for node in affine])


@register_op
class CrossEntropy(Composite):
    """Minus the log-softmax of each row of logits, at its int32 label, or 0 if there is none such.

    The results, in float32 at least, are that loss, the row's largest logit, and the logarithm of
    the sum of `exp(logit - largest)`. With the last two the gradient is one pass over the logits
    as they are stored, and no array of their size is kept for it.
    """

    def infer(self, logits: Node, labels: Node) -> list[Spec]:
        self.require_dtype(("int32",), labels)
        if not logits.rank or labels.shape != logits.shape[:-1]:
            raise ShapeError(f"Logits of shape {logits.shape} got labels of shape {labels.shape}.")
        return [Spec(labels.shape, accumulator(self.require_dtype(FLOATS, logits)))] * 3

    def decompose(self, logits: Node, labels: Node) -> list[Node]:
        wide, last = widened(logits), (labels.rank,)
        peak = Reduce("max", last)(StopGradient()(wide))
        below = wide - _per_row(peak)
        log_sum = Log()(Reduce("sum", last)(Exp()(below)))
        # Compared, not gathered: a gather would need the widened logits in memory.
        picked = Reduce("sum", last)(select(_is_label(logits, labels), below, 0))
        return [select(_is_class(logits, labels), log_sum - picked, 0), peak, log_sum]

    def gradient(self, upstream: Any, result: Node, logits: Node, labels: Node) -> Gradients:
        to_loss, _, to_log_sum = upstream
        if to_loss is None or to_log_sum is not None:
            return super().gradient(upstream, result, logits, labels)
        _, peak, log_sum = result.results()
        weights = Exp()(widened(logits) - _per_row(StopGradient()(peak)) - _per_row(log_sum))
        errors = weights - cast(_is_label(logits, labels), weights.dtype)
        scales = _per_row(select(_is_class(logits, labels), to_loss, 0))
        return cast(errors * scales, logits.dtype), None

    def vectorize(self, batch: Batch, result: Node, logits: Node, labels: Node) -> list[Node]:
        return self(batch.stacked(logits), batch.stacked(labels)).results()


def _per_row(x: Node) -> Node:
    return views.reshape(x, (*x.shape, 1))


def _is_label(logits: Node, labels: Node) -> Node:
    return views.Iota(logits.shape[-1])().equals(_per_row(labels))


def _is_class(logits: Node, labels: Node) -> Node:
    """With no test of the sign, which the check of the labels would take for the user's mask."""
    return clamp(labels, 0, logits.shape[-1] - 1).equals(labels)
