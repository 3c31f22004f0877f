"""`gingham check`, `explain` and `bench`."""

import json

import keras
import numpy as np
import pytest
from keras import layers

import gingham
from gingham.cli.commands import bench
from gingham.cli.subjects import networks
from gingham.core.devices import Interpreter, Traits
from gingham.core.devices.isolation import Account


class Spoiling(Interpreter):
    """Gets `tanh` wrong. With `only_fused`, not if its result is asked for."""

    only_fused = False

    def compile(self, graph, roles):
        self.shown = self.only_fused and any(n.op.name == "tanh" for n in graph.outputs)
        return super().compile(graph, roles)

    def compute(self, node, arrays):
        value = super().compute(node, arrays)
        return (
            value * value.dtype.type(1.05) if node.op.name == "tanh" and not self.shown else value
        )


@pytest.fixture
def spoiling(command):
    gingham.use(device := Spoiling("spoiling", "", Traits()))
    return device


@pytest.fixture(scope="module")
def model_path(tmp_path_factory):
    keras.utils.set_random_seed(0)
    stack = [
        keras.Input((8, 8, 3)),
        layers.Conv2D(4, 3, name="[red]conv"),
        layers.ReLU(name="relu"),
        layers.Flatten(name="flatten"),
        layers.Dense(16, activation="tanh", name="hidden"),
        layers.Dense(16, name="next"),
        layers.Dense(3, name="scores"),
    ]
    path = tmp_path_factory.mktemp("models") / "my model.keras"
    keras.Sequential(stack, name="net").save(path)
    return path


def test_a_sound_device_agrees_layer_by_layer(command, model_path):
    report = command("check", model_path, "--json")
    assert report["passed"] and report["layers"] == 6 and report["difference"] < 1e-5


def test_the_first_layer_that_differs_is_named(command, model_path, spoiling):
    assert "The first layer that differs is 'hidden'" in command("check", model_path, status=1)
    spoiling.only_fused = True
    first = command("check", model_path, "--json", status=1)["first_differing"]
    assert (first["layer"], first["only_when_fused"]) == ("next", True)


def test_the_kit_reports_failing_cases(command, spoiling):
    report = command("check", "--only", "state/training", "--json", status=1)
    assert list(report["failures"]) == ["state/training"]
    assert "numpy passed" in command("check", "--only", "state/", "--device", "numpy")
    assert "No case" in command("check", "--only", "no such case", status=2)


def test_inputs_may_be_several_ids_or_of_open_length(command, tmp_path):
    ids, extra = keras.Input((None,), dtype="int32", name="ids"), keras.Input((2,), name="extra")
    pooled = layers.GlobalAveragePooling1D()(layers.Embedding(7, 2)(ids))
    keras.Model({"ids": ids, "extra": extra}, pooled + extra).save(path := tmp_path / "m.keras")
    arguments = ("check", path, "--device", "numpy")
    assert command(*arguments, "--json")["inputs"] == ["float32[2, 2]", "int32[2, 64]"]
    np.save(tmp_path / "extra.npy", np.ones((3, 2)))
    np.save(tmp_path / "ids.npy", np.ones((3, 5), "int64"))
    files = ("--input", tmp_path / "extra.npy", "--input", tmp_path / "ids.npy")
    assert command(*arguments, *files, "--json")["inputs"] == ["float32[3, 2]", "int32[3, 5]"]
    assert "each of: extra, ids" in command(*arguments, *files[:2], status=1)


def test_input_with_nothing_to_compare_does_not_pass(command, tmp_path):
    keras.Sequential([keras.Input((2,)), layers.Dense(1)]).save(path := tmp_path / "m.keras")
    for values, fault in (
        (np.ones((0, 2)), "An input has no rows"),
        ([[np.nan, np.inf]], "An input has no finite value"),
        ([[np.nan, 1]], "output has no finite value"),
    ):
        np.save(file := tmp_path / "x.npy", values)
        assert fault in command("check", path, "--device", "numpy", "--input", file, status=1)


def test_bad_files_are_named(command, model_path, tmp_path):
    (cut := tmp_path / "cut.keras").write_bytes(model_path.read_bytes()[:500])
    assert f"{cut} is not a Keras model" in command("explain", cut, "--json", status=1)["error"]
    assert "numpy.save" in command("check", model_path, "--input", cut, status=1)
    np.save(flat := tmp_path / "flat.npy", np.ones((2, 5)))
    assert "cannot run on float32[2, 5]" in command("check", model_path, "--input", flat, status=1)
    assert "--trace" in command("explain", model_path, "--trace", model_path, status=2)


@pytest.mark.full
def test_custom_and_subclassed_models_load_with_import(sandbox):
    (sandbox.root / "mine.py").write_text(
        "import keras, numpy\n"
        "@keras.saving.register_keras_serializable()\n"
        "class Mine(keras.Model):\n"
        "    def __init__(self, **options):\n"
        "        super().__init__(**options)\n"
        "        self.dense = keras.layers.Dense(2)\n"
        "    def call(self, x):\n"
        "        return self.dense(x)\n"
        "if __name__ == '__main__':\n"
        "    model = Mine()\n"
        "    model(numpy.ones((1, 5)))\n"
        "    model.save('m.keras')\n"
    )
    sandbox.gingham("run", "mine.py")
    assert "--import" in sandbox.gingham("check", "m.keras", status=1).stderr
    assert sandbox.report("check", "m.keras", "--import", "mine.py")["inputs"] == ["float32[2, 5]"]


