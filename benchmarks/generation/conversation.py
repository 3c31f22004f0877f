"""Time streaming beside `generate`, and a tenth turn beside a first. It downloads nothing."""

import argparse
import itertools
import json
import statistics
import string
import time
from collections.abc import Callable

import numpy as np
from hub import keras, models
from sizes import FORMATS, SIZES

import keras_gingham

ROUNDS, NEW, HISTORY, TURNS = 5, 128, 1500, 9
SPECIAL = ["<|im_start|>", "<|im_end|>"]


def tokenizer(size: int) -> keras.Layer:
    """Words of four letters, each of which is one token."""
    letters = [*string.ascii_lowercase, "Ġ", "Ċ"]
    merges = [f"Ġ {letter}" for letter in letters[:26]]
    for length in (1, 2, 3):
        for word in itertools.product(letters[:26], repeat=length + 1):
            if len(merges) + len(letters) + len(SPECIAL) < size:
                merges.append(f"Ġ{''.join(word[:-1])} {word[-1]}")
    tokens = [*SPECIAL, *letters, *[merge.replace(" ", "") for merge in merges]]
    vocabulary = {token: number for number, token in enumerate(tokens)}
    return models.Llama3Tokenizer(vocabulary, merges, *SPECIAL, misc_special_tokens=set())


def made(size: str, format: str, dtype: str = "bfloat16") -> keras.Model:
    keras.utils.set_random_seed(0)
    is_quantized = format.startswith("int")
    backbone = models.Llama3Backbone(*SIZES[size], dtype=dtype if is_quantized else format)
    if is_quantized:
        backbone.quantize(format, verbose=False)
    preprocessor = models.Llama3CausalLMPreprocessor(tokenizer(SIZES[size].vocabulary))
    model = models.Llama3CausalLM(backbone, preprocessor)
    model.compile(sampler="greedy")
    return model


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def measure(model: keras.Model) -> dict[str, float]:
    random, words = np.random.default_rng(0), model.preprocessor.tokenizer

    def message(role: str, tokens: int) -> dict[str, str]:
        ids = random.integers(100, words.vocabulary_size(), tokens).tolist()
        return {"role": role, "content": words.detokenize(ids)}

    def rates() -> tuple[float, float]:
        text = message("user", 8)["content"]
        answer = keras_gingham.stream(model, text, NEW)
        streamed = seconds(lambda: list(answer))
        length = len(answer.prompt_ids) + NEW
        whole = seconds(lambda: model.generate(text, length))
        return len(answer.token_ids) / streamed, len(answer.token_ids) / whole

    def wait(messages: list[dict[str, str]]) -> float:
        return seconds(lambda: next(keras_gingham.stream(model, messages)))

    rates()
    streamed, whole = map(statistics.median, zip(*[rates() for _ in range(ROUNDS)], strict=True))
    first = statistics.median(wait([message("user", 8)]) for _ in range(ROUNDS))
    roles = ["user", "assistant"] * TURNS
    history = [message(role, HISTORY // len(roles) - 9) for role in roles]
    wait([*history, message("user", 8)])
    tenth = statistics.median(wait([*history, message("user", 8)]) for _ in range(ROUNDS))
    return {
        "stream_tokens_a_second": streamed,
        "generate_tokens_a_second": whole,
        "first_turn_ms": first * 1e3,
        "tenth_turn_ms": tenth * 1e3,
        "history_tokens": len(keras_gingham.stream(model, history).prompt_ids),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("size", choices=SIZES)
    parser.add_argument("--formats", nargs="+", choices=FORMATS, default=["bfloat16"])
    args = parser.parse_args()
    for format in args.formats:
        figures = {name: round(x, 1) for name, x in measure(made(args.size, format)).items()}
        print(json.dumps({"format": format, **figures}), flush=True)


if __name__ == "__main__":
    main()
