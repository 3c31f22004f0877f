"""Shapes share one compile, and Python that looks at a size still gets what it would alone."""

import dataclasses
import functools
import json
import math
import tracemalloc
import warnings
from concurrent.futures import ThreadPoolExecutor

import keras
import numpy as np
import pytest
from keras import layers, ops

import gingham
from gingham.core.devices.choice import using
from gingham.transforms import signatures

LENGTHS = (37, 43, 41, 64, 12, 50, 2, 1, 0, 128, 3, 51)


def ramp(length, rows=3):
    return np.arange(rows * length, dtype="float32").reshape(rows, length) / 8


@functools.cache
def cached_scale(length):
    return 1 + length % 5


def caught(x):
    try:
        return x.reshape(3, -1, 2).sum(2)
    except ValueError:
        return x


@dataclasses.dataclass
class Box:
    length: int


class Opaque:
    def __init__(self, length):
        self.length = length

    def __eq__(self, other):
        return self.length == other.length


SHARED = {
    "branch": lambda x: x * 2 if x.shape[1] > 45 else -x,
    "one_size": lambda x: x * 2 if x.shape[1] == 50 else x,
    "parity": lambda x: x * [3, 5][x.shape[1] % 2],
    "number": lambda x: x / (x.shape[1] + 1) + x.shape[1] ** 0.5,
    "tenths": lambda x: x * (x.shape[1] // 0.1) + x.shape[1] % 0.1,
    "cut": lambda x: x[:, :45][:, ::-2],
    "is_an_int": lambda x: x * isinstance(x.shape[1], int),
    "caught": caught,
    "host_op": lambda x: (-x).sort(-1).cumsum(1),
    "returned": lambda x: (x, x.shape, {"half": x.shape[1] / 2}, Box(x.shape[1] + 1)),
}
NOT_SHARED = {
    "range": lambda x: sum((x[:, n] for n in range(x.shape[1] // 9)), x.sum(1)),
    "set": lambda x: x * 2 if x.shape[1] in {12, 50} else x,
    "dict": lambda x: x * {64: 7}.get(x.shape[1], 1),
    "cache": lambda x: x * cached_scale(x.shape[1]),
    "exact_type": lambda x: x * (2 if type(x.shape[1]) is int else 3),
    "text": lambda x: (x * len(str(x.shape[1])), f"{x.shape}"),
    "json": lambda x: x * len(json.dumps(x.shape)),
    "math": lambda x: x * math.log1p(x.shape[1]),
    "numpy": lambda x: x + np.linspace(0, 1, x.shape[1], dtype="float32"),
    "hidden": lambda x: (x, Opaque(x.shape[1])),
}


def assert_same(found, expected):
    for ours, theirs in zip(*map(keras.tree.flatten, (found, expected)), strict=True):
        if isinstance(theirs, gingham.Tensor):
            np.testing.assert_allclose(ours, theirs, 1e-5, strict=True)
        else:
            assert type(ours) is type(theirs) and ours == theirs


@pytest.mark.parametrize("name", SHARED | NOT_SHARED)
def test_each_size_gets_what_eager_code_gives(name):
    compiled = gingham.jit(function := (SHARED | NOT_SHARED)[name])
    for length in LENGTHS:
        with using("numpy"):
            expected = function(ops.convert_to_tensor(ramp(length)))
        assert_same(compiled(ramp(length)), expected)


@pytest.mark.parametrize("name", SHARED)
def test_once_each_way_is_known_nothing_is_traced(name, work):
    compiled = gingham.jit(SHARED[name])
    for length in (37, 43, 42, 60, 61):
        compiled(ramp(length))
    work.clear()
    for length in (*range(20, 36), *range(70, 90)):
        compiled(ramp(length))
    assert not work["traces"]
    assert work["passes"] <= 1


def test_the_line_that_stops_sharing_is_named():
    for function, words in [(NOT_SHARED["range"], "plain number"), (SHARED["branch"], "chooses")]:
        compiled = gingham.jit(function)
        for length in LENGTHS:
            compiled(ramp(length))
        assert any("test_functions.py" in x and words in x for x in compiled.obstacles)


def test_an_axis_that_is_pinned_leaves_the_others_open(work):
    compiled = gingham.jit(lambda x: x * len(x))
    for length, rows in [(10, 2), (11, 3), (12, 2)]:
        compiled(ramp(length, rows))
    work.clear()
    for length, rows in [(20, 2), (21, 3), (22, 2)]:
        np.testing.assert_allclose(compiled(x := ramp(length, rows)), x * rows)
    assert not work


def test_axes_that_were_equal_may_part():
    compiled = gingham.jit(lambda x, y: (x[:, None] * y).sum(0) / y.shape[0])
    for one, other in [(5, 5), (7, 7), (9, 9), (4, 11), (11, 4), (6, 6)]:
        x, y = ramp(one, 1)[0], ramp(other, 1)[0]
        np.testing.assert_allclose(compiled(x, y), x.sum() * y / other, 1e-5)


def test_a_short_last_batch_is_compiled_as_it_is(work):
    compiled = gingham.jit(lambda x: x.sum(0))
    for rows in (32, 7, 32):
        compiled(ramp(4, rows))
    assert work == {"traces": 2, "passes": 2}


def test_errors_give_the_sizes_at_hand_and_sharing_goes_on(work):
    compiled = gingham.jit(lambda x, y, index: (x + y)[:, index] + x[:, index + 1])
    for length in (9, 11, 14, 30):
        compiled(ramp(length), ramp(length), np.int32([3]))
    for index in (17, 16):  # One is checked before the step, and the other inside it.
        with pytest.raises(IndexError, match="index 17 is out of range: the axis has 17"):
            compiled(ramp(17), ramp(17), np.int32([index]))
    with pytest.raises(ValueError, match=r"\(3, 18\) and \(3, 19\)"):
        compiled(ramp(18), ramp(19), np.int32([3]))
    work.clear()
    compiled(ramp(21), ramp(21), np.int32([3]))
    assert not work


def longest_so_far(state, x):
    state.length = max(state.length, x.shape[1])
    return x / state.length


def first_long_one(state, x):
    if not state.length and x.shape[1] > 42:
        state.length = x.shape[1]
    return x * state.length


def cached_by_length(state, x):
    if state.length != x.shape[1]:
        state.length, state.scale = x.shape[1], 1 / x.shape[1]
    return x * state.scale


@pytest.mark.filterwarnings("ignore:.*compiled again whenever")
@pytest.mark.parametrize("function", [longest_so_far, first_long_one, cached_by_length])
def test_a_value_that_one_shape_changes_is_new_to_the_others(function):
    compiled, state = gingham.jit(functools.partial(function, Box(0))), Box(0)
    for length in (37, 43, 37, 41, 64, 43, 12, 37, 64):
        np.testing.assert_allclose(compiled(ramp(length)), function(state, ramp(length)), 1e-6)


def test_a_callback_sees_its_own_size():
    seen = []

    def function(x):
        length = x.shape[1]
        gingham.callback(lambda total: seen.append(length + 0), x.sum())

    compiled = gingham.jit(function)
    for length in LENGTHS:
        compiled(ramp(length))
    assert seen == [*LENGTHS]


def test_new_weights_and_settings_reach_every_size():
    layer, settings = layers.Dense(40, use_bias=False), {"scale": 1}
    layer.build((None, None, 24))
    compiled = gingham.jit(lambda x: layer(x) * settings["scale"])
    for turn in range(1, 4):
        layer.kernel.assign(np.full((24, 40), turn))
        settings["scale"] = 1 + turn // 3
        for length in (9, 20, 33, 9):
            found = compiled(np.ones((2, length, 24), "float32"))
            np.testing.assert_array_equal(
                found, np.full((2, length, 40), 24 * turn * settings["scale"])
            )


def test_threads_meet_new_sizes_together():
    compiled = gingham.jit(lambda x: (x.T @ x).mean(0))

    def check(length):
        np.testing.assert_allclose(compiled(x := ramp(length)), (x.T @ x).mean(0), 1e-5)

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(check, np.random.default_rng(0).integers(1, 300, 400).tolist()))


def test_a_device_without_open_extents_still_spares_the_python(work):
    compiled = gingham.jit(lambda x: x.mean(1))
    with using("numpy"):
        for length in range(5, 20):
            np.testing.assert_allclose(compiled(x := ramp(length)), x.mean(1), 1e-6)
    assert work["traces"] == 3


def test_a_thousand_shapes_hold_no_more_than_a_few_hundred():
    model = keras.Sequential([keras.Input((None, 8)), layers.Dense(8), layers.LayerNormalization()])
    model.compile("adam", "mse")

    def train(lengths):
        for length in lengths:
            model.train_on_batch(*np.ones((2, 2, length, 8), "float32"))
        return tracemalloc.get_traced_memory()[0]

    train([1100, 500])
    tracemalloc.start()
    try:
        few, many = train(range(100, 400)), train(range(400, 1100))
    finally:
        tracemalloc.stop()
    assert many < few + 2**20


def test_a_cycle_of_too_many_unshared_shapes_still_hits_and_warns_once(monkeypatch, work):
    double = gingham.jit(lambda x: x * len(x))
    weight = double.compiled_for(np.ones(1, "float32")).held_bytes
    monkeypatch.setattr(signatures, "MOST_BYTES", 100 * weight)
    with warnings.catch_warnings(record=True, action="always") as caught:
        for _ in range(4):
            work.clear()
            for length in range(1, 111):
                double.compiled_for(np.ones(length, "float32"))
    assert 10 <= work["traces"] <= 30
    assert ["pad_sequences" in str(each.message) for each in caught] == [True]


def test_a_profile_times_the_kernels_of_each_size():
    compiled = gingham.jit(lambda x: (x.T @ x).sum())
    with gingham.profile() as report:
        for length in (20, 30, 40):
            compiled(ramp(length))
    assert all(f"contraction {n}x{n}x3" in str(report) for n in (20, 30, 40))
