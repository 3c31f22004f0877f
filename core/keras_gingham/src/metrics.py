"""Metrics whose totals, as Keras keeps them, cancel, overflow or are truncated."""

import warnings
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from keras.src.losses.loss import squeeze_or_expand_to_same_rank

from gingham.core import dtypes, ops
from gingham.tensor import Tensor, apply, is_tracing
from gingham.tensor.widths import is_wide
from keras_gingham.src import patches
from keras_gingham.src.internals import inside
from keras_gingham.src.ops import numpy
from keras_gingham.src.ops.core import convert_to_tensor
from keras_gingham.src.ops.numpy.operands import positions

Function = Callable[..., Any]

# A scatter adds one value after another, so its error grows with their number. Dealing them out
# to several matrices divides that number, and this many cells in all still fit in a cache.
_MOST_MATRICES, _MOST_CELLS = 2**10, 2**18


def install() -> None:
    patches.R2_UPDATE.wrap(_update_r2)
    patches.R2_RESULT.wrap(_r2)
    patches.MAKE_IOU.wrap(_make_iou)
    patches.UPDATE_IOU.wrap(_update_iou)
    patches.CONFUSION_MATRIX.replace(lambda _: _confusion_matrix)


def _update_r2(
    original: Function,
    metric: Any,
    y_true: Any,
    y_pred: Any,
    sample_weight: Any = None,
    *,
    over_ranks: Callable[[list[Tensor]], list[Tensor]] = list,
) -> None:
    """Keep the sums of the targets' offsets from an origin, which follows their mean.

    Keras's formula for the result holds for any origin, and loses no digits for this one.
    """
    wide = [x.dtype for x in (y_true, y_pred) if is_wide(x) and dtypes.is_float(x.dtype)]
    dtype = dtypes.promote("float32", metric.dtype, *wide)
    y_true, y_pred = squeeze_or_expand_to_same_rank(
        convert_to_tensor(y_true, dtype), convert_to_tensor(y_pred, dtype)
    )
    if not inside(metric).built:
        inside(metric).build(y_true.shape, y_pred.shape)
        metric.origin = metric.add_variable(metric.sum.shape, "zeros", dtype, name="origin")
    weights = convert_to_tensor(1 if sample_weight is None else sample_weight, dtype)
    weights = numpy.broadcast_to(weights[:, None] if weights.ndim == 1 else weights, y_true.shape)

    def totals(*terms: Any) -> list[Tensor]:
        return over_ranks([(weights * term).sum(0) for term in terms])

    start, count, drift = metric.origin.value, metric.count.value, metric.sum.value
    origin = start
    for _ in range(2):  # The second pass takes out the first one's rounding.
        added, gap = totals(1, y_true - origin)
        step = numpy.divide_no_nan(drift - count * (origin - start) + gap, count + added)
        origin = (origin + step).astype(start.dtype)
    shift, offsets = origin - start, y_true - origin
    gap, squares, errors = totals(offsets, offsets**2, (y_true - y_pred) ** 2)
    (rows,) = over_ranks([(weights != 0).any(-1).sum()])
    metric.origin.assign(origin)
    metric.sum.assign_add(gap - count * shift)
    metric.squared_sum.assign_add(squares + shift * (count * shift - 2 * drift))
    metric.total_mse.assign_add(errors)
    metric.count.assign_add(added)
    metric.num_samples.assign_add(rows.astype(metric.num_samples.dtype))


def _r2(original: Function, metric: Any) -> Tensor:
    """With too few samples to adjust it, the score is the plain one, as it is eagerly."""
    if not (metric.num_regressors and is_tracing()):
        return original(metric)
    names = ("sum", "squared_sum", "total_mse", "count", "class_aggregation")
    plain = original(SimpleNamespace(num_regressors=0, **{x: getattr(metric, x) for x in names}))
    freedom = metric.num_samples.value - 1
    left = freedom - metric.num_regressors
    return numpy.where(left > 0, 1 - (1 - plain) * freedom / numpy.maximum(left, 1), plain)


def _make_iou(
    original: Function,
    metric: Any,
    num_classes: int,
    name: str | None = None,
    dtype: Any = None,
    *args: Any,
    **kwargs: Any,
) -> None:
    """int32 is Keras's default, so it is also what other backends' files name."""
    counts = dtypes.promote("float32", dtypes.default_float())
    is_default = dtype in (None, "int32")
    original(metric, num_classes, name, counts if is_default else dtype, *args, **kwargs)
    metric.is_int_elsewhere = is_default


def _update_iou(
    original: Function, metric: Any, y_true: Any, y_pred: Any, sample_weight: Any = None
) -> Any:
    if metric.is_int_elsewhere and "float" in str(getattr(sample_weight, "dtype", "")):
        warnings.warn(
            f"The sample weights of {metric.name!r} are floats. gingham keeps their fractions, but "
            "other backends count in int32 and lose them in casting. For the same result on all, "
            'give the metric dtype="float32".',
            stacklevel=3,
        )
    return original(metric, y_true, y_pred, sample_weight)


def _confusion_matrix(
    labels: Tensor, predictions: Tensor, num_classes: int, weights: Tensor, dtype: Any
) -> Tensor:
    """It is given vectors of classes that are in range."""
    cells = int(num_classes) ** 2
    matrices = min(max(_MOST_CELLS // cells, 1), _MOST_MATRICES)
    cell = labels.astype("int32") * num_classes + predictions.astype("int32")
    places = positions(cell.size) % matrices * cells + cell.flatten()
    sums = apply(
        ops.Scatter("sum"), numpy.zeros(matrices * cells, dtype), places, weights.flatten()
    )
    return sums.reshape(matrices, num_classes, num_classes).sum(0).astype(dtype)
