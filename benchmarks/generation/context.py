"""Time new tokens after a long context, beside llama.cpp, as Markdown."""

import argparse
import statistics
import time
from pathlib import Path

import llama_cpp
import numpy as np
from conversation import made
from sizes import FORMATS, SIZES

import keras_gingham

ROUNDS, NEW = 3, 64


def rate(model: object, context: int) -> float:
    words = model.preprocessor.tokenizer
    ids = np.random.default_rng(0).integers(100, words.vocabulary_size(), context - 1)
    rates = []
    for _ in range(1 + ROUNDS):  # The first compiles.
        answer = keras_gingham.stream(model, words.detokenize(ids), 1 + NEW)
        next(answer)
        start, before = time.perf_counter(), len(answer.token_ids)
        list(answer)
        rates.append((len(answer.token_ids) - before) / (time.perf_counter() - start))
    assert len(answer.prompt_ids) == context
    return statistics.median(rates[1:])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("size", choices=SIZES)
    parser.add_argument("--context", type=int, default=2048)
    parser.add_argument("--formats", nargs="+", choices=FORMATS, default=[*FORMATS][1:])
    parser.add_argument("--dtype", default="bfloat16", help="what quantized models compute in")
    parser.add_argument("--models", type=Path, default=Path("build/models"), help="kept for reuse")
    args = parser.parse_args()
    args.models.mkdir(parents=True, exist_ok=True)
    print("| | New | llama.cpp | Ratio |\n|---|--:|--:|--:|")
    for format in args.formats:
        ours = rate(made(args.size, format, args.dtype), args.context)
        peer = llama_cpp.rate(args.models, args.size, format, 0, NEW, args.context)
        print(f"| {format} | {ours:.0f} | {peer:.0f} | {ours / peer:.2f} |", flush=True)


if __name__ == "__main__":
    main()
