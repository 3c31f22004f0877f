"""Which of KerasHub's language models can be read and continued a piece at a time."""

from __future__ import annotations

import inspect
from typing import Any

import keras

from keras_gingham.src.hub.standin import StandIn
from keras_gingham.src.internals import inside

# Their `generate_step` only fills a cache of keys and values, and hands it to the sampler.
_PLAIN = {
    *("Bloom", "Falcon", "Gemma", "Gemma3", "GPT2", "GPTNeoX", "GptOss", "Llama", "Mistral"),
    *("Mixtral", "OPT", "Phi3", "Qwen", "QwenMoe", "Qwen3", "Qwen3Moe", "SmolLM3"),
}
_TABLES_OF_POSITIONS = {"GPT2", "OPT"}
_BIASED_FROM_THE_END = {"Bloom", "Falcon"}


def _owner(thing: Any, method: str) -> type:
    return next((each for each in type(thing).__mro__ if method in vars(each)), object)


def _is_stock(model: Any, method: str) -> bool:
    return method not in vars(model) and _owner(model, method).__module__.startswith("keras_hub.")


def _family(model: Any) -> str | None:
    name = _owner(model, "generate_step").__name__.removesuffix("CausalLM")
    return name if _is_stock(model, "generate_step") else None


def obstacle(model: Any) -> str | None:
    """Return why a model must be left to its own `generate_step`, if it must."""
    from keras_hub.samplers import Sampler

    if _family(model) not in _PLAIN:
        return f"{type(model).__name__} has a way of its own to generate"
    if not hasattr(model, "sampler"):
        return "it has no sampler until it is compiled"
    if _owner(model.sampler, "__call__") is not Sampler:
        return f"{type(model.sampler).__name__} does not settle on one token at a time"
    return None


def most_positions(model: Any) -> int | None:
    """Return how many tokens the model has learned positions for, if that is how it counts."""
    return model.backbone.max_sequence_length if _family(model) in _TABLES_OF_POSITIONS else None


def needs_short_cache(model: Any) -> bool:
    """ALiBi counts back from the cache's end, and half floats lose a large count's last digits."""
    return _family(model) in _BIASED_FROM_THE_END


def logits_at(model: Any, tokens: Any, cache: Any, start: Any, row: Any) -> tuple[Any, Any]:
    """Add tokens to the cache at `start`. Return the logits after the one at `row`, and it."""
    logits, hidden, cache = model.call_with_cache(tokens, cache, start)
    if not _is_stock(model, "call_with_cache"):
        return logits[:, row], cache
    return model.backbone.token_embedding(hidden[:, row, None], reverse=True)[:, 0], cache


def empty_cache(model: Any, batch: int, length: int) -> Any:
    """Return the zeros that the model's `call_with_cache` takes."""

    def as_given(token_ids: Any, cache: Any, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        return None, None, cache

    build = inside(type(model)).build_cache
    images = [None] * (len(inspect.signature(build).parameters) - 2)
    ids = keras.ops.zeros((batch, length), "int32")
    return build(StandIn(model, call_with_cache=as_given), ids, *images)[1]
