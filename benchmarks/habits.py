"""Time two habits: a new sequence length on every step, and calling a model in a loop.

The first is set beside Keras on torch, which runs eagerly. Each backend has a process of its own.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

LENGTHS = np.random.default_rng(0).permutation(np.arange(32, 97)).tolist()
BATCH, WIDTH, VOCABULARY = 8, 64, 1000


def milliseconds(function: Callable[[], Any]) -> float:
    start = time.perf_counter()
    function()
    return 1e3 * (time.perf_counter() - start)


def changing_lengths() -> dict[str, list[float]]:
    """Train a transformer of two blocks on each length in turn, and then on each again."""
    import keras
    from keras import layers

    tokens = keras.Input((None,), dtype="int32")
    x = layers.Embedding(VOCABULARY, WIDTH)(tokens)
    for _ in range(2):
        normed = layers.LayerNormalization()(x)
        x = x + layers.MultiHeadAttention(4, WIDTH // 4)(normed, normed, use_causal_mask=True)
        wide = layers.Dense(4 * WIDTH, activation="gelu")(layers.LayerNormalization()(x))
        x = x + layers.Dense(WIDTH)(wide)
    model = keras.Model(tokens, layers.Dense(10)(layers.GlobalAveragePooling1D()(x)))
    model.compile("adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    rng, labels = np.random.default_rng(0), np.arange(BATCH)
    batches = [rng.integers(0, VOCABULARY, (BATCH, length), "int32") for length in LENGTHS]
    steps = [partial(model.train_on_batch, batch, labels) for batch in batches]
    steps[0]()  # It builds the optimizer's variables.
    return {epoch: list(map(milliseconds, steps[1:])) for epoch in ("new", "again")}


def direct_calls() -> dict[str, list[float]]:
    import keras

    model = keras.applications.MobileNetV2(weights=None)
    x = np.random.default_rng(0).random((1, 224, 224, 3), "float32")
    ways = {"call": lambda: np.asarray(model(x)), "predict": lambda: model.predict_on_batch(x)}
    return {name: [milliseconds(way) for _ in range(32)][2:] for name, way in ways.items()}


PARTS = {"lengths": changing_lengths, "calls": direct_calls}


def measured(part: str, backend: str) -> dict[str, list[float]]:
    settings = {"KERAS_BACKEND": backend, "KERAS_ALLOW_UNOFFICIAL_BACKEND": "1"}
    command = [sys.executable, __file__, "--part", part]
    return json.loads(subprocess.check_output(command, env=os.environ | settings).splitlines()[-1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--part", choices=PARTS, help="Print one part's times, as JSON.")
    if part := parser.parse_args().part:
        print(json.dumps(PARTS[part]()))
        return
    ours, theirs = measured("lengths", "gingham"), measured("lengths", "torch")
    calls = measured("calls", "gingham")
    print("| Case | ms | Against | ms | Ratio |\n|---|--:|---|--:|--:|")
    for case, times, peer, peer_times, summary in [
        ("A new length, median", ours["new"], "torch's step", theirs["again"], statistics.median),
        ("A new length, mean", ours["new"], "torch's step", theirs["again"], statistics.mean),
        ("A length seen before", ours["again"], "torch's step", theirs["again"], statistics.median),
        ("`model(x)`", calls["call"], "`predict_on_batch`", calls["predict"], statistics.median),
    ]:
        own, other = summary(times), summary(peer_times)
        print(f"| {case} | {own:.1f} | {peer} | {other:.1f} | {own / other:.2f} |")


if __name__ == "__main__":
    main()
