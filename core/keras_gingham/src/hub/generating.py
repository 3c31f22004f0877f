"""KerasHub's `generate`, with its prompts checked and its tokens made by the decoder."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from gingham.errors import LimitError
from gingham.tensor import as_tensor, is_tracing
from keras_gingham.src.hub import families
from keras_gingham.src.hub.cache import FREE
from keras_gingham.src.hub.decoder import decoder_of
from keras_gingham.src.hub.standin import StandIn

_SECONDS_A_CALL = 0.25  # Ctrl-C is heard between calls.
_PROMPT_MASKS = ("padding_mask", "decoder_padding_mask")


def generate(original: Callable[..., Any], model: Any, *args: Any, **kwargs: Any) -> Any:
    preprocessor = model.preprocessor
    if preprocessor is not None:
        preprocessor = StandIn(preprocessor, generate_preprocess=partial(_prepared, preprocessor))
    step = partial(_step, model, model.make_generate_function())
    changed = StandIn(model, preprocessor=preprocessor, make_generate_function=lambda: step)
    return original(changed, *args, **kwargs)


def without_start_token(prompt: Any, tokenizer: Any) -> Any:
    """The preprocessor adds one, and a second would change the answer."""
    if isinstance(prompt, list | tuple):
        return type(prompt)(without_start_token(each, tokenizer) for each in prompt)
    start = getattr(tokenizer, "start_token", None)
    return prompt.removeprefix(start) if isinstance(prompt, str) and start else prompt


def _prepared(preprocessor: Any, prompts: Any, sequence_length: int | None) -> Any:
    prompts = without_start_token(prompts, preprocessor.tokenizer)
    inputs = preprocessor.generate_preprocess(prompts, sequence_length=sequence_length)
    for name in filter(inputs.__contains__, _PROMPT_MASKS):
        mask = np.asarray(inputs[name])
        if not mask.all(-1).any():
            continue
        limit = mask.shape[-1]  # A prompt either just fits, or was cut.
        longer = preprocessor.generate_preprocess(prompts, sequence_length=limit + 1)
        if (is_cut := np.asarray(longer[name]).sum(-1) > limit).any():
            which = "The prompt" if is_cut.size == 1 else f"The prompt at index {is_cut.argmax()}"
            raise LimitError(
                f"{which} has more than max_length={limit} tokens, a limit that counts the prompt "
                "and the answer together. Pass a larger max_length, or shorten the prompt."
            )
    return inputs


def _step(model: Any, stock: Callable[..., Any], inputs: Any, stop_token_ids: Any) -> Any:
    if is_tracing() or families.obstacle(model) or (given := _plain_prompts(inputs)) is None:
        return stock(inputs, stop_token_ids=stop_token_ids)
    stops = [int(each) for each in (() if stop_token_ids is None else stop_token_ids)]
    is_free = given == FREE
    tokens, position = np.array(inputs["token_ids"]), (~is_free).sum(1).min()
    decoder = decoder_of(model)
    for made in decoder.continued(given, given.shape[1], stops, _SECONDS_A_CALL, resumes=False):
        tokens[:, position : position + made.shape[1]] = made
        position += made.shape[1]
    ends = np.isin(tokens, stops) & is_free
    mask = ends.cumsum(1) == ends  # Up to the first stop token, and that too.
    return {"token_ids": as_tensor(tokens), "padding_mask": as_tensor(mask)}


def _plain_prompts(inputs: Any) -> np.ndarray | None:
    """Return the tokens and then `FREE`, if the prompts are text alone, padded on the right."""
    if not isinstance(inputs, dict) or inputs.keys() != {"token_ids", "padding_mask"}:
        return None
    tokens, mask = np.asarray(inputs["token_ids"]), np.asarray(inputs["padding_mask"], bool)
    if tokens.ndim != 2 or tokens.shape != mask.shape or tokens.dtype.kind not in "iu":
        return None
    is_plain = tokens.size and mask[:, 0].all() and (mask[:, :-1] >= mask[:, 1:]).all()
    fits = is_plain and 0 <= tokens[mask].min() <= tokens[mask].max() <= np.iinfo("int32").max
    return np.where(mask, tokens.astype("int32"), FREE) if fits else None
