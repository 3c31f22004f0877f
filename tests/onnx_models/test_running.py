"""Loaded models against ONNX Runtime, on what the standard's own node tests leave out."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx
import pytest

import gingham
from gingham.compiler.passes.cropping import crop
from gingham.compiler.passes.layout import sink_transposes
from gingham.core import ops
from gingham.onnx import backend
from onnx_models.making import assert_agrees, assert_same, normal, parsed, session

CONVOLUTIONS = parsed(
    """net (float[N, 3, H, W] x) => (float[N, 4] y) {
        a = Conv <pads = [1, 0, 1, 2], strides = [2, 1]> (x, first, bias)
        b = BatchNormalization (a, bias, bias, bias, variance)
        c = Relu (b)
        d = MaxPool <kernel_shape = [3, 2], strides = [2, 2], ceil_mode = 1> (c)
        e = Conv <group = 4, auto_pad = "SAME_LOWER"> (d, depthwise)
        squeezed = GlobalAveragePool (e)
        f = Mul (e, squeezed)
        g = Concat <axis = 1> (f, d)
        scales = Constant <value_floats = [1.0, 1.0, 2.0, 1.5]> ()
        h = Resize <mode = "linear"> (g, "", scales)
        i = ConvTranspose <group = 2, strides = [2, 2], pads = [1, 0, 0, 1]> (h, last)
        j = GlobalMaxPool (i)
        y = Flatten (j)
    }""",
    first=normal(4, 3, 3, 3),
    bias=normal(4),
    variance=normal(4) ** 2,
    depthwise=normal(4, 1, 2, 3),
    last=normal(8, 2, 3, 3),
)
ATTENTION = parsed(
    """net (int64[N, T] ids, float[N, 1, 1, T] bias) => (float[N, 2, T, 4] y) {
        x = Gather (table, ids)
        shape = Shape (ids)
        heads = Constant <value_ints = [2, 4]> ()
        split = Concat <axis = 0> (shape, heads)
        by_head = Reshape (x, split)
        q = Transpose <perm = [0, 2, 1, 3]> (by_head)
        k = Transpose <perm = [0, 2, 3, 1]> (by_head)
        product = MatMul (q, k)
        two = Constant <value_float = 2.0> ()
        scaled = Div (product, two)
        scores = Add (scaled, bias)
        weights = Softmax (scores)
        y = MatMul (weights, q)
    }""",
    table=normal(10, 8),
)


def tokens(rows, length):
    ids = np.random.default_rng(length).integers(-10, 10, (rows, length))
    return {"ids": ids, "bias": normal(rows, 1, 1, length)}


def graph_of(model, feed):
    ((traced, _),) = model.traces(feed)
    return traced.graph


def test_a_float16_formula_is_rounded_where_it_ends_or_is_cast():
    model = parsed(
        """net (float16[N] x) => (float16[N] kept, float16[N] rounded, float16[N] sum) {
            sum = Add (x, one)
            kept = Log (sum)
            cast = Cast <to = 10> (sum)
            rounded = Log (cast)
        }""",
        one=np.ones(1, "float16"),
    )
    x = np.array([1e-4, 3e-4, 0.5], "float16")
    expected = np.log1p(x.astype("float64")), np.log(x + 1), x + 1
    for found, wanted in zip(gingham.onnx.load(model).run({"x": x}), expected, strict=True):
        assert found.dtype == "float16"
        np.testing.assert_allclose(found, wanted, rtol=2e-3)


def test_convolutions_agree_and_keep_their_channels_last():
    feed = {"x": normal(2, 3, 13, 10)}
    model = assert_agrees(CONVOLUTIONS, feed, {"x": normal(1, 3, 9, 16)})
    graph = sink_transposes(graph_of(model, feed))
    batches = [n for n in graph.nodes if isinstance(n.op, ops.Transpose) and n.shape[0] == 2]
    activations = [n for n in batches if n.rank == 4 and n.shape[2] > 1 and n.size > 100]
    assert [node.inputs[0] for node in activations] == [graph.inputs[0]]


def test_shape_arithmetic_is_folded_and_attention_is_found():
    model = assert_agrees(ATTENTION, tokens(2, 5), tokens(1, 1), tokens(3, 17))
    kinds = {type(node.op) for node in graph_of(model, tokens(2, 5)).nodes}
    assert any(issubclass(kind, ops.Attention) for kind in kinds)
    assert ops.Concatenate not in kinds


def test_only_the_pixels_that_a_strided_convolution_reads_are_computed():
    text = """net (float[N, 4, H, W] x) => (float[N, 4, A, B] y) {
        a = Conv <pads = [1, 1, 1, 1]> (x, wide)
        b = Conv (a, narrow)
        c = Add (b, x)
        d = Relu (c)
        e = Conv <strides = [2, 3]> (d, narrow)
        f = Conv <strides = [2, 3]> (d, narrow, bias)
        y = Mul (e, f)
    }"""
    weights = {"wide": normal(4, 4, 3, 3), "narrow": normal(4, 4, 1, 1), "bias": normal(4)}
    feeds = [{"x": normal(2, 4, *size)} for size in [(9, 9), (8, 7), (1, 3), (2, 4)]]
    graph = graph_of(assert_agrees(parsed(text, **weights), *feeds), feeds[0])
    graph = crop(sink_transposes(graph))
    assert {n.shape for n in graph.nodes if isinstance(n.op, ops.Conv)} == {(2, 5, 3, 4)}


def test_only_the_token_that_a_classifier_reads_is_computed():
    text = """net (float[N, T, 4] x) => (float[N, 4] y) {
        a = MatMul (x, w)
        axes = Constant <value_ints = [-1]> ()
        mean = ReduceMean (a, axes)
        b = Sub (a, mean)
        c = LayerNormalization (b, scale)
        d = Softmax (c)
        last = Constant <value_int = -1> ()
        y = Gather <axis = 1> (d, last)
    }"""
    feed = {"x": normal(2, 5, 4)}
    graph = graph_of(assert_agrees(parsed(text, w=normal(4, 4), scale=normal(4)), feed), feed)
    graph = crop(graph)
    assert [n.shape for n in graph.nodes if isinstance(n.op, ops.Dot)] == [(2, 1, 4)]


def test_threads_share_a_model():
    model, feeds = gingham.onnx.load(ATTENTION), [tokens(2, 5), tokens(3, 17)] * 4
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(model.run, feeds))
    for found, feed in zip(results, feeds, strict=True):
        assert_same(found, session(ATTENTION).run(None, feed))


def test_local_functions_sparse_weights_and_unsorted_nodes():
    model = onnx.parser.parse_model("""
        <ir_version: 10, opset_import: ["" : 21, "own" : 1]>
        net (float[2, 3] x) => (float[2, 3] y) {
            y = own.Leaky <slope = 0.25> (shifted)
            shifted = Add (x, sparse)
        }
        <domain: "own", opset_import: ["" : 21]>
        Leaky <slope> (a) => (b) { b = LeakyRelu <alpha: float = @slope> (a) }
    """)
    values = onnx.numpy_helper.from_array(np.float32([-8, 9]), "sparse")
    places = onnx.numpy_helper.from_array(np.array([[0, 1], [1, 2]]))
    model.graph.sparse_initializer.append(onnx.helper.make_sparse_tensor(values, places, [2, 3]))
    (y,) = gingham.onnx.load(model).run({"x": np.zeros((2, 3))})
    assert y.tolist() == [[0, -2, 0], [0, 0, 9]]


def test_64_bit_values_keep_their_width():
    text = """net (int64[2] t, double[2] x) => (int64[2] u, bool[2] b, double[2] y) {
        u = Add (t, t)
        b = Greater (u, t)
        y = LeakyRelu <alpha = 0.5> (x)
    }"""
    feed = {"t": np.array([2**40 + 1, -(2**35)]), "x": np.array([1 + 2**-40, -3e100])}
    u, b, y = gingham.onnx.load(parsed(text)).run(feed)
    assert (u.tolist(), b.tolist()) == ([2**41 + 2, -(2**36)], [True, False])
    assert y.tolist() == [1 + 2**-40, -1.5e100]


def test_shapes_that_depend_on_data_are_never_stale():
    text = """net (float[N] x, int64[1] k) => (float[K] y, float[M] z) {
        zero = Constant <value_float = 0.0> ()
        positive = Greater (x, zero)
        where = NonZero (positive)
        picked = Gather (x, where)
        flat = Constant <value_ints = [-1]> ()
        z = Reshape (picked, flat)
        y, order = TopK (z, k)
    }"""
    k = np.array([1])
    model = assert_agrees(
        parsed(text), *[{"x": normal(9, seed=n), "k": k + n % 2} for n in range(5)]
    )
    k[0] = 2  # The same array as before, with another value.
    assert model.run({"x": np.ones(9, "float32"), "k": k})[0].shape == (2,)


def test_loops_and_branches_are_compiled_as_such():
    text = """net (float[3] x, bool flag) => (float[3] y) {
        most = Constant <value_int = 9223372036854775807> ()
        start = Constant <value = bool {1}> ()
        grown = Loop (most, start, x)
        <body = turn (int64 i, bool c, float[3] a) => (bool d, float[3] b) {
            b = Add (a, x)
            peak = ReduceMax <keepdims = 0> (b)
            limit = Constant <value_float = 20.0> ()
            d = Less (peak, limit)
        }>
        y = If (flag) <
            then_branch = yes () => (float[3] t) { t = Neg (grown) },
            else_branch = no () => (float[3] e) { e = Sqrt (grown) }>
    }"""
    feeds = [{"x": np.float32([1, n, 2]), "flag": np.array(n > 3)} for n in (3, 7)]
    model = assert_agrees(parsed(text), *feeds)
    assert {ops.While, ops.Case} <= {type(node.op) for node in graph_of(model, feeds[0]).nodes}


def test_branches_of_different_shapes_and_a_loop_that_grows():
    text = """net (float[2] x, int64 n) => (float[A] y) {
        zero = Constant <value_int = 0> ()
        any = Greater (n, zero)
        y = If (any) <
            then_branch = yes () => (float[B] t) {
                t = Loop (n, "", x)
                <body = turn (int64 i, bool c, float[C] a) => (bool d, float[D] b) {
                    d = Identity (c)
                    b = Concat <axis = 0> (a, x)
                }>
            },
            else_branch = no () => (float[E] e) { e = Neg (x) }>
    }"""
    assert_agrees(parsed(text), *[{"x": normal(2, seed=n), "n": np.array(n)} for n in (2, 0, 3)])


@pytest.mark.parametrize(
    ("op", "gates", "settings"),
    [
        *[("LSTM", 4, ""), ("GRU", 3, ""), ("GRU", 3, ", linear_before_reset = 1"), ("RNN", 1, "")],
        *[("LSTM", 4, ", clip = 0.5"), ("GRU", 3, ", clip = 0.5")],
    ],
)
def test_recurrent_layers_stop_at_each_length(op, gates, settings):
    text = f"""net (float[5, 3, 2] x, int32[3] lengths)
    => (float[5, 2, 3, 4] y, float[2, 3, 4] h) {{
        y, h = {op} <hidden_size = 4, direction = "bidirectional"{settings}>
            (x, w, r, b, lengths, first)
    }}"""
    weights = {
        "w": normal(2, 4 * gates, 2),
        "r": normal(2, 4 * gates, 4),
        "b": normal(2, 8 * gates),
        "first": normal(2, 3, 4),
    }
    feeds = [{"x": normal(5, 3, 2), "lengths": np.int32(n)} for n in ([5, 2, 1], [3, 0, 5])]
    assert_agrees(parsed(text, **weights), *feeds)


def test_an_integer_product_is_exact_and_takes_its_bytes_as_they_are():
    text = """net (uint8[2, 3, 40] a, uint8 za) => (int32[2, 3, 5] y) {
        y = MatMulInteger (a, b, za, zb)
    }"""
    random = np.random.default_rng(0)
    a, b = random.integers(0, 256, (2, 3, 40), "uint8"), random.integers(-128, 128, (40, 5), "int8")
    model, feed = gingham.onnx.load(parsed(text, b=b, zb=b[0])), {"a": a, "za": np.uint8(200)}
    np.testing.assert_array_equal(model.run(feed)[0], (a - np.int32(200)) @ (b - b[0].astype(int)))
    assert any(isinstance(node.op, ops.QuantizedDot) for node in graph_of(model, feed).nodes)


def test_random_numbers_are_new_in_each_run():
    text = (
        "net (float[N] x) => (float[N] y) { n = RandomNormalLike <scale = 3.0> (x) y = Add (x, n) }"
    )
    model, feed = gingham.onnx.load(parsed(text)), {"x": np.full(4000, 10, "float32")}
    (first,), (second,) = model.run(feed), model.run(feed)
    assert (first != second).any()
    np.testing.assert_allclose([first.mean(), first.std()], [10, 3], atol=0.5)
    with pytest.raises(gingham.TracingError, match="draw its numbers once"):
        gingham.jit(model.run)(feed)


def test_a_model_is_a_function_inside_jit_and_grad():
    model, oracle, x = gingham.onnx.load(CONVOLUTIONS), session(CONVOLUTIONS), normal(1, 3, 6, 6)

    def loss(x):
        return (model.run({"x": x})[0] ** 2).sum()

    def expected(x):
        return (oracle.run(None, {"x": x})[0].astype("float64") ** 2).sum()

    np.testing.assert_allclose(gingham.jit(loss)(x), expected(x), rtol=1e-4)
    step = 1e-3 * normal(*x.shape, seed=1)
    slope = (expected(x + step) - expected(x - step)) / 2
    for gradient in (gingham.grad(loss), gingham.jit(gingham.grad(loss))):
        np.testing.assert_allclose((np.asarray(gradient(x)) * step).sum(), slope, rtol=2e-2)


def test_ids_that_jit_has_narrowed_are_taken():
    model, feed = gingham.onnx.load(ATTENTION), tokens(2, 5)
    assert_same([np.asarray(gingham.jit(model.run)(feed)[0])], model.run(feed))


def test_the_standard_interface():
    x = normal(2, 3, 13, 10)
    assert_same(backend.run_model(CONVOLUTIONS, x), session(CONVOLUTIONS).run(None, {"x": x}))
    assert backend.prepare(CONVOLUTIONS).run([x])["y"].shape == (2, 4)
    node = onnx.helper.make_node("Sub", ["a", "b"], ["c"])
    np.testing.assert_array_equal(backend.run_node(node, [x, 2 * x])[0], -x)
    assert backend.supports_device("CPU")
    assert not backend.supports_device("CUDA:0")
    assert not backend.is_compatible(parsed("net (float[2, 2] x) => (float y) { y = Det (x) }"))


def test_keras_is_not_imported(tmp_path):
    onnx.save(parsed("net (float[2] x) => (float[2] y) { y = Neg (x) }"), tmp_path / "m.onnx")
    program = """import sys, gingham
