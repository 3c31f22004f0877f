"""Time gingham beside ONNX Runtime on the same .onnx files, and compare their answers.

Each model is the path of a file, such as onnx_files.py makes, or the name of a workload, which is
exported first. Open axes get a batch of 1 and the given length.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import onnxruntime

import gingham
from gingham.profiling.stopwatch import repeated

EXPORT = """
import sys, gingham, numpy
gingham.install_backend()
from measure import set_known_weights
from workloads import WORKLOADS
model = WORKLOADS[sys.argv[1]].build()
set_known_weights(model, numpy.random.default_rng(0))
model.export(sys.argv[2], format="onnx", verbose=False)
"""
FIRST_ANSWER = """
import json, re, sys, numpy
feed = dict(numpy.load(sys.argv[3]))
if sys.argv[1] == "gingham":
    import gingham
    gingham.onnx.load(sys.argv[2]).run(feed)
else:
    import onnxruntime
    onnxruntime.InferenceSession(sys.argv[2]).run(None, feed)
print(int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) / 1024)
"""
ROUNDS = 3  # The two take turns, so that a slow spell of the machine falls on both.
PAUSE = 0.2  # Until the other's threads have stopped spinning.


def feed_for(model, length: int) -> dict[str, np.ndarray]:
    """Text has random ids and an empty cache. Speech has half as many, and no noise."""
    random, feed = np.random.default_rng(0), {}
    is_speech = {"scales", "speed"} & {each.name for each in model.inputs}
    length //= 2 if is_speech else 1
    known = {"scales": [0, 1, 0], "input_lengths": [length], "speed": [1]}
    for each in model.inputs:
        opened = 0 if each.name.startswith("past") else length
        shape = [n if isinstance(n, int) else opened if a else 1 for a, n in enumerate(each.shape)]
        if "float" in each.dtype:
            values = random.random(shape) if each.name != "style" else random.normal(0, 0.1, shape)
        else:
            values = random.integers(16, 60, shape) if "input" in each.name else np.ones(shape)
        feed[each.name] = np.asarray(known.get(each.name, values), each.dtype)
    return feed


def difference(ours: np.ndarray, theirs: np.ndarray) -> float:
    if ours.shape != theirs.shape:
        return np.nan
    return np.abs(ours - theirs).max(initial=0) / np.abs(theirs).max(initial=1e-30)


def first_answer(runtime: str, path: Path, feed: Path) -> tuple[float, float]:
    """A whole new process, with a warm cache. It reads its peak memory as Linux reports it."""
    start = time.perf_counter()
    peak = subprocess.check_output([sys.executable, "-c", FIRST_ANSWER, runtime, path, feed])
    return time.perf_counter() - start, json.loads(peak)


def compare(path: Path, given: argparse.Namespace, folder: Path) -> float:
    model, session = gingham.onnx.load(path), onnxruntime.InferenceSession(path)
    feed = feed_for(model, given.length)
    calls = [lambda: model.run(feed), lambda: session.run(None, feed)]
    pairs = zip(*[call() for call in calls], strict=True)
    error = np.max([difference(*pair) for pair in pairs])
    times = [[], []]
    for _ in range(ROUNDS):
        for own, call in zip(times, calls, strict=True):
            time.sleep(PAUSE)
            own += repeated(call, given.seconds / ROUNDS)
    ours, theirs = map(statistics.median, times)
    row = [
        path.stem,
        f"{ours * 1e3:.1f}",
        f"{theirs * 1e3:.1f}",
        f"{theirs / ours:.2f}x",
        f"{error:.0e}",
    ]
    if given.start:
        np.savez(saved := folder / "feed.npz", **feed)
        runtimes = ["gingham", "runtime"]
        starts = [[first_answer(each, path, saved) for each in runtimes] for _ in range(ROUNDS)]
        row += [f"{seconds:.2f} s, {peak:.0f} MB" for seconds, peak in np.median(starts, 0)]
    print(f"| {' | '.join(row)} |", flush=True)
    return theirs / ours


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+")
    parser.add_argument("--length", type=int, default=128)
    parser.add_argument("--seconds", type=float, default=2, help="For each runtime and model.")
    parser.add_argument("--start", action="store_true", help="Time new processes too, on Linux.")
    given = parser.parse_args()
    columns = ["Model", "gingham, ms", "ONNX Runtime, ms", "Speed-up", "Difference"]
    columns += ["First answer: gingham", "ONNX Runtime"] if given.start else []
    print(f"| {' | '.join(columns)} |\n|---|{'--:|' * (len(columns) - 1)}")
    ratios = []
    with tempfile.TemporaryDirectory() as folder:
        for name in given.models:
            path = Path(name) if name.endswith(".onnx") else Path(folder, f"{name}.onnx")
            if not name.endswith(".onnx"):
                command = [sys.executable, "-c", EXPORT, name, path]
                subprocess.run(command, cwd=Path(__file__).parent, check=True)
            ratios.append(compare(path, given, Path(folder)))
    mean = statistics.geometric_mean(ratios)
    print(f"Geometric mean: {mean:.2f}x ONNX Runtime {onnxruntime.__version__}")


if __name__ == "__main__":
    main()
