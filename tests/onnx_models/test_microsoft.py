"""ONNX Runtime's own ops, and files that its tools wrote, beside ONNX Runtime."""

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper
from onnxruntime import quantization

import gingham
from gingham.core import ops
from gingham.core.devices.choice import using
from onnx_models.making import assert_same, normal, parsed, session

X, ROW = normal(2, 5, 16), normal(16)
SCALE, ZERO = np.float32(0.05), np.uint8(120)


def codes(*shape, dtype="uint8", seed=0):
    """Signed ones have seven bits, since ONNX Runtime's sums saturate without VNNI."""
    low, high = (0, 256) if dtype == "uint8" else (-64, 64)
    return np.random.default_rng([seed, *shape]).integers(low, high, shape, dtype)


def case(op, *operands, outputs=1, fed=1, **attributes):
    """The first `fed` operands are inputs, and the rest are stored."""
    names = ["" if x is None else f"x{n}" for n, x in enumerate(operands)]
    given = {name: x for name, x in zip(names, operands, strict=True) if name}
    feed = {name: np.asarray(given.pop(name)) for name in names[:fed] if name}
    results = [f"y{n}" for n in range(outputs)] if isinstance(outputs, int) else outputs
    domain = "" if op[0] == "." else "com.microsoft"
    node = helper.make_node(op.lstrip("."), names, results, domain=domain, **attributes)
    types = {name: helper.np_dtype_to_tensor_dtype(x.dtype) for name, x in feed.items()}
    graph = helper.make_graph(
        [node],
        op,
        [helper.make_tensor_value_info(name, types[name], x.shape) for name, x in feed.items()],
        [onnx.ValueInfoProto(name=name) for name in results if name],
        [numpy_helper.from_array(np.asarray(x), name) for name, x in given.items()],
    )
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    return pytest.param(helper.make_model(graph, opset_imports=opsets, ir_version=10), feed, id=op)


