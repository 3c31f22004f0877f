"""`keras_gingham.stream`: an answer as text, while it is made."""

from __future__ import annotations

import numbers
import time
from collections.abc import Generator, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from gingham.errors import LimitError, PromptError
from keras_gingham.src.hub import families, prompts
from keras_gingham.src.hub.decoder import decoder_of
from keras_gingham.src.hub.published import published

# Tokens that come faster than a screen shows them are fetched together, which keeps a GPU busy.
_SECONDS_A_CALL = 0.03
_UNFINISHED = "\N{REPLACEMENT CHARACTER}"


def stream(
    model: Any, prompt: str | Sequence[Mapping[str, str]], max_new_tokens: int = 1024
) -> Answer:
    """Yield a KerasHub `CausalLM`'s answer in pieces of text, made with the model's sampler.

    `prompt` is a text to continue, or messages such as `[{"role": "user", "content": "Hi"}]`, which
    the model's chat template lays out. What it has in common with the last prompt and answer is
    not read again. The answer ends at a stop token, at `max_new_tokens`, or with the context.
    """
    if reason := families.obstacle(model):
        raise PromptError(f"This model cannot stream, since {reason}.")
    if model.preprocessor is None:
        raise PromptError("This model has no preprocessor, which turns text into tokens and back.")
    is_count = isinstance(max_new_tokens, numbers.Integral) and not isinstance(max_new_tokens, bool)
    if not is_count or max_new_tokens < 0:
        raise PromptError(f"max_new_tokens is a count of tokens, not {max_new_tokens!r}.")
    tokenizer = model.preprocessor.tokenizer
    if isinstance(prompt, str):
        tokens = prompts.text_tokens(model.preprocessor, prompt)
    elif isinstance(prompt, list | tuple):
        tokens = prompts.conversation_tokens(tokenizer, prompt) if prompt else []
    else:
        raise PromptError(f"A prompt is a text or a list of messages, not {prompt!r:.200}.")
    if not tokens:
        raise PromptError("The prompt is empty.")
    context = families.most_positions(model) or published(tokenizer).context_length
    if context and len(tokens) >= context:
        raise LimitError(
            f"The prompt has {len(tokens):,} tokens, which leaves no room for an answer in the "
            f"model's context of {context:,}. Shorten it."
        )
    length = len(tokens) + int(max_new_tokens)
    return Answer(model, tokens, min(length, context or length))


class Answer(Iterator[str]):
    """Pieces of text. `token_ids` holds the answer's tokens so far, and `prompt_ids` the prompt's.

    `is_complete` says that the model has ended it, and no limit such as `most_tokens`.
    """

    def __init__(self, model: Any, prompt_ids: list[int], length: int) -> None:
        self.prompt_ids, self.is_complete = prompt_ids, False
        self.most_tokens = length - len(prompt_ids)
        self.token_ids: list[int] = []
        self._arrivals: list[tuple[float, int]] = []
        self._pieces = self._made(model, length)

    @property
    def tokens_a_second(self) -> float | None:
        """The rate after the first two tokens, which may have waited for the compiler."""
        if len(self._arrivals) < 3:
            return None
        (start, before), (end, count) = self._arrivals[1], self._arrivals[-1]
        return (count - before) / (end - start)

    def __next__(self) -> str:
        return next(self._pieces)

    def close(self) -> None:
        self._pieces.close()

    def _made(self, model: Any, length: int) -> Generator[str, None, None]:
        tokenizer = model.preprocessor.tokenizer
        stops, text = prompts.stop_ids(tokenizer), _Text(tokenizer)
        unseen = {*stops, *tokenizer.special_token_ids}
        given = np.array([self.prompt_ids], "int32")
        for made in decoder_of(model).continued(given, length, stops, _SECONDS_A_CALL, True):
            self._arrivals.append((time.perf_counter(), len(self.token_ids) + made.size))
            for token in made[0].tolist():
                self.token_ids.append(token)
                self.is_complete = token in stops
                if token not in unseen and (piece := text.extended(token)):
                    yield piece
        if piece := text.rest():
            yield piece


class _Text:
    """A token may be part of a character, and its leading space may depend on the one before."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._shown: list[int] = []
        self._waiting: list[int] = []

    def extended(self, token: int) -> str:
        self._waiting.append(token)
        if not (piece := self.rest()) or piece.endswith(_UNFINISHED):
            return ""
        self._shown, self._waiting = self._waiting, []
        return piece

    def rest(self) -> str:
        return self._decoded(self._shown + self._waiting)[len(self._decoded(self._shown)) :]

    def _decoded(self, tokens: list[int]) -> str:
        return self._tokenizer.detokenize(tokens) if tokens else ""
