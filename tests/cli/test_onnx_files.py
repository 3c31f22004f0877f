"""`gingham check`, `explain` and `bench`, given an .onnx file."""

import numpy as np
import onnx
import pytest

from onnx_models.making import normal, parsed

# The shape of the second product depends on data, so it is a stage of its own.
MODEL = """net (float[N, 8] x) => (float[M, 8] y) {
    [first] a = MatMul (x, w)
    sums = ReduceL1 <axes = [1], keepdims = 0> (a)
    kept = Cast <to = 9> (sums)
    b = Compress <axis = 0> (a, kept)
    [second] y = MatMul (b, w)
}"""


@pytest.fixture
def path(tmp_path):
    onnx.save(parsed(MODEL, opset=17, w=normal(8, 8)), tmp_path / "net.onnx")
    return tmp_path / "net.onnx"


def test_check_compares_every_stage(command, path):
    np.save(rows := path.with_suffix(".npy"), normal(3, 8) * [[1], [0], [1]])
    report = command("check", path, "--input", rows, "--json")
    assert report["passed"]
    assert (report["inputs"][0], report["inputs"][-1]) == ("float32[3, 8]", "float32[2, 8]")


def test_explain_names_the_nodes(command, path):
    report = command("explain", path, "--batch-size", 4, "--json")
    assert {"first", "second"} <= {layer["name"] for layer in report["layers"]}
    assert "no training step" in command("explain", path, "--train", status=2)


@pytest.mark.parametrize("name", ["check", "explain", "bench"])
def test_a_damaged_file_gets_its_error(command, path, name):
    path.write_bytes(path.read_bytes()[:100])
    assert "is truncated" in command(name, path, "--json", status=1)["error"]


@pytest.mark.full
def test_bench_runs_beside_onnx_runtime(command, path):
    report = command("bench", path, "--against", "onnxruntime", "--batch-size", 3, "--json")
    assert [each["correct"] for each in report["results"]] == [True, True]
    assert report["flops_per_batch"] == 2 * (2 * 3 * 8 * 8)
