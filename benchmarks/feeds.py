"""What checking the data costs: copies, time per epoch, a huge memory map, and one bad cell.

Usage: python benchmarks/feeds.py [copies|overhead|memory_map|bad_cell ...]
"""

import argparse
import sys
import tempfile
import time
import tracemalloc
from pathlib import Path

import numpy as np
import pandas as pd

import gingham
from gingham.core.devices import current_device
from gingham.profiling.stopwatch import median_seconds

gingham.install_backend()

import keras  # noqa: E402

from keras_gingham.src.trainer.phases import Phase  # noqa: E402

FEATURES, BATCH, MEGABYTE = 784, 128, 2**20


def mlp(width: int = 512, features: int = FEATURES) -> keras.Model:
    hidden = [keras.layers.Dense(width, activation="relu") for _ in range(2)]
    model = keras.Sequential([keras.Input((features,)), *hidden, keras.layers.Dense(10)])
    model.compile(keras.optimizers.Adam(1e-5), keras.losses.SparseCategoricalCrossentropy(True))
    return model


def clean_data(batches: int) -> tuple[np.ndarray, np.ndarray]:
    rng, rows = np.random.default_rng(0), batches * BATCH
    return rng.standard_normal((rows, FEATURES), "float32"), rng.integers(0, 10, rows)


def copies() -> str:
    model, (x, y) = mlp(), clean_data(256)
    model.fit(x[:BATCH], y[:BATCH], BATCH, verbose=0)
    tracemalloc.start()  # NumPy reports its allocations to it.
    model.fit(x, y, BATCH, verbose=0)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return f"a shuffled fit on {x.nbytes / MEGABYTE:.0f} MB allocates {peak / MEGABYTE:.1f} MB"


def overhead() -> str:
    model, (x, y) = mlp(), clean_data(64)

    def check() -> None:
        """Do all that `fit` does to the data, other than slicing it."""
        Phase(model, "train").take((x, y, None), BATCH, None)

    epoch = median_seconds(lambda: model.fit(x, y, BATCH, verbose=0), runs=10)
    checks = median_seconds(check, runs=100)
    return (
        f"checks take {checks * 1e3:.2f} ms, {checks / epoch:.2%} of a {epoch * 1e3:.0f} ms epoch"
    )


def memory_map() -> str:
    if sys.platform != "linux":
        return "skipped: only Linux can limit a process's memory apart from its mapped files"
    import resource

    model, (x, y) = mlp(width=32), clean_data(64)
    model.fit(x, y, BATCH, verbose=0)
    status = dict(line.split(":") for line in Path("/proc/self/status").read_text().splitlines())
    limit = int(status["VmData"].split()[0]) * 1024 + 128 * MEGABYTE
    block = x.astype("float64").tobytes()
    blocks = limit * 3 // 2 // len(block) + 1
    with tempfile.TemporaryDirectory() as folder:
        with (path := Path(folder, "x.bin")).open("wb") as file:
            file.writelines([block] * blocks)
        mapped = np.memmap(path, "float64", "r").reshape(-1, FEATURES)
        before = resource.getrlimit(resource.RLIMIT_DATA)
        resource.setrlimit(resource.RLIMIT_DATA, (limit, before[1]))
        try:
            loss = model.fit(mapped, np.tile(y, blocks), BATCH, verbose=0).history["loss"][0]
        finally:
            resource.setrlimit(resource.RLIMIT_DATA, before)
    return (
        f"trained on {mapped.nbytes / MEGABYTE:.0f} MB of float64 in a process limited to "
        f"{limit / MEGABYTE:.0f} MB (loss {loss:.2f})"
    )


def bad_cell() -> str:
    model, rows = mlp(features=10), 10**6
    x = np.random.default_rng(0).random((rows, 10))
    cells, huge = x.astype(object), x.copy()
    cells[-1, -1], huge[-1, -1] = "C", 1e300
    cases = {"objects": cells, "a DataFrame of objects": pd.DataFrame(cells), "float64": huge}
    results = []
    for name, data in cases.items():
        start = time.perf_counter()
        try:
            model.predict(data, verbose=0)
        except gingham.FeedError as error:
            assert f"row {rows - 1}," in str(error)
            results.append(f"{time.perf_counter() - start:.2f} s in {name}")
    return f"the last of ten million cells is found after {', '.join(results)}"


def main() -> None:
    measures = {each.__name__: each for each in (memory_map, copies, overhead, bad_cell)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=measures, metavar="|".join(measures))
    print(f"Device: {current_device().description}")
    for name in parser.parse_args().names:
        print(f"{name}: {measures[name]()}", flush=True)


if __name__ == "__main__":
    main()