@keras.saving.register_keras_serializable()
class Weighing(layers.Layer):
    def call(self, x):
        return x * np.linspace(0, 1, x.shape[1], dtype="float32")[:, None]

    def compute_output_shape(self, shape):
        return shape


def test_explain_names_the_line_that_stops_shapes_from_sharing(command, tmp_path):
    path = tmp_path / "m.keras"
    keras.Sequential([keras.Input((None, 2)), layers.Dense(3)]).save(path)
    assert "Shapes:  those that were tried share one compile" in command("explain", path)
    keras.Sequential([keras.Input((None, 2)), Weighing(name="weighing")]).save(path)
    (obstacle,) = command("explain", path, "--json")["shape_obstacles"]
    assert all(each in obstacle for each in ("weighing", "test_models.py", "np.linspace"))


def test_explain_shows_what_was_fused(command, model_path, tmp_path):
    trace = tmp_path / "trace.json"
    arguments = ("explain", model_path, "--device", "llvm_cpu", "--batch-size", 4)
    report = command(*arguments, "--trace", trace, "--json")
    assert report["flops"] == 2 * 4 * (36 * 27 * 4 + 144 * 16 + 16 * 16 + 16 * 3)
    assert (
        report["memory"]["weight_bytes"] == 4 * keras.saving.load_model(model_path).count_params()
    )
    assert report["memory"]["working_bytes"] > 0
    by_name = {layer["name"]: layer for layer in report["layers"]}
    assert "relu" in by_name["[red]conv"]["fused"] and "relu" not in by_name
    assert {kernel["source"] for kernel in report["kernels"]} == {"generated"}
    events = json.loads(trace.read_text())["traceEvents"]
    assert [event["dur"] for event in events] == [k["seconds"] * 1e6 for k in report["kernels"]]
    assert "[red]conv" in command(*arguments)


def test_explain_can_include_the_backward_pass(command, model_path):
    arguments = ("explain", model_path, "--device", "numpy", "--json")
    forward, both = command(*arguments), command(*arguments, "--train")
    assert both["flops"] == 3 * forward["flops"] - 2 * 36 * 27 * 4  # The images need no gradient.
    assert {kernel["ran_on"] for kernel in both["kernels"]} == {"host"}


@pytest.mark.parametrize("loss", ["sparse_categorical_crossentropy", "mean_squared_error"])
def test_explain_trains_with_the_saved_loss_and_optimizer(command, tmp_path, loss):
    ids = keras.Input((6,), dtype="int32")
    x = layers.Embedding(9, 8)(ids)
    x = layers.MultiHeadAttention(2, 4, name="attention_with_a_name_that_goes_on_and_on")(x, x)
    model = keras.Model(ids, layers.Dense(5, "softmax")(x))
    model.compile("adam", loss, metrics=["accuracy"])
    model.save(path := tmp_path / "model.keras")
    arguments = ("explain", path, "--device", "llvm_cpu", "--train")
    report = command(*arguments, "--json")
    assert loss in report["training"] and "adam" in report["training"]
    assert model.optimizer.name in {
        name for kernel in report["kernels"] for name in kernel["layers"]
    }
    assert report["memory"]["weight_bytes"] >= 3 * 4 * model.count_params()
    shown = command(*arguments, "--why")
    assert "Not fused because" in shown and len(shown.splitlines()) <= 14 + 2 * 2 * 15


def test_explain_does_without_a_loss_that_it_cannot_load(command, tmp_path):
    model = keras.Sequential([keras.Input((3,)), layers.Dense(2)])
    model.compile("sgd", unregistered_loss)
    model.save(path := tmp_path / "model.keras")
    report = command("explain", path, "--device", "numpy", "--train", "--json")
    assert "squares" in report["training"] and "--import" in report["training"]


def unregistered_loss(y, y_pred):
    return y - y_pred


@pytest.mark.parametrize("outputs", [[1.0, 2.1], [1.0, float("nan")]])
def test_bench_fails_for_a_wrong_answer(command, monkeypatch, outputs):
    def measured(function, job, environment):
        answer = {"outputs": outputs if job["batches"] else [1.0, 2.0]}
        times = {"compile_seconds": 1.0, "latency_seconds": 0.5, "flops": 10**9}
        return Account([{"answer": answer, **times}], None)

    monkeypatch.setattr(bench, "isolated", measured)
    (result,) = command("bench", "vgg16", "--json", status=1)["results"]
    assert (result["correct"], result["gflops"]) == (False, 2)
    assert "WRONG" in command("bench", "vgg16", status=1)


def test_bench_knows_its_networks(command):
    assert all(hasattr(keras.applications, name) for name in networks.APPLICATIONS.values())
    assert "resnet50" in command("bench", "resnet5", status=2)


@pytest.mark.full
def test_bench_trains_beside_jax(command):
    pytest.importorskip("jax")
    arguments = ("imdb_lstm", "--train", "--batch-size", 4, "--examples", 7, "--against", "jax")
    report = command("bench", *arguments, "--json")
    assert report["batches"] == 2
    assert report["flops_per_batch"] == 3 * 2 * 4 * (80 * 2 * 128 * 512 + 128 * 2)
    assert [result["correct"] for result in report["results"]] == [True, True]


@pytest.mark.full
def test_bench_runs_an_application_in_float16(command):
    (result,) = command("bench", "mobilenet", "--fp16", "--examples", 1, "--json")["results"]
    assert result["correct"]
