"""An export with open axes is right at every size, or is refused by the line that fixes one."""

import math
import random

import keras
import numpy as np
import pytest
from keras import layers, ops

from gingham.core.devices.choice import using
from gingham.onnx import OnnxError
from onnx_models.making import assert_same, normal, session

SIZES = (*range(1, 24), 49, 50, 51, 1000, 1001, 9000, 20000)


class Applying(keras.Model):
    def __init__(self, function):
        super().__init__(name="applying")
        self.function = function

    def call(self, x):
        return self.function(x)


@pytest.fixture(autouse=True)
def on_the_reference():
    with using("numpy"):
        yield


def export(function, folder):
    model, signature = Applying(function), [keras.InputSpec(shape=(None, None, 2), dtype="float32")]
    model(normal(2, 32, 2))
    model.export(folder / "m.onnx", format="onnx", verbose=False, input_signature=signature)
    return model, session(folder / "m.onnx")


def assert_exact(function, folder, sizes=SIZES):
    model, runtime = export(function, folder)
    for size in sizes:
        x = normal(size % 3 + 1, size, 2)
        assert_same(runtime.run(None, {"input_0": x}), [np.asarray(model(x))])


def padded(x, count):
    return ops.pad(x, [(0, 0), (0, count), (0, 0)])


def caught(x):
    try:
        return ops.mean(ops.reshape(x, (len(x), -1, 4)), 2, keepdims=True)
    except ValueError:
        return x


EXACT = {
    "long_cut": lambda x: x[:, :16000],
    "one_over_a_size": lambda x: x + (1 // x.shape[1]) * x.shape[1] + ops.roll(x, -1, 1),
    "rounded": lambda x: x[:, : round(x.shape[1] / 4) + 1],
    "builtins": lambda x: x[:, : min(int(x.shape[1] * 0.7), 5000)] * len(x) / float(x.shape[1]),
    "math": lambda x: x / math.sqrt(x.shape[1]) + np.log(x.shape[1]) + np.prod(x.shape),
    "from_the_end": lambda x: x[:, -(x.shape[1] // 2) :],
    "through_a_tensor": lambda x: x[:, : ops.cast(ops.ceil(ops.shape(x)[1] / 3), "int32")],
    "one_size": lambda x: x * 2 if x.shape[1] == 50 else x,
    "one_row": lambda x: x * 2 if len(x) == 1 else x,
    "large_sizes": lambda x: x * 2 if x.shape[1] > 1000 else ops.sin(x),
    "parity": lambda x: x * [3, 5][x.shape[1] % 2],
    "short": lambda x: padded(x, 16 - x.shape[1]) if x.shape[1] < 16 else x,
    "cond": lambda x: ops.cond(ops.greater(ops.shape(x)[1], 20), lambda: x, lambda: -x),
    "roll": lambda x: ops.roll(x, 3, 1),
    "reflect": lambda x: ops.pad(x, [(0, 0), (3, 2), (0, 0)], "reflect"),
    "symmetric": lambda x: ops.pad(x, [(0, 0), (3, 2), (1, 0)], "symmetric"),
    "caught": caught,
    "squeezed": lambda x: ops.sum(ops.squeeze(x), 0) + ops.zeros((1, 2)),
}


@pytest.mark.parametrize("name", EXACT)
def test_exact_at_sizes_that_no_trace_saw(tmp_path, name):
    assert_exact(EXACT[name], tmp_path)


@pytest.mark.parametrize(
    "make",
    [
        lambda: layers.Conv1D(2, 5, 10, "same"),
        lambda: layers.Conv1D(2, 1, 2, "same"),
        lambda: layers.MaxPooling1D(2, 3, "same"),
        lambda: layers.AveragePooling1D(2, 5, "same"),
    ],
)
def test_same_padding_with_a_stride_past_the_window(tmp_path, make):
    assert_exact(make(), tmp_path, range(1, 24))


@pytest.mark.parametrize("pool", [layers.AveragePooling1D, layers.MaxPooling1D])
@pytest.mark.parametrize("window", [(2, 2), (5, 3)])
def test_a_strided_pool_of_less_than_one_window_is_empty(tmp_path, pool, window):
    assert_exact(pool(*window), tmp_path, range(1, 12))


@pytest.mark.parametrize("seed", range(6))
def test_random_slices(tmp_path, seed):
    draw = random.Random(seed)

    def bound():
        a, b = draw.choice([0, 0, 1, -1, 2]), draw.randint(-9, 9)
        return draw.choice([lambda n: None, lambda n: a * n // 3 + b])

    keys = [(bound(), bound(), draw.choice([1, 2, -1, -3])) for _ in range(6)]

    def function(x):
        parts = [x[:, start(x.shape[1]) : stop(x.shape[1]) : step] for start, stop, step in keys]
        return ops.concatenate(parts, 1)

    assert_exact(function, tmp_path, range(1, 30))


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (lambda x: sum(x[:, n] for n in range(x.shape[1])), r"`\(lambda x: sum\(x.*plain number"),
        (lambda x: x + np.random.default_rng(0).random(x.shape[1:], "float32"), "plain number"),
        (lambda x: x * 2 if x.shape[1] in {14, 50} else x, r"test_open_axes\.py, line \d+"),
        (lambda x: ops.rfft(x[..., 0])[0], "plain number"),
        (lambda x: x[0] if x.shape[1] > 40 else x, "different ranks"),
        (lambda x: ops.squeeze(x), "different ranks"),
        pytest.param(
            lambda x: x * sum(x.shape[1] > n for n in range(99)), "32 ways", marks=pytest.mark.full
        ),
        (lambda x: ops.linalg.eigh(x[:, :1, :1])[0], "has no op for eigh"),
    ],
)
def test_what_a_file_could_not_follow_is_refused(tmp_path, function, words):
    with pytest.raises(OnnxError, match=words):
        export(function, tmp_path)
    assert not list(tmp_path.iterdir())
    assert not {"len", "int", "range"} & globals().keys()


@pytest.mark.parametrize(
    "function",
    [
        lambda x, i: ops.take(x, i, 1),
        lambda x, i: x[i * 0, i],
        lambda x, i: ops.slice(x, (0, i, 0), (1, 1, 2)),
    ],
)
def test_a_file_fails_on_an_index_out_of_range(tmp_path, function):
    model, runtime = export(lambda x: function(x, ops.cast(x[0, 0, 0], "int32")), tmp_path)
    x = np.arange(10, dtype="float32").reshape(1, 5, 2) + 4
    assert_same(runtime.run(None, {"input_0": x}), [np.asarray(model(x))])
    with pytest.raises(Exception, match="out of data bounds"):
        runtime.run(None, {"input_0": x + 1})


def test_a_refusal_for_some_sizes_is_not_left_for_the_file_to_give(tmp_path):
    class Cropping(keras.Model):
        def __init__(self):
            super().__init__()
            self.crop = layers.RandomCrop(8, 8)

        def call(self, x):
            return self.crop(x, training=True)

    model, spec = Cropping(), keras.InputSpec(shape=(None, None, None, 3), dtype="float32")
    model(normal(1, 9, 9, 3))
    with pytest.raises(OnnxError, match="draws random numbers"):
        model.export(tmp_path / "model.onnx", format="onnx", verbose=False, input_signature=[spec])
