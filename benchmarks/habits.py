"""Time two habits: a new sequence length on every step, and calling a model in a loop.

The first is set beside Keras on torch, which runs eagerly. Each backend has a process of its own,
and they take turns, so that a machine whose speed drifts slows both alike.
"""

import json
import os
import statistics
import subprocess
import sys
from functools import partial

import numpy as np

import gingham
from gingham.profiling.stopwatch import seconds

LENGTHS = np.random.default_rng(0).permutation(np.arange(32, 97)).tolist()
BATCH, WIDTH, VOCABULARY = 8, 64, 1000
TURN = 8  # Steps.


def serve_steps() -> None:
    """Train a transformer of two blocks on the lengths in each line, and print the times."""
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
    for line in sys.stdin:
        batches = [rng.integers(0, VOCABULARY, (BATCH, n), "int32") for n in json.loads(line)]
        times = [1e3 * seconds(partial(model.train_on_batch, x, labels)) for x in batches]
        print(json.dumps(times), flush=True)


class Trainer:
    """A process that runs `serve_steps` on one backend, and has made its first step."""

    def __init__(self, backend: str) -> None:
        command, pipe = [sys.executable, __file__, "--serve"], subprocess.PIPE
        environment = os.environ | {"KERAS_BACKEND": backend, "KERAS_ALLOW_UNOFFICIAL_BACKEND": "1"}
        self._process = subprocess.Popen(
            command, stdin=pipe, stdout=pipe, env=environment, text=True
        )
        self.times(LENGTHS[:1])

    def times(self, lengths: list[int]) -> list[float]:
        print(json.dumps(lengths), file=self._process.stdin, flush=True)
        return json.loads(self._process.stdout.readline())


def epoch(*trainers: Trainer) -> list[list[float]]:
    """Return each trainer's time for every length but the first."""
    times: list[list[float]] = [[] for _ in trainers]
    for start in range(1, len(LENGTHS), TURN):
        for own, trainer in zip(times, trainers, strict=True):
            own += trainer.times(LENGTHS[start : start + TURN])
    return times


def direct_calls() -> list[list[float]]:
    """Return the times of `model(x)` and of `predict_on_batch` on MobileNetV2."""
    gingham.install_backend()
    import keras

    model = keras.applications.MobileNetV2(weights=None)
    x = np.random.default_rng(0).random((1, 224, 224, 3), "float32")
    ways = [lambda: np.asarray(model(x)), lambda: model.predict_on_batch(x)]
    return np.transpose([[1e3 * seconds(way) for way in ways] for _ in range(32)][2:]).tolist()


def report(ours: Trainer, torch: Trainer) -> None:
    (new, eager), (again, eager_again) = epoch(ours, torch), epoch(ours, torch)
    called, predicted = direct_calls()
    print("| Case | ms | Against | Its ms | Ratio |\n|---|--:|---|--:|--:|")
    for case, times, peer, peer_times, summary in [
        ("A new length, median", new, "torch's eager step", eager, statistics.median),
        ("A new length, mean", new, "torch's eager step", eager, statistics.mean),
        ("A length seen before", again, "torch's eager step", eager_again, statistics.median),
        ("`model(x)`", called, "`predict_on_batch`", predicted, statistics.median),
    ]:
        own, other = summary(times), summary(peer_times)
        print(f"| {case} | {own:.1f} | {peer} | {other:.1f} | {own / other:.2f} |")


if __name__ == "__main__":
    if sys.argv[1:] == ["--serve"]:
        serve_steps()
    else:
        report(Trainer("gingham"), Trainer("torch"))
