"""`adapt` for `Normalization` and `Discretization`. Both pass over missing values (NaN)."""

import math
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from keras.src.layers.preprocessing import discretization
from keras.src.trainers import data_adapters

from gingham.core import feeds
from gingham.core.feeds import FeedError, Source, containers
from gingham.core.feeds.faults import first_index
from keras_gingham.src.internals import inside
from keras_gingham.src.preprocessing import inputs

_BLOCK = 2**16  # Values that are widened to float64 at once, and stay in the second cache.


class Moments:
    """The count, mean and summed squared deviations of each feature, in float64."""

    def __init__(self, features: int) -> None:
        self.count, self.mean, self.squares = np.zeros((3, features))

    def add(self, block: np.ndarray) -> bool:
        """Take in a block with a row for each feature, and spoil it. False means an infinity."""
        count, sums, gaps = np.full(len(block), block.shape[1]), block.sum(axis=1), None
        if not np.isfinite(sums).all():
            block[gaps := np.isnan(block)] = 0
            count, sums = count - gaps.sum(axis=1), block.sum(axis=1)
            if not np.isfinite(sums).all():
                return False
        mean = sums / np.maximum(count, 1)
        block -= mean[:, None]
        if gaps is not None:
            block[gaps] = 0
        shift, share = mean - self.mean, count / np.maximum(self.count + count, 1)
        self.squares += np.einsum("ij,ij->i", block, block) + shift**2 * share * self.count
        self.mean += shift * share
        self.count += count
        return True


def normalization_adapt(original: Any, layer: Any, data: Any) -> None:
    if layer.input_mean is not None:
        raise ValueError(f"The layer {layer.name!r} was given a mean, so it cannot be adapted.")
    if data_adapters.is_tf_dataset(data):
        spec = data.element_spec[0] if isinstance(data.element_spec, tuple) else data.element_spec
        data = data.batch(128) if len(spec.shape) == 1 else data  # Keras takes these for samples.
    moments, source = None, inputs.source_for(layer)
    for array, source in _numbers(layer, data):
        _build_for(layer, array.shape)
        moments = moments or Moments(math.prod(inside(layer).mean_and_var_shape))
        with np.errstate(invalid="ignore", over="ignore"):
            if not all(map(moments.add, _blocks(array, inside(layer).keep_axis))):
                index = first_index(np.abs(array) == np.nanmax(np.abs(array)))
                raise source.fault(index, str(array[index]), "a number whose square is finite")
    if moments is None:
        raise FeedError("adapt() got an empty iterable, but needs at least one batch.")
    if not moments.count.all():
        feature = int(np.argmin(moments.count))
        name = repr(source.columns[feature]) if len(source.columns) else feature
        raise FeedError(f"In {source.name}: the feature {name} has no values to take a mean of.")
    layer.adapt_mean.assign(moments.mean.reshape(inside(layer).mean_and_var_shape))
    layer.adapt_variance.assign((moments.squares / moments.count).reshape(layer.adapt_mean.shape))
    layer.finalize_state()


def _build_for(layer: Any, shape: tuple[int, ...]) -> None:
    if not layer.built:
        layer.build(shape)
    built = tuple(inside(layer).build_input_shape)
    if len(shape) != len(built) or any(
        shape[axis] != built[axis] for axis in inside(layer).keep_axis
    ):
        raise FeedError(
            f"The layer {layer.name!r} was built for the shape {built}, but adapt() got data of "
            f"an incompatible shape, {shape}."
        )


def _blocks(array: np.ndarray, kept: tuple[int, ...]) -> Iterator[np.ndarray]:
    """Yield float64 copies of parts of the array, each with a row for every feature."""
    features = math.prod(array.shape[axis] for axis in kept)
    step = max(16, _BLOCK // max(1, math.prod(array.shape[1:])))
    is_whole = 0 in kept or not array.ndim
    for part in (
        [array] if is_whole else (array[at : at + step] for at in range(0, len(array), step))
    ):
        moved = np.moveaxis(np.asarray(part), kept, range(len(kept)))
        # NumPy sums slowly along a short axis, so few features are laid out one after another.
        yield moved.astype(np.float64, order="C" if features < 64 else "K").reshape(features, -1)


def discretization_adapt(original: Any, layer: Any, data: Any, steps: int | None = None) -> None:
    if layer.num_bins is None:
        original(layer, data, steps)  # It refuses.
    summarize(layer, (array for array, _ in _numbers(layer, data, steps)))


def update_summary(original: Any, layer: Any, data: Any) -> None:
    if type(data) is not np.ndarray or data.dtype != np.float32:
        original(layer, data)
        return
    summary = discretization.summarize(data, layer.epsilon)
    layer.summary = discretization.merge_summaries(summary, layer.summary, layer.epsilon)


def summarize(layer: Any, batches: Iterable[np.ndarray]) -> None:
    """Adapt a `Discretization` by Keras's own summaries, which depend on the batches' sizes.

    They are float32, so a float64 layer's values are measured from the first batch's median.
    """
    layer.reset_state()
    is_wide, origin = layer.compute_dtype == "float64", 0.0
    for batch in batches:
        values: Any = np.asarray(batch[...], np.float64 if is_wide else np.float32).ravel()
        values = values[~np.isnan(values)] if np.isnan(values.max(initial=0)) else values
        if is_wide and len(values) and not layer.summary.size:
            origin = float(np.nan_to_num(np.median(values), posinf=0, neginf=0))
        if len(values):
            layer.update_state(values - origin if origin else values)
    if not layer.summary.size:
        raise FeedError(f"In the data for {layer.name!r}: there are no values to make bins of.")
    layer.finalize_state()
    if origin:
        layer.summary = layer.summary + np.array([[origin], [0]])
        layer.bin_boundaries = [origin + each for each in layer.bin_boundaries]


def _numbers(layer: Any, data: Any, steps: int | None = None) -> Iterator[tuple[Any, Source]]:
    """Yield the data's batches, in the dtypes in which they are held."""
    source = inputs.source_for(layer)
    batches: Iterable[tuple[Any, Source]] = [(data, source)]
    if is_stream := inputs.is_stream(data) or _is_list_of_batches(data):
        batches = inputs.batches_of(data, source, steps)
    for batch, place in batches:
        if is_stream and isinstance(batch, list):
            batch = batch[0] if _is_list_of_batches(batch) else batch
        elif is_stream and not hasattr(batch, "shape") and type(layer).__name__ == "Normalization":
            raise place.fault((), f"a {type(batch).__name__}", "a batch that has a `.shape`")
        if containers.is_series(batch) and getattr(layer, "axis", None) == ():
            batch = batch.to_numpy()
        checked = feeds.check(batch, place, "float64")
        yield checked.array, checked.source


def _is_list_of_batches(data: Any) -> bool:
    if not isinstance(data, list | tuple):
        return False
    first = data[0] if data else np.zeros(0)
    return len(getattr(first[0] if isinstance(first, tuple) else first, "shape", ())) > 0
