"""Evaluate a graph, and with each element how far from it a correct device may land.

Every op widens its operands' error bounds and adds its own rounding, so no test picks a tolerance.
Integers and moved data stay exact. What hangs on a comparison too close to call is left unknown.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from gingham.core import dtypes, ops
from gingham.core.dtypes import HALVES, DType
from gingham.core.ops import Fusion, Graph, Node
from gingham.core.ops.graph import run_reference
from gingham.core.ops.reductions import accumulator

UNKNOWN = np.inf

# In units of the last place: what OpenCL allows each function, and about 3 for NumPy's own error.
_ULPS = {
    **dict.fromkeys(["add", "subtract", "multiply"], 1),
    **dict.fromkeys(["divide", "sqrt"], 3),
    **dict.fromkeys(["exp", "expm1", "log", "log1p", "sin", "cos", "tanh", "sigmoid"], 8),
    **dict.fromkeys(["maximum", "minimum", "negative", "abs", "relu", "remainder"], 0),
    **dict.fromkeys(["floor", "ceil", "round", "cast", "bitcast", "stop_gradient"], 0),
}
_OTHER_ULPS = 16
_LIKE_SIZE = 64
_SLOPE = {"sin": ops.Cos(), "cos": ops.Sin()}  # Apart from its sign.
_FIRST_INDEX = {ops.Gather: 1, ops.DynamicSlice: 1, ops.DynamicUpdate: 2}
_MOVES = (ops.Pad, ops.Concatenate, ops.Constant, *_FIRST_INDEX)


class Bounded(NamedTuple):
    """A correct result lies within `radius` of `value`."""

    value: np.ndarray
    radius: np.ndarray

    @classmethod
    def exact(cls, value: np.ndarray) -> Bounded:
        return cls(value, np.zeros(value.shape))

    def excludes(self, found: np.ndarray) -> np.ndarray:
        """Return where `found` is wrong. A device may flush subnormal numbers to zero."""
        dtype = dtypes.name_of(found.dtype)
        if not dtypes.is_float(dtype):
            return (found != self.value) & (self.radius != UNKNOWN)
        flushed = ml_dtypes.finfo("float64" if dtype == "float64" else "float32").tiny
        return _distance(found, self.value) > self.radius + flushed


def evaluate(graph: Graph, inputs: Sequence[Bounded]) -> list[Bounded]:
    with np.errstate(all="ignore"):
        return graph.evaluate(inputs, _compute)  # type: ignore[arg-type, return-value]


def _distance(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    with np.errstate(all="ignore"):
        left, right = left.astype("float64"), right.astype("float64")
        same = (left == right) | (np.isnan(left) & np.isnan(right))
        return np.where(same, 0, _nan_as_unknown(np.abs(left - right)))


def _nan_as_unknown(radius: np.ndarray) -> np.ndarray:
    return np.where(np.isnan(radius), UNKNOWN, radius)


def _magnitude(value: np.ndarray) -> np.ndarray:
    return np.nan_to_num(np.abs(value.astype("float64")), posinf=0)


def _epsilon(dtype: DType) -> float:
    return float(ml_dtypes.finfo(dtypes.numpy_dtype(dtype)).eps)


def _storing(value: np.ndarray, dtype: DType) -> Any:
    """Return the error of rounding to a half float, which a fused kernel may also skip."""
    if dtype not in HALVES:
        return 0
    return _epsilon(dtype) * _magnitude(value) + (2.0**-24 if dtype == "float16" else 0)


def _flushing(value: np.ndarray, dtype: DType) -> np.ndarray:
    """Return the error of making subnormal numbers zero."""
    size = _magnitude(value)
    return np.where(size < np.finfo(accumulator(dtype)).tiny, size, 0)


def _compute(node: Node, operands: list[Any]) -> Any:
    op = node.op
    if op.name == "result":
        return operands[0][op.index]
    if isinstance(op, ops.Scan):
        return _scan(op, operands)
    if isinstance(op, ops.While):
        return _while(op, operands)
    if isinstance(op, ops.Case):
        branch = op.branches[np.clip(operands[0].value, 0, len(op.branches) - 1)]
        return _given(operands[0], evaluate(branch, operands[1:]))
    if isinstance(op, ops.Remat):
        return evaluate(op.body, operands)
    if isinstance(op, ops.Composite):
        results = evaluate(op.definition(*[source.spec for source in node.inputs]), operands)
        if isinstance(op, ops.AttentionGradient):
            # A score's gradient may be scaled, and so flushed, before it meets a query or key.
            sizes = sum(_magnitude(operand.value).sum() for operand in operands[:2])
            flushed = sizes * np.finfo(accumulator(node.inputs[0].dtype)).tiny
            results = [Bounded(value, radius + flushed) for value, radius in results]
        if _may_skip_zeros(node, operands):
            results = list(map(_nan_or_anything, results))
        return results if node.has_several_results else results[0]
    if isinstance(op, ops.Barrier | ops.CustomGradient):
        return operands[: len(node.spec)]
    value = run_reference(node, [operand.value for operand in operands])
    if node.has_several_results:
        return [Bounded(part, _opaque(part, operands)) for part in value]
    radius = _nan_as_unknown(_radius(node, value, operands))
    result = Bounded(value, np.array(np.broadcast_to(radius, value.shape)))
    return _nan_or_anything(result) if _may_skip_zeros(node, operands) else result


def _may_skip_zeros(node: Node, operands: list[Bounded]) -> bool:
    """Whether the reference has products that are no part of the op, with a factor not finite.

    Those are a hidden key's, and those of the zeros that a transposed convolution puts in.
    """
    op = node.op.attention if isinstance(node.op, ops.AttentionGradient) else node.op
    if type(op) is ops.Attention and (op.causal or op.masked):
        is_forward = op is node.op
        factors = operands[2:3] if is_forward else operands[:3] + operands[-4:]
    elif isinstance(op, ops.Conv) and max(op.spread) > 1:
        factors = operands[1:]
    else:
        return False
    return not all(np.isfinite(each.value).all() for each in factors)


def _nan_or_anything(result: Bounded) -> Bounded:
    return Bounded(result.value, np.where(np.isnan(result.value), UNKNOWN, result.radius))


def _given(choice: Bounded, results: list[Bounded]) -> list[Bounded]:
    """Return `results`, as unknown if the choice that led to them is."""
    if not choice.radius.any():
        return results
    return [Bounded(value, radius + UNKNOWN) for value, radius in results]


def _scan(op: ops.Scan, operands: list[Bounded]) -> list[Bounded]:
    carries, sequences, invariants = op.split(operands)
    stacks = [
        Bounded.exact(np.empty((op.length, *node.shape), dtypes.numpy_dtype(node.dtype)))
        for node in op.body.outputs[op.carries :]
    ]
    for step in range(op.length)[:: -1 if op.reverse else 1]:
        slices = [Bounded(value[step, ...], radius[step, ...]) for value, radius in sequences]
        outputs = evaluate(op.body, [*carries, *slices, *invariants])
        carries = outputs[: op.carries]
        for stack, output in zip(stacks, outputs[op.carries :], strict=True):
            stack.value[step], stack.radius[step] = output
    return carries + stacks


def _while(op: ops.While, operands: list[Bounded]) -> list[Bounded]:
    carries = operands[: op.carries]
    while carries[0].value and not carries[0].radius:
        carries = evaluate(op.body, [*carries, *operands[op.carries :]])
    return _given(carries[0], carries)


def _radius(node: Node, value: np.ndarray, operands: list[Bounded]) -> Any:
    op, radii = node.op, [operand.radius for operand in operands]
    is_exact = not any(radius.any() for radius in radii)
    if not value.size or (is_exact and not dtypes.is_float(node.dtype)):
        return 0.0
    if isinstance(op, ops.Select):
        return np.where(operands[0].value, *radii[1:]) + radii[0]
    if op.fusion is Fusion.ELEMENTWISE:
        return _elementwise(node, value, operands)
    if isinstance(op, ops.Scatter):
        indices = range(1, 2)
    else:
        indices = range(_FIRST_INDEX.get(type(op), len(operands)), len(operands))
    if any(radii[index].any() for index in indices):
        return UNKNOWN

    def apply(op: ops.Op, arrays: Sequence[np.ndarray]) -> np.ndarray:
        return op.reference(
            *[operands[i].value if i in indices else a for i, a in enumerate(arrays)]
        )

    kind = op.kind if isinstance(op, ops.Reduce | ops.Scatter) else None
    if op.fusion is Fusion.VIEW or isinstance(op, _MOVES) or kind == "replace":
        return 0.0 if is_exact else apply(op, radii)
    if kind in ("max", "min"):
        return np.maximum(apply(replace(op, kind="max"), radii), 0)
    if dtypes.is_float(node.dtype) and (
        kind or isinstance(op, ops.Dot | ops.Conv | ops.KernelGradient | ops.CumulativeSum)
    ):
        # Sums and products grow with every operand's magnitude, so the widest case is one more run.
        sizes = [_magnitude(operand.value) for operand in operands]
        size = widest = apply(op, sizes)
        if not is_exact:
            widest = apply(op, [a + b for a, b in zip(sizes, radii, strict=True)])
        is_whole = is_exact and all(np.array_equal(each, np.rint(each)) for each in sizes)
        storing = _flushing(value, node.dtype) + _storing(value, node.dtype)
        radius = widest - size + _regrouping(node, widest, is_whole) + storing
        if not is_exact and isinstance(op, ops.Dot | ops.Conv | ops.KernelGradient):
            return np.where(_infinity_meets_doubt(op, *operands), UNKNOWN, radius)
        return radius
    return _opaque(value, operands)


def _infinity_meets_doubt(op: ops.Op, left: Bounded, right: Bounded) -> np.ndarray:
    """Return where a product has an infinity times what may be 0, and so may be NaN or not."""
    infinite = [np.isinf(each.value).astype("float64") for each in (left, right)]
    if not any(each.any() for each in infinite):
        return np.array(False)
    doubtful = [
        ((radius > 0) & (_magnitude(value) <= radius) & np.isfinite(value)).astype("float64")
        for value, radius in (left, right)
    ]
    return op.reference(infinite[0], doubtful[1]) + op.reference(doubtful[0], infinite[1]) > 0


def _regrouping(node: Node, size: np.ndarray, is_whole: bool) -> Any:
    """Return the error of combining, in any order, terms whose magnitudes come to `size`."""
    op, first = node.op, node.inputs[0]
    epsilon = _epsilon(accumulator(node.dtype))
    if isinstance(op, ops.Conv | ops.KernelGradient):
        # Winograd's transforms have fractions, and mix the errors of neighbours of like size.
        depth, is_whole = math.prod(node.inputs[1].shape[:-1]), False
        size = np.minimum(_LIKE_SIZE * size, _magnitude(size).max())
    elif isinstance(op, ops.Dot):
        extents = op.extents(first.shape, node.inputs[1].shape)
        depth = math.prod(extents[label] for label in op.groups()[-1])
    elif isinstance(op, ops.Scatter):
        depth, epsilon = node.inputs[1].size, _epsilon(node.dtype)  # It may store after each.
    else:
        depth = first.size // node.size if isinstance(op, ops.Reduce) else first.shape[op.axis]
    # Roundings go both ways, so in a long sum they add up as a random walk does.
    error = (1 + min(depth, 4 * math.sqrt(depth))) * epsilon * size
    if isinstance(op, ops.Dot):  # Each product that is subnormal may be flushed.
        error = error + np.minimum(size, depth * np.finfo(accumulator(node.dtype)).tiny)
    return np.where(is_whole & (size * epsilon <= 1), 0, error)


def _elementwise(node: Node, value: np.ndarray, operands: list[Bounded]) -> np.ndarray:
    doubt = sum((operand.radius for operand in operands), np.zeros(value.shape))
    if isinstance(node.op, ops.Equal | ops.NotEqual):
        close = _distance(operands[0].value, operands[1].value) <= doubt
        return np.where(close & (doubt > 0), UNKNOWN, 0)
    radius = np.where(doubt == UNKNOWN, UNKNOWN, 0)
    if node.op.name == "divide":  # Around a pole, the ends of a range bound nothing.
        divisor, spread = operands[1]
        radius = np.where((spread > 0) & (_magnitude(divisor) <= spread), UNKNOWN, radius)
    if node.op.name == "remainder" and doubt.any():  # Nor do they around one of its jumps.
        corners = itertools.product(*map(_ends, operands))
        counts = np.array([np.trunc(np.divide(*each, dtype="float64")) for each in corners])
        radius = np.where((doubt > 0) & (counts != counts[0]).any(0), UNKNOWN, radius)
    if node.op.name in ("sin", "cos") and doubt.any():  # Or around a crest.
        slopes = [run_reference(_SLOPE[node.op.name](*node.inputs), [x]) for x in _ends(*operands)]
        turns = ((slopes[0] > 0) != (slopes[-1] > 0)) | (doubt > 1)
        radius = np.where(turns, np.maximum(radius, np.minimum(doubt, 2)), radius)
    if doubt.any():
        for corner in itertools.product(*map(_ends, operands)):
            radius = np.maximum(radius, _distance(run_reference(node, corner), value))
    if not dtypes.is_float(node.dtype):
        return np.where(radius > 0, UNKNOWN, 0)
    if node.op.name in ("exp", "multiply", "divide") and not value.all():
        # Where the reference underflows to 0, a regrouped formula may keep the true result.
        wide = [Bounded(x.astype("float64"), spread) for x, spread in operands]
        for corner in itertools.product(*map(_ends, wide)):
            radius = np.maximum(radius, np.where(value == 0, np.abs(node.op.reference(*corner)), 0))
    if ulps := _ULPS.get(node.op.name, _OTHER_ULPS):
        rounding = ulps * _epsilon(accumulator(node.dtype)) * (_magnitude(value) + radius)
        return radius + rounding + _flushing(value, node.dtype) + _storing(value, node.dtype)
    if node.dtype in HALVES:  # Its operand may have been kept in float32.
        return radius + np.where(doubt > 0, doubt + _storing(value, node.dtype), 0)
    return radius


def _ends(operand: Bounded) -> list[np.ndarray]:
    value, radius = operand
    if not dtypes.is_float(dtypes.name_of(value.dtype)) or not radius.any():
        return [value]
    return [np.asarray(value.astype("float64") + sign * radius, value.dtype) for sign in (-1, 1)]


def _opaque(value: np.ndarray, operands: list[Bounded]) -> np.ndarray:
    """Bound an op of which nothing is known, such as a plugin's, by its largest result."""
    dtype, radius = dtypes.name_of(value.dtype), np.zeros(value.shape)
    if any(operand.radius.any() for operand in operands):
        return radius + UNKNOWN
    if dtype not in dtypes.FLOATS:
        return radius
    rounding = _OTHER_ULPS * _epsilon(accumulator(dtype)) * _magnitude(value).max(initial=0)
    return radius + rounding + _storing(value, dtype)
