"""What a model's publisher says of its tokenizer, which KerasHub drops. It is saved beside it."""

from __future__ import annotations

import json
import re
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from gingham.errors import PresetError, warn
from keras_gingham.src.internals import inside

FILE_NAME = "published.json"
_ATTRIBUTE = "_gingham_published"
_AS_GPT2 = {
    "normalizer": None,
    "pre_tokenizer": {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True},
    "ignore_merges": False,
}


@dataclass(frozen=True)
class Published:
    splitting: dict[str, Any] | None = None
    """How text is normalized and cut into words, as the `tokenizers` library writes that down."""
    named_tokens: dict[str, str] = field(default_factory=dict)
    """Such as "bos_token", for the chat template."""
    special_tokens: list[str] = field(default_factory=list)
    stop_ids: list[int] = field(default_factory=list)
    context_length: int | None = None


def published(tokenizer: Any) -> Published:
    return vars(tokenizer).get(_ATTRIBUTE) or Published()


def _attach(tokenizer: Any, facts: Published, chat_template: str | None) -> None:
    import tokenizers

    vars(tokenizer)[_ATTRIBUTE] = facts
    tokenizer.chat_template = chat_template
    if facts.splitting and not tokenizer.add_prefix_space:
        steps = {name: facts.splitting[name] for name in ("normalizer", "pre_tokenizer")}
        empty = {"model": {"type": "BPE", "vocab": {}, "merges": []}}
        theirs = tokenizers.Tokenizer.from_str(json.dumps(steps | empty))
        inside(tokenizer).maybe_initialized_tokenizers()
        ours = inside(tokenizer).tokenizer
        ours.normalizer, ours.pre_tokenizer = theirs.normalizer, theirs.pre_tokenizer
        ours.model.ignore_merges = facts.splitting["ignore_merges"]


def _optional_file(preset: str, name: str) -> Path | None:
    from keras_hub.src.utils.preset_utils import get_file

    try:
        return Path(get_file(preset, name))
    except FileNotFoundError:
        return None


def _optional_json(preset: str, name: str) -> dict[str, Any]:
    path = _optional_file(preset, name)
    return json.loads(path.read_bytes()) if path else {}


def convert_tokenizer(original: Callable[..., Any], loader: Any, *args: Any, **kwargs: Any) -> Any:
    from keras_hub.tokenizers import BytePairTokenizer, SentencePieceTokenizer

    tokenizer = original(loader, *args, **kwargs)
    if not isinstance(tokenizer, BytePairTokenizer | SentencePieceTokenizer):
        return tokenizer
    settings = _optional_json(loader.preset, "tokenizer_config.json")
    stops = _optional_json(loader.preset, "generation_config.json").get("eos_token_id")
    named = {name: each for name, each in settings.items() if name.endswith("_token")}
    named = {name: x["content"] if isinstance(x, dict) else x for name, x in named.items()}
    added = settings.get("added_tokens_decoder", {}).values()
    # A subclass that builds its own pipeline knows how its text is split.
    builder = getattr(inside(type(tokenizer)), "set_vocabulary_and_merges_tokenizers", None)
    is_split_as_llama = builder is inside(BytePairTokenizer).set_vocabulary_and_merges_tokenizers
    facts = Published(
        splitting=_splitting(loader.preset, settings) if is_split_as_llama else None,
        named_tokens={name: text for name, text in named.items() if isinstance(text, str)},
        special_tokens=[each["content"] for each in added if each.get("special")],
        stop_ids=[stops] if isinstance(stops, int) else stops or [],
        context_length=loader.config.get("max_position_embeddings"),
    )
    _attach(tokenizer, facts, _chat_template(loader.preset, settings))
    return tokenizer


def _splitting(preset: str, settings: dict[str, Any]) -> dict[str, Any] | None:
    if str(settings.get("tokenizer_class")).removesuffix("Fast") == "GPT2Tokenizer":
        return _AS_GPT2  # transformers goes by the class, whatever tokenizer.json says.
    if not (whole := _optional_json(preset, "tokenizer.json")):
        return None
    if "ByteLevel" not in json.dumps(whole["pre_tokenizer"]):
        raise PresetError(
            f"KerasHub would read the tokenizer of {preset} as one of bytes, which it is not, and "
            "give the model wrong tokens."
        )
    steps = {name: whole[name] for name in ("normalizer", "pre_tokenizer")}
    return steps | {"ignore_merges": whole["model"].get("ignore_merges", False)}


def _chat_template(preset: str, settings: dict[str, Any]) -> str | None:
    if path := _optional_file(preset, "chat_template.jinja"):
        return path.read_text("utf-8")
    template = settings.get("chat_template")
    if isinstance(template, list):
        return next((each["template"] for each in template if each["name"] == "default"), None)
    return template


def save_assets(original: Callable[..., None], tokenizer: Any, dir_path: str) -> None:
    original(tokenizer, dir_path)
    record = asdict(published(tokenizer))
    record["chat_template"] = getattr(tokenizer, "chat_template", None)
    Path(dir_path, FILE_NAME).write_text(json.dumps(record, indent=2), "utf-8")


def load_assets(original: Callable[..., None], tokenizer: Any, dir_path: str) -> None:
    from keras.src.utils.tracking import DotNotTrackScope

    with DotNotTrackScope():  # Or Keras looks for layers among all the words, several times.
        original(tokenizer, dir_path)
    if (path := Path(dir_path, FILE_NAME)).exists():
        record = json.loads(path.read_bytes())
        template = record.pop("chat_template")
        _attach(tokenizer, Published(**record), template)


def fetch_assets(original: Callable[..., None], tokenizer: Any, preset: str) -> None:
    _optional_file(preset, f"assets/{tokenizer.config_file.split('.')[0]}/{FILE_NAME}")
    original(tokenizer, preset)


def tokenizer_config(original: Callable[..., Any], tokenizer: Any) -> dict[str, Any]:
    from keras_hub.models import Llama3Tokenizer

    config = original(tokenizer)
    if isinstance(tokenizer, Llama3Tokenizer):
        config |= {"bos_token": tokenizer.start_token, "eos_token": tokenizer.end_token}
    return config


def make_llama_tokenizer(
    original: Callable[..., None], tokenizer: Any, *args: Any, **kwargs: Any
) -> None:
    """A saved one has its special tokens as `unsplittable_tokens`, which may not be Llama's."""
    if not args and kwargs.get("vocabulary") is None and kwargs.get("unsplittable_tokens"):
        special = set(kwargs["unsplittable_tokens"])
        kwargs.setdefault("misc_special_tokens", special)
        if "eos_token" not in kwargs and not special >= {"<|begin_of_text|>", "<|end_of_text|>"}:
            kwargs = _guessed_ends(special) | kwargs
    original(tokenizer, *args, **kwargs)


def _guessed_ends(special: set[str]) -> dict[str, str]:
    def first(*patterns: str) -> str | None:
        tokens = sorted(special)
        return next((x for each in patterns for x in tokens if re.search(each, x, re.I)), None)

    end = first("im_end", "eos|</s>", "end_?of_?text", "end")
    start = first("im_start", "bos|<s>", "begin|start_?of_?text") or end
    remedy = "Model.from_preset(saved, preprocessor=Preprocessor.from_preset(original))"
    problem = "This tokenizer was saved without saying which tokens start and end a text"
    if start is None or end is None:
        raise PresetError(f"{problem}. Take it from the original, with {remedy}.")
    warn(f"{problem}. By their names, they are {start} and {end}. If not, use {remedy}.")
    return {"bos_token": start, "eos_token": end}
