"""Save a layer's weights with nothing lost, and load them as the file has them.

Keras adds LoRA's product to a quantized weight and rounds the sum, which undoes most of a fine-tune
in int4. That sum is still saved, for other backends. The two parts are saved beside it.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

import keras
import numpy as np

from keras_gingham.src.hub.configs import untold_backbones
from keras_gingham.src.hub.standin import shadowed
from keras_gingham.src.internals import inside

_BASE, _FACTORS = "lora_base", "lora_factors"


def _factors(layer: Any, name: str) -> dict[str, Any]:
    return {side: getattr(layer, f"lora_{name}_{side}") for side in "ab"}


def save(original: Callable[..., None], layer: Any, store: Any, name: str) -> None:
    original(layer, store, name)
    path = getattr(inside(store), "h5_entry_path", None)
    if path is not None and layer.built and layer.lora_enabled and layer.quantization_mode:
        with shadowed(layer, "lora_enabled", False):
            original(layer, store.make(f"{path}/{_BASE}"), name)
        store.make(f"{path}/{_FACTORS}")
        for key, value in {**_factors(layer, name), "alpha": np.float32(layer.lora_alpha)}.items():
            store[key] = value
        store.make(path)


def load(original: Callable[..., None], layer: Any, store: Any, name: str) -> None:
    path = getattr(inside(store), "h5_entry_path", None)
    if path is None or not layer.built:
        return original(layer, store, name)
    if len(store) != len(inside(layer).trainable_variables + inside(layer).non_trainable_variables):
        _quantize_as_stored(layer, store, name)
        _tie_as_stored(layer, store)
    if not layer.quantization_mode or not store.has_path(f"{path}/{_FACTORS}"):
        return original(layer, store, name)
    store.get(f"{path}/{_FACTORS}")
    saved = {key: store[key] for key in ("a", "b", "alpha")}
    rank, alpha = saved["a"].shape[-1], saved["alpha"]
    if not layer.lora_enabled:
        layer.enable_lora(rank, float(alpha))
    if (layer.lora_rank, np.float32(layer.lora_alpha)) != (rank, alpha):
        return original(layer, store.get(path), name)
    original(layer, store.get(f"{path}/{_BASE}"), name)
    for side, factor in _factors(layer, name).items():
        factor.assign(saved[side])
    store.get(path)
    return None


def _quantize_as_stored(layer: Any, store: Any, name: str) -> None:
    """A description names quantized layers by their paths, and misses those that Keras numbers."""
    if layer.quantization_mode or "0" not in store or (codes := store["0"]).dtype != np.int8:
        return
    is_nibbles = codes.shape[-1] == 1 and not (codes >> 4).any()  # One column packs into one.
    if codes.shape == tuple(getattr(layer, f"_{name}").shape) and not is_nibbles:
        layer.quantize("int8", type_check=False)
        return
    has_bias = getattr(layer, "bias", None) is not None
    groups = str(3 + has_bias)  # After the codes, the scales and the zeros.
    is_grouped = store[str(1 + has_bias)].ndim == 2
    size = int((store[groups] == 0).sum()) if is_grouped else -1
    layer.quantize(config=keras.quantizers.Int4QuantizationConfig(block_size=size))


def _tie_as_stored(layer: Any, store: Any) -> None:
    backbone = next((each for each in untold_backbones if each.token_embedding is layer), None)
    reverse = [name for name in vars(layer) if name.startswith("reverse_embeddings")]
    reverse = [name for name in reverse if getattr(layer, name) is not None]
    if backbone is not None and reverse and len(store) == len(layer.weights) - len(reverse):
        for name in reverse:
            delattr(layer, name)
        layer.tie_weights = backbone.tie_word_embeddings = True


def enable_lora(original: Callable[..., None], backbone: Any, rank: int, *a: Any, **k: Any) -> None:
    """Go on with the factors that a file gave, where Keras would refuse to enable LoRA again."""
    with contextlib.ExitStack() as stack:
        is_first = not getattr(inside(backbone), "lora_enabled_layers", None)
        for layer in inside(backbone).flatten_layers() if is_first else ():
            if getattr(layer, "lora_enabled", False) and layer.lora_rank == rank:
                stack.enter_context(shadowed(layer, "enable_lora", lambda rank: None))
        original(backbone, rank, *a, **k)
