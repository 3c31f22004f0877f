"""`gingham chat`: a conversation with a language model, in the terminal."""

from __future__ import annotations

import contextlib
import enum
import importlib
import io
import sys
import time
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import typer

from gingham.cli import output
from gingham.cli.subjects.models import ModelError, chosen_device, import_keras
from gingham.core.devices.discovery import describe
from gingham.errors import LimitError, MissingExtraError, PromptError
from gingham.support.collector import collections_skipped, collector_paused

# Keras and KerasHub import each of these if it is installed, which takes seconds and up to 550 MB.
_UNUSED = (
    *("tensorflow", "tensorflow_text", "jax", "grain", "sklearn", "pandas", "matplotlib"),
    "scipy.signal",
)

Messages = list[dict[str, str]]


class Quantization(enum.StrEnum):
    INT8 = "int8"
    INT4 = "int4"


def chat(
    preset: Annotated[
        str,
        typer.Argument(
            metavar="PRESET",
            help="Such as hf://HuggingFaceTB/SmolLM2-135M-Instruct, a folder, or a .keras file.",
        ),
    ],
    quantize: Annotated[Quantization | None, typer.Option(help="Quantize the weights.")] = None,
    save: Annotated[
        Path | None,
        typer.Option(file_okay=False, metavar="FOLDER", help="Keep the model, to start sooner."),
    ] = None,
    system: Annotated[str | None, typer.Option(help="The conversation's first message.")] = None,
    temperature: Annotated[
        float, typer.Option(min=0, max=100, help="Above 0, tokens are drawn at random.")
    ] = 0,
    max_new_tokens: Annotated[int, typer.Option(min=1, help="The longest answer.")] = 1024,
    device: output.DeviceOption = None,
) -> None:
    """Talk with a language model. Ctrl-C ends an answer, and Ctrl-D the chat."""
    with output.working(f"Loading {preset}"), _hidden(_UNUSED), collector_paused():
        chosen_device(device)
        model = _loaded(preset, quantize, temperature)
    with collections_skipped():  # What is loaded stays, and is a million objects to look through.
        if save is not None:
            model.save_to_preset(str(save))
        conversation = _Conversation(model, system, max_new_tokens)
        for line in _lines():
            conversation.answer(line)


@contextlib.contextmanager
def _hidden(packages: tuple[str, ...]) -> Iterator[None]:
    """Have packages seem not to be installed."""
    absent: dict[str, Any] = {name: None for name in packages if name not in sys.modules}
    sys.modules.update(absent)
    try:
        yield
    finally:
        for name in absent:
            sys.modules.pop(name, None)


def _loaded(preset: str, quantize: str | None, temperature: float) -> Any:
    keras = import_keras()
    try:
        hub = importlib.import_module("keras_hub")
        importlib.import_module("jinja2")
    except ModuleNotFoundError as error:
        raise MissingExtraError(f"{error}. Run `gingham install keras-hub`.") from error
    try:
        if preset.endswith(".keras"):
            model = keras.saving.load_model(preset, compile=False)
        else:
            model = hub.models.CausalLM.from_preset(preset, dtype=_stored_dtype(preset))
    except Exception as error:
        raise ModelError(f"Could not load {preset}: {describe(error)}") from error
    if not isinstance(model, hub.models.CausalLM) or model.preprocessor is None:
        raise ModelError(f"{preset} is not a language model with a tokenizer.")
    from keras_gingham.src.internals import inside  # Keras is loaded by now.

    modes = {layer.quantization_mode for layer in inside(model).flatten_layers()} - {None}
    if quantize and modes - {quantize}:
        raise ModelError(f"{preset} is in {min(modes)} already. Leave out --quantize.")
    if quantize and not modes:
        with warnings.catch_warnings(action="ignore"):  # That norms have nothing to quantize.
            model.backbone.quantize(str(quantize), verbose=False)
    sampler = hub.samplers.TopPSampler(0.95, 40, temperature=temperature) if temperature else None
    model.compile(sampler=sampler or "greedy")
    return model


def _stored_dtype(preset: str) -> str | None:
    """KerasHub would widen the weights to float32, which takes twice the memory and the time."""
    from keras_hub.src.utils.preset_utils import load_json

    config = load_json(preset)
    name = config.get("torch_dtype") or config.get("config", config).get("dtype")
    name = name.get("config", {}).get("name") if isinstance(name, dict) else name
    return "bfloat16" if name in ("bfloat16", "float16") else None  # float16 may overflow.


def _lines() -> Iterator[str]:
    if isinstance(sys.stdin, io.TextIOWrapper):
        sys.stdin.reconfigure(errors="surrogateescape")  # `stream` says where such bytes are.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")
    if is_typed := sys.stdin.isatty():
        with contextlib.suppress(ImportError):
            importlib.import_module("readline")  # It gives `input` editing and history.
        output.note("Ctrl-C ends an answer, and Ctrl-D the chat.")
    with contextlib.suppress(EOFError):
        while True:
            if line := input("> " if is_typed else "").lstrip("\N{BYTE ORDER MARK}").strip():
                yield line


class _Conversation:
    def __init__(self, model: Any, system: str | None, max_new_tokens: int) -> None:
        from keras_gingham.src.hub import prompts, streaming

        self._start = lambda prompt: streaming.stream(model, prompt, max_new_tokens)
        self._opening: Messages = [{"role": "system", "content": system}] if system else []
        self._turns: Messages = []
        self._max_new_tokens = max_new_tokens
        self._start("Hello")  # What would be wrong with any prompt ends the command.
        self._can_converse = prompts.chat_template(model.preprocessor.tokenizer) is not None
        if not self._can_converse:
            output.note("This model has no chat template, so it continues each line as a text.")

    def answer(self, line: str) -> None:
        question, start = {"role": "user", "content": line}, time.perf_counter()
        try:
            answer = self._fitted(question) if self._can_converse else self._start(line)
        except (LimitError, PromptError) as error:
            output.complain(f"Error: {error}")
            return
        pieces, first, ending = [], None, ""
        try:
            for piece in answer:
                first = first or time.perf_counter()
                pieces.append(piece)
                print(output.text(piece).plain, end="", flush=True)
            ending = "" if answer.is_complete else ", cut short at the limit"
        except KeyboardInterrupt:
            ending = ", interrupted"
        print(flush=True)
        if pieces:
            self._turns += [question, {"role": "assistant", "content": "".join(pieces)}]
        report = f"{len(answer.token_ids)} tokens"
        if first is not None:
            report += f", the first in {first - start:.2f} s"
        if rate := answer.tokens_a_second:
            report += f", then {rate:.1f} tokens/s"
        output.note(f"[{report}{ending}]")

    def _fitted(self, question: dict[str, str]) -> Any:
        """Start an answer, dropping the earlier half of the turns until it has room."""
        turns = self._turns
        while turns:
            with contextlib.suppress(LimitError):
                answer = self._start([*self._opening, *turns, question])
                if answer.most_tokens >= min(self._max_new_tokens, len(answer.prompt_ids) // 3):
                    break
            turns = turns[2 * (len(turns) // 4 + 1) :]
        else:
            answer = self._start([*self._opening, question])
        if len(turns) < len(self._turns):
            output.note("The model's context is full, so it has forgotten the earliest turns.")
        self._turns = turns
        return answer
