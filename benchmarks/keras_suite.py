"""Run Keras's own tests on a backend, and keep each test's outcome.

Keras's wheel has no tests. This reads them from a clone, lays them over a temporary copy of the
installed Keras, and runs pytest there. Outcomes are added to the results file as they come, so a
run that was stopped goes on where it was, and shards may share one file. Tests with "dtype"
in their names run in Keras's 32-bit mode.

    python benchmarks/keras_suite.py KERAS_CLONE results.jsonl [PATH ...] [-- PYTEST_OPTIONS]
"""

import argparse
import importlib
import importlib.util
import io
import json
import multiprocessing
import os
import re
import shutil
import subprocess
import sys
import tarfile
import tempfile
import zlib
from collections import Counter
from pathlib import Path

import pytest

COMMIT = "3422977a5e"
PREFIX = "keras/src/"
FOLDERS = (
    *("activations", "callbacks", "initializers", "layers", "losses", "metrics", "models", "ops"),
    *("optimizers", "random", "saving", "trainers"),
)
OUTCOMES = ("passed", "failed", "skipped")

# Spellings in tests older than 3.16 that an alias cannot serve.
REWRITES = (
    (r"(?<!src\.)\bbackend\.(numpy|core|image)\.", r"backend.ops.\1."),
    (r"\bbackend\.random_seed_dtype\b", "backend.random.seed_dtype"),
    (r"\bimport (?:JAX|Torch|TensorFlow|Numpy)Trainer as\b", "import"),
    (r"\bTensorFlowTrainer as Trainer\b", "Trainer"),
    (r"\bbackend\.torch\.core import\b", "backend.torch.ops.core import"),
    # The trainer's tests refuse, on import, a backend whose name they do not list.
    (r'raise ImportError\(f"Invalid backend: .*', "from keras.src.models.model import Trainer"),
)


def open_tests(source: Path, commit: str) -> tarfile.TarFile:
    if source.is_file():
        return tarfile.open(source)
    command = ["git", "-C", str(source), "archive", "--", commit, "conftest.py", PREFIX]
    done = subprocess.run(command, capture_output=True, check=False)
    if done.returncode:
        sys.exit(f"Cannot read Keras's tests from {source}: {done.stderr.decode(errors='replace')}")
    return tarfile.open(fileobj=io.BytesIO(done.stdout))


def lay_over_keras(archive: tarfile.TarFile, root: Path) -> None:
    shutil.copytree(Path(importlib.util.find_spec("keras").origin).parent, root / "keras")
    tests = [each for each in archive if re.search(r"(conftest|_test)\.py$|/test_data/", each.name)]
    archive.extractall(root, tests, filter="data")
    for path in root.rglob("*_test.py"):
        text = path.read_text("utf-8")
        for pattern, replacement in REWRITES:
            text = re.sub(pattern, replacement, text)
        path.write_text(text, "utf-8")
    (root / "pytest.ini").write_text("[pytest]\n")


def restore_old_names() -> None:
    """Give back the internal names that 3.16 moved."""
    backend, ops = map(importlib.import_module, ("keras.src.backend", "keras.src.ops"))
    for home in (backend.common, backend.config, backend.ops):
        for name, value in list(vars(home).items()):
            if callable(value) and not name.startswith("_"):
                vars(backend).setdefault(name, value)
    vars(ops).setdefault("random", importlib.import_module("keras.src.random"))
    vars(ops.numpy).setdefault("amax", ops.numpy.max)
    vars(ops.numpy).setdefault("amin", ops.numpy.min)
    vars(backend.common.variables).setdefault("AutocastScope", backend.common.AutocastScope)


def read_outcomes(results: Path) -> dict[str, str]:
    """Return the last outcome of each test. "started" means that the run was stopped in it."""
    lines = results.read_text("utf-8").splitlines() if results.exists() else []
    return dict(map(json.loads, lines))


def add_outcome(results: Path, test: str, outcome: str) -> None:
    with results.open("a", encoding="utf-8") as file:
        file.write(json.dumps([test, outcome]) + "\n")


def is_in_shard(test: str, options: argparse.Namespace) -> bool:
    """By a hash of its name, so that a test's shard does not depend on the others."""
    return zlib.crc32(test.encode()) % options.shards == options.shard


