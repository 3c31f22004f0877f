"""Wrappers for the parts of Keras that must know of the other ranks. `patches` lists those.

The convention is that a rank's loss estimates the loss of the whole batch: their mean, weighted by
rows, is exact. Means over samples and penalties on weights are like that already.
"""

from collections.abc import Callable
from typing import Any

from keras.src.losses import loss

from gingham.core import dtypes
from gingham.tensor import Tensor
from keras_gingham.src import metrics, patches
from keras_gingham.src.ops.core import convert_to_tensor
from keras_gingham.src.ops.numpy import divide_no_nan
from keras_gingham.src.trainer.parallel.shares import sums, weight, world
from keras_gingham.src.trainer.parallel.steps import running

Function = Callable[..., Any]


def install() -> None:
    patches.OPTIMIZER_APPLY.wrap(_apply)
    patches.SCALE_LOSS.wrap(_scale_loss)
    patches.REDUCE_LOSS.wrap(_reduce_loss)
    patches.UPDATE_MEAN.wrap(_update_mean)
    metrics.install()
    patches.R2_UPDATE.wrap(_update_r2)
    if not world.leads:
        patches.SAVE.wrap(_save)
        patches.INTERACTIVE_LOGGING.wrap(lambda original: False)


def _apply(original: Function, optimizer: Any, grads: Any, trainable_variables: Any = None) -> Any:
    """Average the gradients, before any clipping, accumulation or check for overflow."""
    step = running.get()
    if step is None or step.is_in_agreement:  # One optimizer may call another.
        return original(optimizer, grads, trainable_variables)
    tensors = [None if each is None else convert_to_tensor(each) for each in grads]
    means = weight.mean("averaging gradients", tensors)
    with step.in_agreement():
        return original(optimizer, means, trainable_variables)


def _scale_loss(original: Function, optimizer: Any, loss: Any) -> Any:
    """A loss that was not reduced is about to be summed."""
    if running.get() is not None and len(loss.shape):
        loss = _estimate(loss, 1.0)
    return original(optimizer, loss)


def _reduce_loss(
    original: Function,
    values: Any,
    sample_weight: Any = None,
    mask: Any = None,
    reduction: str | None = "sum_over_batch_size",
    dtype: Any = None,
) -> Tensor:
    """Correct a loss that is a sum, or whose divisor is not in proportion to the rows."""
    reduced = original(values, sample_weight, mask, reduction, dtype)
    if running.get() is None or reduced.ndim or not convert_to_tensor(values).ndim:
        return reduced
    if reduction == "sum":
        return _estimate(reduced, 1.0)
    wide = dtypes.promote(reduced.dtype, "float32")
    counts = None if mask is None else convert_to_tensor(mask, wide)
    if reduction == "mean_with_sample_weight":
        counts = loss.apply_mask(sample_weight, counts, wide, reduction)
    if counts is None:
        return reduced
    divisor = weight.counted(convert_to_tensor(counts, wide).sum())
    (total,) = sums.of("counting what a loss is divided by", [divisor])
    return _estimate(reduced, divide_no_nan(divisor, total))


def _estimate(value: Tensor, part: Any) -> Tensor:
    """Return the estimate that adds `part * value` to the mean over the ranks."""
    return (value * divide_no_nan(part, weight.fraction(value.dtype))).astype(value.dtype)


def _update_mean(original: Function, mean: Any, values: Any, sample_weight: Any = None) -> Any:
    """One number for the whole batch counts once, not once for each rank."""
    if running.get() is not None and sample_weight is None and not convert_to_tensor(values).ndim:
        sample_weight = weight.fraction(mean.dtype)
    return original(mean, values, sample_weight)


def _update_r2(original: Function, metric: Any, *args: Any, **kwargs: Any) -> None:
    """Every rank must measure its targets from the same origin."""

    def over_ranks(terms: list[Tensor]) -> list[Tensor]:
        return sums.of("summing for an R2 score", list(map(weight.counted, terms)))

    if (step := running.get()) is None:
        return original(metric, *args, **kwargs)
    with step.in_agreement():
        return original(metric, *args, **kwargs, over_ranks=over_ranks)


def _save(original: Function, model: Any, filepath: Any, *args: Any, **kwargs: Any) -> None:
    """Leave a folder or a remote file to rank 0, and let every rank replace a local file.

    Leaving all to rank 0 would need a wait, which hangs a script in which only some ranks save.
    """
    if "://" not in str(filepath) and kwargs.get("zipped", True):
        original(model, filepath, *args, **kwargs)
