"""`gingham check`, `explain` and `bench`, given an .onnx file."""

import numpy as np
import onnx
import pytest

import gingham
from gingham.cli.subjects import comparison
from gingham.cli.subjects.models import Computation
from gingham.core.devices import Interpreter, Traits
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
    assert report["inputs"] == ["float32[3, 8]"]
    assert report["layers"] >= 3


def test_open_axes_take_extents(command, tmp_path):
    text = "net (float[N, length, ?] x) => (float[N, length, ?] y) { y = Neg (x) }"
    onnx.save(parsed(text), path := tmp_path / "net.onnx")
    report = command("explain", path, "--axis", "length=7", "--axis", "5", "--json")
    assert report["inputs"] == ["float32[1, 7, 5]"]
    error = command("explain", path, "--axis", "lenght=7", "--json", status=1)["error"]
    assert "N, length, x_axis2" in error
    assert "NAME=N" in command("explain", path, "--axis", "length=-1", status=2)


def test_a_tie_in_a_quantized_model_is_no_fault():
    class Skewed(Interpreter):
        def upload(self, array):
            return np.nextafter(array, 9) if array.flat[0] % 1 else array

    traced = gingham.jit(lambda x: x.round() * 2).compiled_for(x := np.float32([0.5, 2.5])).traced
    assert (
        comparison.compare(Computation.of(traced, [x]), Skewed("skewed", "", Traits()), 1e-3).first
        is None
    )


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
    assert all(each["new_shape_seconds"] for each in report["results"])


@pytest.mark.full
def test_bench_takes_a_keras_file(command, tmp_path):
    import keras

    model = keras.Sequential([keras.Input((None, 4), name="steps"), keras.layers.Dense(2)])
    model.save(path := tmp_path / "m.keras")
    report = command("bench", path, "--axis", "steps_axis1=9", "--json")
    assert (report["results"][0]["correct"], report["flops_per_batch"]) == (True, 2 * 9 * 4 * 2)
