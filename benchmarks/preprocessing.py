"""`adapt` and a call of each lookup layer, on gingham and on TensorFlow, at two numbers of rows.

Usage: python benchmarks/preprocessing.py [--rows N] [NAME ...]
"""

import argparse
import json
import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

Case = tuple[str, Callable[[], object]]


def cases(rows: int) -> Iterator[Case]:
    """Tokens follow Zipf's law. Each string is an object of its own, as those of a file are."""
    import keras
    from keras import layers

    random = np.random.default_rng(0)
    ranks = random.zipf(1.2, (rows, 8)) % 50_000
    words = np.array([f"Town {rank}" for rank in ranks[:, 0].tolist()], object)
    texts = np.array([" ".join(f"Word{n}," for n in row) for row in ranks.tolist()], object)
    codes, numbers = ranks[:, 1] * 7_919, random.standard_normal((rows, 4), "float32")

    def called(layer: Any, data: Any) -> Callable[[], object]:
        return lambda: keras.ops.convert_to_numpy(layer(data))

    for layer, data in (
        (layers.StringLookup(), words),
        (layers.IntegerLookup(), codes),
        (layers.TextVectorization(output_sequence_length=8), texts),
    ):
        yield f"{type(layer).__name__}.adapt", lambda layer=layer, data=data: layer.adapt(data)
        layer.adapt(data[: rows // 10])
        yield type(layer).__name__, called(layer, data)
    yield "Hashing", called(layers.Hashing(1000), words)
    yield "HashedCrossing", called(layers.HashedCrossing(1000), (words, codes))
    yield "Normalization.adapt", lambda: layers.Normalization().adapt(numbers)
    yield "Discretization.adapt", lambda: layers.Discretization(num_bins=9).adapt(numbers)


def best_seconds(work: Callable[[], object]) -> float:
    times: list[float] = []
    while len(times) < 2 or (len(times) < 7 and sum(times) < 1):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return min(times)


def measured_on(backend: str, rows: int, names: list[str]) -> dict[str, float]:
    command = [sys.executable, __file__, "--here", "--rows", str(rows), *names]
    environment = {**os.environ, "KERAS_BACKEND": backend, "TF_CPP_MIN_LOG_LEVEL": "3"}
    return json.loads(subprocess.check_output(command, env=environment))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--here", action="store_true", help="Print this backend's times as JSON.")
    given = parser.parse_args()
    if given.here:
        chosen = (case for case in cases(given.rows) if case[0] in given.names or not given.names)
        print(json.dumps({name: best_seconds(work) for name, work in chosen}))
        return
    tenth = measured_on("gingham", given.rows // 10, given.names)
    ours, theirs = (
        measured_on(each, given.rows, given.names) for each in ("gingham", "tensorflow")
    )
    print("| | gingham, ms | TensorFlow, ms | Lead | Time for ten times the rows |")
    print("|---|--:|--:|--:|--:|")
    for name, seconds in ours.items():
        times = f"{seconds * 1e3:,.0f} | {theirs[name] * 1e3:,.0f}"
        print(
            f"| `{name}` | {times} | {theirs[name] / seconds:.1f}x | {seconds / tenth[name]:.0f}x |"
        )


if __name__ == "__main__":
    main()
