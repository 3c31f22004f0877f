"""Rare settings and values of the standard's ops, beside ONNX Runtime or the reference."""

import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator

from gingham.core.devices.choice import using
from gingham.onnx import load
from onnx_models.making import assert_agrees, assert_same, normal, parsed, session


@pytest.mark.parametrize("rows", [False, True])
def test_a_counted_loop_stops_when_its_body_says_so(rows):
    more = ("", "", "", "") if not rows else (", float[N] z", ", z", ", float r", "r = Neg (b)")
    text = f"""net (float x) => (float y{more[0]}) {{
        y{more[1]} = Loop (count, "", x) <body = t (int64 i, bool c, float a)
        => (bool d, float b{more[2]}) {{ b = Add (a, a) d = Less (b, cap) {more[3]} }}>
    }}"""
    model = parsed(text, count=np.array(10), cap=np.float32(20))
    assert_agrees(model, *[{"x": np.array(x, "float32")} for x in (3, 0, 30)])


def resized(mode, antialias):
    node = f'y = Resize <mode = "{mode}", antialias = {antialias}> (x, "", "", size)'
    text = f"net (uint8[1, 2, 9, 11] x) => (uint8[1, 2, 5, 7] y) {{ {node} }}"
    return parsed(text, size=np.array([1, 2, 5, 7]))


@pytest.mark.parametrize("mode", ["linear", "cubic"])
def test_resized_bytes_are_rounded_and_saturate(mode):
    noise = np.random.default_rng(0).integers(0, 256, (1, 2, 9, 11), "uint8")
    feeds = [{"x": x} for x in (noise | 255, noise, (noise > 60) * np.uint8(255))]
    assert_agrees(resized(mode, 1), *feeds)
    model = resized(mode, 0)  # ONNX Runtime cuts these off, against the standard.
    for feed in feeds[:2]:
        assert_same(load(model).run(feed), ReferenceEvaluator(model).run(None, feed))


@pytest.mark.parametrize("opset", [6, 13])
def test_a_clip_without_a_bound_stops_at_the_last_finite_number(opset):
    model = parsed("net (float[3] x) => (float[3] y) { y = Clip (x) }", opset)
    assert_agrees(model, {"x": np.float32([np.inf, -np.inf, 1e38])})


def test_what_is_sampled_outside_an_infinite_image_is_zero():
    text = "net (float[1, 1, 2, 2] x, float[1, 1, 2, 2] g) => (float[1, 1, 1, 2] y)"
    feed = {"x": np.full((1, 1, 2, 2), np.inf, "float32"), "g": np.float32([[[[9, 0], [0, 0]]]])}
    (y,) = load(parsed(text + "{ y = GridSample (x, g) }")).run(feed)
    assert y.ravel().tolist() == [0, np.inf]


@pytest.mark.parametrize(
    ("node", "shape", "weights", "opset"),
    [
        ("BatchNormalization <spatial = 0> (x, w, w, w, w)", [2, 3, 4], (3, 4), 7),
        ("BatchNormalization (x, w, w, w, w)", [5], (1,), 15),
        ("LayerNormalization <stash_type = 11> (x, w, w)", [2, 4], (4,), 17),
        ("LayerNormalization <stash_type = 0> (x, w)", [2, 4], (4,), 17),
        ('Conv <auto_pad = ""> (x, w)', [1, 2, 5], (2, 2, 3), 17),
    ],
)
def test_settings_that_some_writers_use(node, shape, weights, opset):
    rank = ", ".join("?" * len(shape))
    text = f"net (float{shape} x) => (float[{rank}] y) {{ y = {node} }}"
    assert_agrees(parsed(text, opset, w=abs(normal(*weights))), {"x": normal(*shape)})


def test_axes_that_are_called_none_need_not_be_equal():
    text = "net (float[None] a, float[None] b) => (float[N] y) { y = Concat <axis = 0> (a, b) }"
    assert_agrees(parsed(text), {"a": normal(4), "b": normal(2)})


