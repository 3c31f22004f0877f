"""Folders that are written whole or not at all: presets, and models for transformers."""

from __future__ import annotations

import inspect
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import keras

from gingham.support.files import replacing
from keras_gingham.src.hub.published import FILE_NAME, published
from keras_gingham.src.hub.standin import StandIn
from keras_gingham.src.internals import inside


def into_draft(original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    """For a method whose first argument is the folder that it fills."""
    call = inspect.signature(original).bind(*args, **kwargs)
    name = list(call.arguments)[1]
    with replacing(Path(call.arguments[name]).resolve()) as draft:
        call.arguments[name] = str(draft)
        original(*call.args, **call.kwargs)


def naming_numpy_backend(module: Any) -> Any:
    """The exporter writes through NumPy for JAX, with nothing of JAX's."""
    return StandIn(module, config=StandIn(module.config, backend=lambda: "jax"))


def export_backbone(original: Callable[..., None], backbone: Any, *args: Any, **k: Any) -> None:
    """KerasHub would write a quantized layer's codes as if they were its weights."""
    is_quantized = any(layer.quantization_mode for layer in inside(backbone).flatten_layers())
    original(_in_floats(backbone) if is_quantized else backbone, *args, **k)


def _in_floats(backbone: Any) -> Any:
    dtype = backbone.dtype_policy.variable_dtype
    twin = type(backbone).from_config(backbone.get_config() | {"dtype": dtype})
    for layer, plain in zip(_weighted(backbone), _weighted(twin), strict=True):
        weights = _own_weights(layer)
        for variable in _own_variables(plain):
            variable.assign(weights[variable.name])
    return twin


def _own_variables(layer: Any) -> list[Any]:
    return inside(layer).trainable_variables + inside(layer).non_trainable_variables


def _weighted(backbone: Any) -> list[Any]:
    return [layer for layer in inside(backbone).flatten_layers() if _own_variables(layer)]


def _own_weights(layer: Any) -> dict[str, Any]:
    """Return a layer's variables by name, with its codes expanded and LoRA's product added."""
    from keras.src.quantizers.strategy_registry import get_strategy

    weights = {variable.name: variable.value for variable in _own_variables(layer)}
    name = "embeddings" if "embeddings" in weights else "kernel"
    if layer.quantization_mode and (quantized := inside(layer).quantized_weight()):
        weights[name] = quantized.dequantize("float32")
        if "reverse_embeddings" in weights:
            read = inside(get_strategy(layer.quantization_mode)).get_reverse_lookup_quantized_weight
            reverse = read(layer, inside(layer).quantization_geometry())
            weights["reverse_embeddings"] = reverse.dequantize("float32")
    if getattr(layer, "lora_enabled", False):
        product = keras.ops.matmul(weights[f"lora_{name}_a"], weights[f"lora_{name}_b"])
        weights[name] = weights[name] + product * (layer.lora_alpha / layer.lora_rank)
    return weights


def export_tokenizer(original: Callable[..., None], tokenizer: Any, path: str) -> None:
    original(tokenizer, path)
    Path(path, FILE_NAME).unlink(missing_ok=True)
    facts = published(tokenizer)
    settings: dict[str, Any] = dict(facts.named_tokens)
    if template := getattr(tokenizer, "chat_template", None):
        settings["chat_template"] = template
    if facts.splitting:
        settings["clean_up_tokenization_spaces"] = False
    _update(Path(path, "tokenizer_config.json"), lambda config: config.update(settings))
    if (splitting := facts.splitting) and (whole := Path(path, "tokenizer.json")).exists():

        def split_as_published(config: dict[str, Any]) -> None:
            config.update({name: splitting[name] for name in ("normalizer", "pre_tokenizer")})
            config["model"]["ignore_merges"] = splitting["ignore_merges"]

        _update(whole, split_as_published)


def _update(path: Path, change: Callable[[dict[str, Any]], None]) -> None:
    config = json.loads(path.read_bytes())
    change(config)
    path.write_text(json.dumps(config, indent=2), "utf-8")
