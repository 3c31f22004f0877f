"""From a text, or the messages of a conversation, to tokens."""

from __future__ import annotations

import functools
import json
import re
import weakref
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any, NoReturn

import numpy as np

from gingham.errors import PromptError
from keras_gingham.src.hub.generating import without_start_token
from keras_gingham.src.hub.published import published

_TURN_ENDS = {"<|im_end|>", "<|eot_id|>", "<end_of_turn>", "<|end|>"}
# KerasHub's own presets come with no template. These layouts go with the token that opens a turn.
_LAYOUTS = {
    "<|im_start|>": (
        "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    ),
    "<|start_header_id|>": (
        "{{ bos_token }}{% for m in messages %}<|start_header_id|>{{ m.role }}<|end_header_id|>\n\n"
        "{{ m.content | trim }}<|eot_id|>{% endfor %}"
        "{% if add_generation_prompt %}<|start_header_id|>assistant<|end_header_id|>\n\n{% endif %}"
    ),
    "<start_of_turn>": (
        "{{ bos_token }}{% for m in messages %}"
        "<start_of_turn>{{ 'model' if m.role == 'assistant' else 'user' }}\n"
        "{{ m.content | trim }}<end_of_turn>\n{% endfor %}"
        "{% if add_generation_prompt %}<start_of_turn>model\n{% endif %}"
    ),
}

_pieces: weakref.WeakKeyDictionary[Any, dict[str, list[int]]] = weakref.WeakKeyDictionary()
"""For each tokenizer, the last conversation's texts between special tokens, with their tokens."""


def text_tokens(preprocessor: Any, text: str) -> list[int]:
    """Return what `generate` would read."""
    tokenizer = preprocessor.tokenizer
    _require_unicode(text)
    if not preprocessor.built:
        preprocessor.build(None)
    start = np.ravel(preprocessor.packer.start_value or []).tolist()
    return start + _tokenized(tokenizer, without_start_token(text, tokenizer))


def conversation_tokens(tokenizer: Any, messages: Sequence[Any]) -> list[int]:
    """They end with those that open the assistant's turn."""
    text = _laid_out(tokenizer, messages)
    _require_unicode(text)
    special, before, now = special_ids(tokenizer), _pieces.get(tokenizer, {}), {}
    pattern = "|".join(map(re.escape, sorted(special, key=len, reverse=True)))
    tokens: list[int] = []
    for piece in filter(None, re.split(f"({pattern})", text) if special else [text]):
        if piece in special:
            tokens.append(special[piece])
        else:  # Tokenizing a long conversation again would take a GPU longer than its new turn.
            now[piece] = before.get(piece) or _tokenized(tokenizer, piece)
            tokens += now[piece]
    _pieces[tokenizer] = now
    return tokens


def special_ids(tokenizer: Any) -> dict[str, int]:
    named = [*tokenizer.special_tokens, *published(tokenizer).special_tokens]
    named += getattr(tokenizer, "unsplittable_tokens", None) or []
    ids = {token: _id_of(tokenizer, token) for token in {*named, *_TURN_ENDS, *_LAYOUTS}}
    return {token: number for token, number in ids.items() if number is not None}


def _id_of(tokenizer: Any, token: str) -> int | None:
    try:
        number = int(tokenizer.token_to_id(token))
    except ValueError:
        return None
    return number if tokenizer.id_to_token(number) == token else None  # Or it is the unknown one.


def stop_ids(tokenizer: Any) -> list[int]:
    ends = [getattr(tokenizer, f"{name}_id", None) for name in ("end_token", "end_token2")]
    ends += [_id_of(tokenizer, token) for token in _TURN_ENDS]
    return sorted({each for each in (*ends, *published(tokenizer).stop_ids) if each is not None})


def _tokenized(tokenizer: Any, text: str) -> list[int]:
    return np.asarray(tokenizer.tokenize(text)).tolist()


def _require_unicode(text: str) -> None:
    if found := re.search("[\ud800-\udfff]", text):
        near = text[max(found.start() - 20, 0) : found.end()]
        raise PromptError(f"The prompt holds bytes that are not text, at the end of {near!a}.")


def chat_template(tokenizer: Any) -> str | None:
    layouts = (each for token, each in _LAYOUTS.items() if _id_of(tokenizer, token) is not None)
    return getattr(tokenizer, "chat_template", None) or next(layouts, None)


def _laid_out(tokenizer: Any, messages: Sequence[Any]) -> str:
    import jinja2

    for index, message in enumerate(messages):
        is_whole = isinstance(message, Mapping) and isinstance(message.get("role"), str)
        if not is_whole or not isinstance(message.get("content"), str):
            raise PromptError(
                'A message is like {"role": "user", "content": "Hello"}, with a text for each, '
                f"but the one at index {index} is {message!r:.200}."
            )
    if (template := chat_template(tokenizer)) is None:
        raise PromptError(
            "This model has no chat template, so it was probably not trained for conversation. "
            "Give it a text to continue, or set model.preprocessor.tokenizer.chat_template."
        )
    ends = {"bos_token": "start_token", "eos_token": "end_token"}
    names = {name: getattr(tokenizer, ours, None) or "" for name, ours in ends.items()}
    names |= published(tokenizer).named_tokens
    try:
        return _compiled(template).render(
            names, messages=messages, add_generation_prompt=True, tools=None
        )
    except (jinja2.TemplateError, TypeError, OverflowError) as error:
        raise PromptError(f"The model's chat template failed on these messages: {error}") from error


@functools.lru_cache(8)
def _compiled(template: str) -> Any:
    """A template comes with a download, so it can reach nothing but what it is given."""
    from jinja2 import TemplateError, sandbox

    def refuse(message: str) -> NoReturn:
        raise TemplateError(message)

    environment = sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    environment.filters["tojson"] = functools.partial(json.dumps, ensure_ascii=False)
    environment.globals["raise_exception"] = refuse
    environment.globals["strftime_now"] = lambda form: datetime.now().strftime(form)
    # This tag of transformers only marks the assistant's words, for training.
    return environment.from_string(re.sub(r"({%-?\s*(?:end)?)generation\b", r"\1with", template))
