"""Ops and layers that Keras writes once for all backends, in a way that spoils some results."""

from collections.abc import Callable
from functools import partial
from typing import Any

from gingham.core import dtypes
from gingham.core.extents import is_open
from gingham.numerics.arguments import widened
from gingham.tensor import Tensor
from gingham.tensor.checks import require_index
from keras_gingham.src import patches
from keras_gingham.src.ops.core import convert_to_tensor
from keras_gingham.src.ops.image.patches import extract, reconstruct
from keras_gingham.src.random import uniform

Function = Callable[..., Any]

_SHORT_INTEGERS = ("int8", "uint8", "int16", "uint16")  # float32 holds all their values.


def install() -> None:
    patches.EXTRACT_PATCHES.replace(lambda _: partial(extract, 2))
    patches.EXTRACT_VOLUMES.replace(lambda _: partial(extract, 3))
    patches.RECONSTRUCT_PATCHES.replace(lambda _: reconstruct)
    patches.EMBED.wrap(_embed)
    patches.EMBED_QUANTIZED.wrap(_embed_quantized)
    patches.NORMALIZE.wrap(_normalize)
    patches.PLACE_CROP.wrap(_place_crop)
    patches.MATCH_RANKS.wrap(_match_ranks)


def _require_ids(layer: Any, inputs: Any) -> None:
    """Check the ids that Keras will cast. The lookup itself checks the others."""
    if (ids := convert_to_tensor(inputs)).dtype not in ("int32", "int64"):
        require_index(ids, layer.input_dim)


def _embed(original: Function, layer: Any, inputs: Any) -> Any:
    _require_ids(layer, inputs)
    return original(layer, inputs)


def _embed_quantized(
    original: Function, strategy: Any, layer: Any, inputs: Any, reverse: bool = False
) -> Any:
    if not reverse:
        _require_ids(layer, inputs)
    return original(strategy, layer, inputs, reverse)


def _normalize(original: Function, x: Any, *args: Any, **kwargs: Any) -> Any:
    if not dtypes.is_float((x := convert_to_tensor(x)).dtype):
        return original(x, *args, **kwargs)
    return original(widened(x), *args, **kwargs).astype(x.dtype)


def _place_crop(
    original: Function, layer: Any, data: Any, training: bool = True, seed: Any = None
) -> Any:
    """Return the corner that Keras's RandomCrop would, by arithmetic that keeps extents open."""
    images = data["images"] if isinstance(data, dict) else data
    if not isinstance(images, Tensor) or not is_open(images.shape):
        return original(layer, data, training, seed)
    height, width = images.shape[layer.height_axis], images.shape[layer.width_axis]
    if training and height > layer.height and width > layer.width:
        seed = layer.generator if seed is None else seed
        spare = height - layer.height, width - layer.width
        return tuple(uniform((), 0, n + 1, seed=seed).astype("int32") for n in spare)
    fitting = width * layer.height // layer.width, height * layer.width // layer.height
    pairs = zip((height, width), fitting, strict=True)
    return tuple((extent - max(min(extent, wanted), 1)) // 2 for extent, wanted in pairs)


def _match_ranks(original: Function, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
    """The losses' functions call this just before their arithmetic."""
    return tuple(
        x.astype("float32") if type(x) is Tensor and x.dtype in _SHORT_INTEGERS else x
        for x in original(*args, **kwargs)
    )
