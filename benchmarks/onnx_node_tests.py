"""Run the onnx package's backend node tests on a device, beside ONNX Runtime.

Each test is passed, refused with an error of gingham's own, wrong, crashed, or disputed: its answer
is random, or ONNX Runtime's differs from it too. The exit status is 1 if any is wrong or crashed,
or if fewer than 80% of those that ONNX Runtime passes are passed.
"""

import argparse
import multiprocessing
import re
import sys
import warnings
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from functools import cache, partial

import numpy as np
import onnx
import onnxruntime
from onnx.backend.test.loader import load_model_tests
from onnx.backend.test.runner import Runner

import gingham
from gingham.core.feeds import FeedWarning
from gingham.onnx import backend

LEAST_SHARE = 0.8


@cache
def all_cases() -> list:
    with warnings.catch_warnings(action="ignore"):
        return load_model_tests(kind="node")


def plain(value):
    if isinstance(value, onnx.TensorProto):
        return onnx.numpy_helper.to_array(value)
    return np.asarray(value) if isinstance(value, np.generic) else value


def feeds(case) -> list[dict]:
    names = [each.name for each in case.model.graph.input]
    return [dict(zip(names, map(plain, inputs), strict=False)) for inputs, _ in case.data_sets]


def compare(case, run) -> None:
    for feed, (_, outputs) in zip(feeds(case), case.data_sets, strict=True):
        found = run(feed)
        for expected, value in zip(map(plain, outputs), found, strict=True):
            pair = (expected, value) if isinstance(expected, list) else ([expected], [value])
            Runner.assert_similar_outputs(*pair, case.rtol, case.atol)


def run_on_runtime(case) -> None:
    onnxruntime.set_default_logger_severity(4)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(case.model.SerializeToString(), options)
    compare(case, partial(session.run, None))


def run_on_gingham(case) -> None:
    with warnings.catch_warnings(action="ignore", category=FeedWarning):
        compare(case, backend.prepare(case.model).run)


def outcome(case, run=run_on_gingham) -> tuple[str, str]:
    try:
        run(case)
    except AssertionError as error:
        return "wrong", " ".join(str(error).split())
    except gingham.GinghamError as error:
        return "refused", " ".join(str(error).split())
    except Exception as error:
        return "crashed", repr(error)
    return "passed", ""


def run_shard(device: str | None, only: str, shards: int, shard: int) -> list[tuple]:
    if device:
        gingham.use(device)
    results = []
    for case in [case for case in all_cases() if re.search(only, case.name)][shard::shards]:
        (theirs, _), (ours, reason) = outcome(case, run_on_runtime), outcome(case)
        is_disputed = ours == "wrong" and (theirs == "wrong" or "bernoulli" in case.name)
        results.append((case.name, theirs == "passed", "disputed" if is_disputed else ours, reason))
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device")
    parser.add_argument("--only", default="", help="A regular expression for the tests' names.")
    parser.add_argument("--jobs", type=int, default=1, help="How many processes share the tests.")
    parser.add_argument("--refusals", action="store_true", help="List the refused tests too.")
    given = parser.parse_args()
    with ProcessPoolExecutor(given.jobs, multiprocessing.get_context("spawn")) as pool:
        shards = pool.map(
            partial(run_shard, given.device, given.only, given.jobs), range(given.jobs)
        )
        results = sorted(result for shard in shards for result in shard)

    tally = defaultdict(list)
    for name, by_runtime, verdict, reason in results:
        tally[verdict].append(by_runtime)
        if verdict != "passed" and (verdict != "refused" or given.refusals):
            note = "" if by_runtime else " (not passed by ONNX Runtime)"
            print(f"{verdict.upper()} {name}{note}: {reason[:250]}")
    baseline, passed = sum(map(sum, tally.values())), sum(tally["passed"])
    print(f"onnx {onnx.__version__}, {len(results)} tests:", {k: len(v) for k, v in tally.items()})
    print(
        f"ONNX Runtime {onnxruntime.__version__} passes {baseline}, and gingham {passed} of those."
    )
    sys.exit(bool(tally["wrong"] or tally["crashed"]) or passed < LEAST_SHARE * baseline)


if __name__ == "__main__":
    main()