class Recorder:
    """A pytest plugin that runs a shard's remaining tests."""

    def __init__(self, options: argparse.Namespace) -> None:
        self._options, self._outcome = options, ""
        self._usual_mode = sys.modules["keras"].config.x64_mode()

    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> None:
        known = read_outcomes(self._options.results)
        items[:] = [
            item
            for item in items
            if is_in_shard(item.nodeid, self._options) and known.get(item.nodeid) not in OUTCOMES
        ]

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.nodeid.endswith(".py"):
            outcome = "not imported" if report.failed else "imported"
            add_outcome(self._options.results, report.nodeid, outcome)

    def pytest_runtest_logstart(self, nodeid: str) -> None:
        # The tests of dtypes compare with JAX's, which it holds to 32 bits.
        is_narrow = "dtype" in nodeid.lower() and self._options.backend != "tensorflow"
        mode = "off" if is_narrow else self._usual_mode
        sys.modules["keras"].config.set_x64_mode(mode)
        self._outcome = "passed"
        add_outcome(self._options.results, nodeid, "started")

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if not report.passed and self._outcome != "failed":
            self._outcome = report.outcome

    def pytest_runtest_logfinish(self, nodeid: str) -> None:
        add_outcome(self._options.results, nodeid, self._outcome)


def run_pytest(root: Path, options: argparse.Namespace, extra: list[str]) -> None:
    multiprocessing.set_start_method(None, force=True)  # The tests' workers start as usual.
    os.chdir(root)
    sys.path.insert(0, str(root))
    if importlib.util.find_spec("torch"):
        importlib.import_module("torch")  # Keras wants it before TensorFlow.
    restore_old_names()
    flags = ["-q", "--tb=line", "--disable-warnings", "--assert=plain", "-p", "no:cacheprovider"]
    paths = [PREFIX + path.removeprefix(PREFIX) for path in options.paths or FOLDERS]
    pytest.main([*flags, "--continue-on-collection-errors", *paths, *extra], [Recorder(options)])


def run(options: argparse.Namespace, extra: list[str], root: Path) -> None:
    """Run pytest in a process of its own, and again after each test that crashes it."""
    with open_tests(options.source, options.commit) as archive:
        lay_over_keras(archive, root)
    paths = filter(None, [str(root), os.environ.get("PYTHONPATH")])
    os.environ.update(KERAS_HOME=str(root / "home"), PYTHONPATH=os.pathsep.join(paths))
    os.environ.update(KERAS_BACKEND=options.backend, KERAS_ALLOW_UNOFFICIAL_BACKEND="1")
    while True:
        process = multiprocessing.get_context("spawn").Process(
            target=run_pytest, args=(root, options, extra)
        )
        process.start()
        process.join()
        if not process.exitcode:
            return
        outcomes = read_outcomes(options.results).items()
        crashed = [t for t, outcome in outcomes if outcome == "started" and is_in_shard(t, options)]
        if not crashed:
            sys.exit(f"pytest ended with status {process.exitcode}, outside any test.")
        add_outcome(options.results, crashed[-1], "failed")


def summarize(outcomes: dict[str, str], baseline: dict[str, str]) -> int:
    """Print the table, and return how many tests failed that do not in the baseline."""
    counts = Counter((test.split("/")[2], outcome) for test, outcome in outcomes.items())
    counts.update(("all", outcome) for outcome in outcomes.values())
    print(" " * 14, *[f"{outcome:>8}" for outcome in OUTCOMES])
    for folder in dict.fromkeys([*sorted({each for each, _ in counts} - {"all"}), "all"]):
        print(f"{folder:<14}", *[f"{counts[folder, outcome]:>8,}" for outcome in OUTCOMES])
    bad = ("failed", "started", "not imported")
    worse = [t for t, outcome in outcomes.items() if outcome in bad and baseline.get(t) != outcome]
    for test in sorted(worse):
        print(f"{outcomes[test]}: {test.removeprefix(PREFIX)}")
    return len(worse)


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("source", type=Path, help="a clone of Keras, or a `git archive` of one")
    parser.add_argument("results", type=lambda name: Path(name).resolve())
    parser.add_argument("paths", nargs="*", help=f"folders, files or tests under {PREFIX}")
    parser.add_argument("--commit", default=COMMIT)
    parser.add_argument("--backend", default="gingham")
    parser.add_argument("--shards", type=int, default=1, metavar="N")
    parser.add_argument("--shard", type=int, default=0, metavar="K", help="from 0 to N - 1")
    parser.add_argument("--baseline", type=Path, help="results whose failures are not listed")
    parser.add_argument("--summary", action="store_true", help="run nothing")
    split = arguments.index("--") if "--" in arguments else len(arguments)
    options = parser.parse_intermixed_args(arguments[:split])
    if not 0 <= options.shard < options.shards:
        parser.error("--shard must be at least 0, and less than --shards.")
    if options.baseline and not options.baseline.is_file():
        parser.error(f"There is no file {options.baseline}.")
    if not options.summary:
        with tempfile.TemporaryDirectory(prefix="keras-suite-") as folder:
            run(options, arguments[split + 1 :], Path(folder).resolve())
    if not (outcomes := read_outcomes(options.results)):
        sys.exit(f"No test has an outcome in {options.results}.")
    baseline = read_outcomes(options.baseline) if options.baseline else {}
    sys.exit(1 if summarize(outcomes, baseline) else 0)


if __name__ == "__main__":
    main(sys.argv[1:])