def test_external_data_whose_length_is_given_as_zero(tmp_path):
    model = parsed("net (float[9] x) => (float[9] y) { y = Add (x, w) }", w=normal(9))
    onnx.save(model, path := tmp_path / "m.onnx", save_as_external_data=True, size_threshold=0)
    model.graph.initializer[0].external_data[-1].value = "0"
    path.write_bytes(model.SerializeToString())
    assert_same(load(path).run({"x": normal(9)}), session(path).run(None, {"x": normal(9)}))


def test_threads_meet_new_shapes_in_every_stage():
    text = """net (float[N] x) => (float[1, K] y) {
        where = NonZero (x) picked = Gather (x, where) y = Mish (picked)
    }"""
    model, oracle, interval = load(parsed(text)), session(parsed(text)), sys.getswitchinterval()

    def run(size):
        feed = {"x": normal(size % 150 + 1)}
        with using("numpy"):
            assert_same(model.run(feed), oracle.run(None, feed))

    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(run, range(0, 2100, 7)))
    finally:
        sys.setswitchinterval(interval)


REPEATS = """repeats (float[n] x, bool c) => (float[n] y, float[n] b, float[n] z, float[n] w) {
    plus = Constant <value = float {0.0}> () minus = Constant <value = float {-0.0}> ()
    again = Constant <value = float {0.0}> () a = Div (x, plus) b = Div (x, again)
    d = Div (x, minus) e = Div (x, again) first = Sign (a) second = Sign (d) y = Sub (first, second)
    z = If (c) <then_branch = yes () => (float[n] p) { p = Sign (e) },
                else_branch = no () => (float[n] q) { q = Neg (x) }>
    slow = LeakyRelu <alpha = 0.1> (x) fast = LeakyRelu <alpha = 0.2> (x) w = Sub (slow, fast)
}"""


def test_only_true_repeats_of_a_node_are_dropped():
    feed = {"x": normal(7), "c": np.array(True)}
    found = load(parsed(REPEATS)).run(feed)
    for ours, theirs in zip(found, session(parsed(REPEATS)).run(None, feed), strict=True):
        np.testing.assert_allclose(ours, theirs, 1e-6)


def test_equal_random_nodes_draw_apart():
    text = """noise (float[n] x) => (float[n] y) {
        a = RandomUniformLike (x) b = RandomUniformLike (x) y = Sub (a, b)
    }"""
    assert load(parsed(text)).run({"x": normal(50)})[0].any()


@pytest.mark.parametrize(
    ("mode", "coordinates", "rounding", "length", "scale"),
    [
        ("nearest", "half_pixel", "round_prefer_ceil", 20, 0.3),
        ("nearest", "asymmetric", "floor", 17, 0.6),
        ("nearest", "asymmetric", "floor", 4, 1.1),
        ("linear", "half_pixel", "floor", 4, 1.1),
    ],
)
def test_a_resize_by_an_inexact_scale(mode, coordinates, rounding, length, scale):
    text = f"""net (float[2, n] x) => (float[2, ?] y) {{
        y = Resize <mode = "{mode}", coordinate_transformation_mode = "{coordinates}",
                    nearest_mode = "{rounding}"> (x, "", scales)
    }}"""
    assert_agrees(parsed(text, scales=np.float32([1, scale])), {"x": normal(2, length)})


@pytest.mark.parametrize("end", [2**31 - 1, 2**63 - 1, -(2**63), 100])
def test_a_backward_slice_to_the_end(end):
    text = "net (float[n] x) => (float[?] y) { y = Slice (x, back, end, axis, back) }"
    model = parsed(text, back=np.int64([-1]), end=np.int64([end]), axis=np.int64([0]))
    assert_agrees(model, {"x": normal(5)}, {"x": normal(7)})


def test_same_padding_never_crops():
    text = """net (float[1, 1, 8] x) => (float[1, 1, 2] y) {
        y = MaxPool <kernel_shape = [1], strides = [4], auto_pad = "SAME_UPPER"> (x)
    }"""
    (y,) = load(parsed(text)).run({"x": np.arange(8.0).reshape(1, 1, 8)})
    assert y.tolist() == [[[0, 4]]]
