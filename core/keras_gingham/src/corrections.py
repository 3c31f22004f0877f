"""Ops and layers that Keras writes once for all backends, in a way that spoils some results."""

from collections.abc import Callable
from functools import partial
from typing import Any

from gingham.tensor.checks import require_index
from keras_gingham.src import patches
from keras_gingham.src.ops.core import convert_to_tensor
from keras_gingham.src.ops.image.patches import extract, reconstruct

Function = Callable[..., Any]


def install() -> None:
    patches.EXTRACT_PATCHES.replace(lambda _: partial(extract, 2))
    patches.EXTRACT_VOLUMES.replace(lambda _: partial(extract, 3))
    patches.RECONSTRUCT_PATCHES.replace(lambda _: reconstruct)
    patches.EMBED.wrap(_embed)
    patches.EMBED_QUANTIZED.wrap(_embed_quantized)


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