def nbits(bits, depth, zeros=None, groups=None, bias=None):
    blocks = -(-depth // 16)
    stored = codes(40, blocks, 2 * bits), abs(normal(40 * blocks))
    zeros = {None: None, "packed": codes(40, -(-blocks * bits // 8)), "float": normal(40, blocks)}[
        zeros
    ]
    sizes = {"K": depth, "N": 40, "bits": bits, "block_size": 16}
    return case("MatMulNBits", normal(2, 3, depth), *stored, zeros, groups, bias, **sizes)


def grouped(time, past, lasts, total, *more, packed=False, **settings):
    batch = len(lasts)
    parts = [normal(batch, time, 16 * heads, seed=n) for n, heads in enumerate((4, 2, 2))]
    parts = [np.concatenate(parts, 2), None, None] if packed else parts
    caches = [normal(batch, 2, past, 16, seed=n) for n in range(2)]
    given = *parts, *caches, np.int32(lasts), np.int32(total), *more
    heads = {"num_heads": 4, "kv_num_heads": 2}
    return case("GroupQueryAttention", *given, outputs=3, fed=6, **heads, **settings)


ANGLES, QKV = (np.cos(normal(20, 8)), np.sin(normal(20, 8))), (normal(16, 48) / 4, normal(48))
HEADS, PAST = [normal(2, 5, 16, seed=n) for n in range(3)], normal(2, 2, 2, 3, 8)
MASK, IDS = np.int32([[1, 1, 1, 0, 0], [1] * 5]), np.int32([[1, 2, 3, 0, 0], [4, 5, 6, 7, 8]])
IMAGE, BYTES = normal(2, 4, 7, 6), (codes(2, 4, 7, 6), SCALE, ZERO)
REGIONS = np.float32([[0, 0, 5, 6], [1.3, 0.4, 2, 5.5], [-3, -2, 9, 3], [2, 2, 2, 2]])
SUMS = ["y", "", "", "sum"]

FLOATS = [
    case("Gelu", X),
    case("BiasGelu", X, ROW),
    case("FastGelu", X, ROW),
    case("QuickGelu", X, alpha=1.0),
    case("SkipLayerNormalization", X, HEADS[1], ROW, ROW + 1, ROW - 1, outputs=SUMS),
    case("SkipLayerNormalization", X, X[0], ROW, epsilon=0.1),
    case("SkipSimplifiedLayerNormalization", X, HEADS[1], ROW, ROW + 1, outputs=SUMS),
    case(".SimplifiedLayerNormalization", X, ROW, epsilon=0.1),
    case(
        "EmbedLayerNormalization",
        IDS,
        MASK,
        *[normal(n, 16) for n in (9, 7, 2)],
        ROW,
        ROW,
        MASK,
        outputs=3,
    ),
    case("FusedMatMul", X, HEADS[1], alpha=0.3, transB=1),
    case("FusedMatMul", normal(4, 2, 3), normal(4, 2, 5), transA=1, transBatchA=1, transBatchB=1),
    case("FusedGemm", X[0], X[1], ROW[:5], transB=1, activation="LeakyRelu", activation_alpha=0.2),
    case("FusedConv", IMAGE, normal(4, 4, 1, 1), ROW[:4], IMAGE, activation="Relu"),
    case("FusedConv", IMAGE, normal(3, 4, 2, 2), activation="Clip", activation_params=[0.0, 1.0]),
    case("Attention", X, *QKV, MASK, num_heads=2),
    case("Attention", X, *QKV, np.int32([3, 5]), None, normal(1, 2, 5, 5), num_heads=2, scale=0.2),
    case("Attention", X, *QKV, np.int32([4, 5, 1, 0]), num_heads=2, qkv_hidden_sizes=[12, 12, 24]),
    case("Attention", X, *QKV, None, PAST, num_heads=2, unidirectional=1, outputs=2),
    case("MultiHeadAttention", *HEADS, QKV[1], MASK, num_heads=2),
    case(
        "MultiHeadAttention",
        *HEADS,
        None,
        None,
        None,
        *PAST,
        num_heads=2,
        unidirectional=1,
        outputs=3,
    ),
    case("MultiHeadAttention", X, *PAST, num_heads=2),
    case("RotaryEmbedding", normal(2, 5, 32), IDS.astype("int64"), *ANGLES),
    case("RotaryEmbedding", normal(2, 3, 5, 16), np.int64([3]), *ANGLES, interleaved=1),
    case(
        "RotaryEmbedding",
        normal(2, 5, 64),
        np.int64([0]),
        *ANGLES,
        num_heads=2,
        rotary_embedding_dim=16,
    ),
    grouped(5, 0, [4], 5),
    grouped(5, 0, [4, 4], 5, *ANGLES, do_rotary=1, packed=True),
    grouped(1, 6, [6], 7, *ANGLES, do_rotary=1, rotary_interleaved=1),
    grouped(1, 6, [6, 3], 7, *ANGLES, do_rotary=1, local_window_size=3),
    grouped(3, 4, [6], 7, softcap=2.0, scale=0.5),
    grouped(1, 4, [4], 5, None, None, None, normal(1, 4, 1, 5), normal(4)),
    grouped(4, 0, [3], 4, smooth_softmax=1),
    nbits(4, 64),
    nbits(4, 41, "packed", bias=normal(40)),
    nbits(4, 32, "float"),
    nbits(4, 32, None, np.arange(32, dtype="int32") % 2),
    nbits(8, 48, "packed"),
    nbits(2, 64),
    case(
        "GatherBlockQuantized", codes(9, 16), IDS, normal(9, 2), codes(9, 1), block_size=16, fed=0
    ),
    case("DynamicQuantizeMatMul", X, codes(16, 7), abs(normal(7)), codes(7), normal(7)),
    case("MatMulIntegerToFloat", codes(12, 16), codes(16, 7, dtype="int8"), SCALE, SCALE, ZERO),
    case(
        "QAttention",
        codes(2, 5, 16),
        codes(16, 48),
        QKV[1],
        SCALE / 9,
        SCALE / 9,
        MASK,
        ZERO,
        ZERO,
        num_heads=2,
    ),
    case("QGemm", codes(3, 16), SCALE, ZERO, codes(7, 16), abs(normal(7)), codes(7), transB=1),
    case(
        "DynamicQuantizeLSTM",
        *(X, codes(2, 16, 12), codes(2, 3, 12), normal(2, 24), None, None, None, None),
        *[np.float32([0.002, 0.003]), np.uint8([125, 130])] * 2,
        hidden_size=3,
        direction="bidirectional",
        outputs=3,
    ),
    case(
        ".ConvInteger",
        BYTES[0],
        codes(3, 4, 3, 2),
        ZERO,
        np.uint8(9),
        pads=[1, 0, 2, 1],
        strides=[2, 1],
    ),
    case(".ConvInteger", BYTES[0], codes(4, 1, 3, 3), ZERO, np.uint8(9), pads=[1] * 4, group=4),
    case(
        ".RoiAlign", IMAGE, REGIONS, np.int64([0, 1, 1, 0]), output_height=2, output_width=3, fed=3
    ),
    case(".RoiAlign", IMAGE, REGIONS, np.int64([0, 1, 1, 0]), mode="max", sampling_ratio=2, fed=3),
    case(
        ".DeformConv",
        IMAGE,
        normal(6, 2, 2, 2),
        normal(2, 16, 4, 5),
        ROW[:6],
        normal(2, 8, 4, 5),
        group=2,
        offset_group=2,
        strides=[2, 1],
        pads=[1, 0, 0, 0],
    ),
    case(".DFT", normal(2, 12, 1), np.int64(10), onesided=1),
    case(".DFT", normal(2, 24, 2), inverse=1),
    case(".STFT", normal(2, 40, 1), np.int64(5), normal(20)),
]
ROUNDED = [
    case("QLinearAdd", *BYTES, codes(6), SCALE * 2, ZERO, SCALE * 3, ZERO),
    case("QLinearMul", *BYTES, codes(6), SCALE, ZERO, SCALE * 3, ZERO),
    case("QLinearSigmoid", *BYTES, SCALE / 9, np.uint8(0)),
    case("QLinearLeakyRelu", *BYTES, SCALE, ZERO, alpha=0.3),
    case("QLinearSoftmax", *BYTES, np.float32(1 / 256), np.uint8(0), opset=13, axis=1),
    case("QLinearAveragePool", *BYTES, SCALE, ZERO, kernel_shape=[2, 2], channels_last=1),
    case("QLinearGlobalAveragePool", *BYTES, SCALE / 4, ZERO),
    case("QLinearConcat", SCALE * 2, ZERO, *BYTES, *BYTES, axis=1, fed=0),
    case("QLinearWhere", IMAGE > 0, *BYTES, BYTES[0][::-1], SCALE * 2, ZERO, SCALE, ZERO),
    case("QLinearConv", *BYTES, codes(3, 6, 2, 2), SCALE, ZERO, SCALE * 40, ZERO, channels_last=1),
    case(
        "QGemm",
        codes(3, 16),
        SCALE,
        ZERO,
        codes(16, 7),
        SCALE,
        ZERO,
        np.int32([900] * 7),
        SCALE * 40,
        ZERO,
    ),
]


@pytest.mark.parametrize("device", ["numpy", pytest.param("llvm_cpu", marks=pytest.mark.full)])
@pytest.mark.parametrize(("model", "feed"), FLOATS + ROUNDED)
def test_an_op(model, feed, device):
    with using(device):
        found, expected = gingham.onnx.load(model).run(feed), session(model).run(None, feed)
    if expected[0].dtype == "uint8":  # A tie may round either way.
        assert (found[0].dtype, found[0].shape) == (expected[0].dtype, expected[0].shape)
        assert np.abs(found[0].astype(int) - expected[0]).max() <= 1
    else:
        assert_same(found, expected)


@pytest.mark.parametrize("device", ["numpy", "llvm_cpu"])
@pytest.mark.parametrize("seed", range(8))
def test_suppression_of_crowded_boxes(seed, device):
    random = np.random.default_rng(seed)
    boxes = random.integers(0, 12, (2, 150, 4)).astype("float32")
    scores = random.integers(-20, 20, (2, 3, 150)).astype("float32")
    limits = np.int64([seed * 9]), np.float32([seed / 10]), np.float32([seed * 3 - 10])
    model, feed = case(
        ".NonMaxSuppression", boxes, scores, *limits, fed=2, center_point_box=seed % 2
    ).values
    with using(device):
        assert_same(gingham.onnx.load(model).run(feed), session(model).run(None, feed))


def test_two_factors_may_share_a_zero_point():
    text = "net (uint8[9, 16] a) => (int32[9, 7] y) { y = MatMulInteger (a, b, zero, zero) }"
    model, feed = parsed(text, b=codes(16, 7), zero=np.array(ZERO)), {"a": codes(9, 16)}
    assert_same(gingham.onnx.load(model).run(feed), session(model).run(None, feed))


def test_a_transform_of_a_large_prime_length():
    model, feed = case(".DFT", normal(2, 521, 2)).values
    expected = np.fft.fft(feed["x0"] @ np.array([1, 1j])).view("float64").reshape(2, 521, 2)
    assert_same(gingham.onnx.load(model).run(feed), [expected.astype("float32")], 1e-5)


def test_a_real_signal_has_no_imaginary_part_at_either_end_of_its_spectrum():
    model, feed = case(".STFT", normal(2, 400, 1), np.int64(5), normal(20)).values
    ends = gingham.onnx.load(model).run(feed)[0][:, :, [0, -1], 1]
    assert not ends.any()
    assert not np.signbit(ends).any()


def test_the_phase_that_pytorch_exports_is_pytorchs():
    text = """net (float[1, 40, 1] x) => (float[1, F, 11] y) {
        s = STFT (x, step, window) re = Gather <axis = 3> (s, first)
        im = Gather <axis = 3> (s, last)
        q = Div (im, re) a = Atan (q) up = Add (a, pi) down = Sub (a, pi) above = Greater (im, zero)
        turned = Where (above, up, down) behind = Less (re, zero) y = Where (behind, turned, a)
    }"""
    numbers = {"step": 20, "first": 0, "last": 1, "pi": np.float32(np.pi), "zero": np.float32(0)}
    model = parsed(
        text, window=np.ones(20, "float32"), **{k: np.array(n) for k, n in numbers.items()}
    )
    x = np.concatenate([normal(20) - 3, np.zeros(20, "float32")])
    (y,) = gingham.onnx.load(model).run({"x": x.reshape(1, 40, 1)})
    np.testing.assert_allclose(y[0], np.angle(np.fft.rfft(x.reshape(2, 20)) + 0j), atol=1e-4)


class Feeds(quantization.CalibrationDataReader):
    def __init__(self, feed):
        self.feeds = iter([feed])

    def get_next(self):
        return next(self.feeds, None)


@pytest.mark.parametrize(
    "settings",
    [
        {"per_channel": True},
        {
            "activation_type": quantization.QuantType.QUInt8,
            "weight_type": quantization.QuantType.QUInt8,
        },
        {
            "quant_format": quantization.QuantFormat.QOperator,
            "activation_type": quantization.QuantType.QUInt8,
        },
    ],
)
def test_a_statically_quantized_network_multiplies_integers(tmp_path, settings):
    text = """net (float[2, 4, 7, 6] x) => (float[2, 5] y) {
        a = Conv <pads = [1, 1, 1, 1]> (x, wide, bias) b = Relu (a) c = Add (b, x)
        d = MaxPool <kernel_shape = [2, 2]> (c) e = Conv <strides = [2, 2]> (d, narrow)
        f = GlobalAveragePool (e) g = Flatten (f) y = Gemm <transB = 1> (g, last)
    }"""
    weights = {"wide": normal(4, 4, 3, 3), "narrow": normal(8, 4, 1, 1), "last": normal(5, 8)}
    onnx.save(parsed(text, bias=ROW[:4], **weights), tmp_path / "float.onnx")
    path, feed = tmp_path / "bytes.onnx", {"x": IMAGE}
    quantization.quantize_static(
        tmp_path / "float.onnx", path, Feeds(feed), reduce_range=True, **settings
    )
    model = gingham.onnx.load(path)
    assert_same(model.run(feed), session(path).run(None, feed), 0.01)  # Two steps of the output.
    ((traced, _),) = model.traces(feed)
    products = [
        n for n in traced.graph.nodes if isinstance(n.op, ops.Conv | ops.Dot | ops.QuantizedDot)
    ]
    assert [node.dtype for node in products] == ["int32"] * 3


def test_weights_of_four_bits_in_a_file_beside_the_model(tmp_path):
    text = """net (float[3, 32] x) => (float[3, 6] y, float[3, 32] z) {
        w = DequantizeLinear <axis = 0, block_size = 16> (q, scales) y = MatMul (x, w)
        narrow = QuantizeLinear (x, step, zero) z = DequantizeLinear (narrow, step, zero)
    }"""
    int4, stored = (
        helper.tensor_dtype_to_np_dtype(onnx.TensorProto.INT4),
        codes(32, 6, dtype="int8") // 8,
    )
    narrow = {"q": stored.astype(int4), "zero": np.array(2, int4)}
    model, x = parsed(text, scales=normal(2, 6), step=np.float32(0.125), **narrow), normal(3, 32)
    onnx.save(model, tmp_path / "m.onnx", save_as_external_data=True, size_threshold=0)
    expected = x @ (stored * normal(2, 6).repeat(16, 0)), np.round(x * 8).clip(-10, 5) / 8
    assert_same(gingham.onnx.load(tmp_path / "m.onnx").run({"x": x}), expected)