print(gingham.onnx.load(sys.argv[1]).run({"x": [1, 2]})[0], "keras" in sys.modules)"""
    printed = subprocess.check_output(
        [sys.executable, "-c", program, tmp_path / "m.onnx"], text=True
    )
    assert printed.strip() == "[-1. -2.] False"


@pytest.mark.parametrize(
    ("pads", "expected"),
    [([-1, 1], [2, 3, 0]), ([-4, 2], [0]), ([3, -5], [0]), ([2, -3], [0, 0])],
)
def test_a_negative_pad_may_cut_into_the_other_ends_padding(pads, expected):
    node = onnx.helper.make_node("Pad", ["x", "pads"], ["y"])
    (found,) = backend.run_node(node, [np.float32([1, 2, 3]), np.int64(pads)])
    assert found.tolist() == expected


@pytest.mark.full
@pytest.mark.parametrize("name", ["squeezenet", "shufflenet", "inception_v1"])
def test_the_light_models_with_random_weights(name):
    """As they come, each weight is one number repeated, which would hide a wrong layout."""
    model = onnx.load(Path(onnx.__file__).parent / f"backend/test/data/light/light_{name}.onnx")
    graph, model.ir_version = model.graph, 7
    stored = {each.name: onnx.numpy_helper.to_array(each) for each in graph.initializer}
    for node in [node for node in graph.node if node.op_type == "ConstantOfShape"]:
        shape = stored[node.input[0]].tolist()
        values = normal(*shape) * float(np.prod(shape[1:])) ** -0.5
        values = values if shape[1:] else 0.5 + abs(values) / 2
        graph.initializer.append(onnx.numpy_helper.from_array(values, node.output[0]))
        graph.node.remove(node)
    (image,) = gingham.onnx.load(model).inputs
    assert_agrees(model, {image.name: normal(*image.shape)})


@pytest.mark.full
@pytest.mark.parametrize(
    "choice",
    [["--device", "numpy"], ["--device", "llvm_cpu", "--only", "conv|pool|scatter|top_k|loop"]],
    ids=["all", "compiled"],
)
def test_the_node_tests_of_the_standard(choice):
    runner = Path(__file__).parents[2] / "benchmarks/onnx_node_tests.py"
    done = subprocess.run([sys.executable, runner, *choice], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
