"""Small files that ask for much are run in linear time, or refused with the limit."""

import numpy as np
import onnx
import pytest

from gingham.onnx import OnnxError, limits, load
from onnx_models.making import assert_agrees, parsed

X = {"x": np.float32([-2, 2])}


def with_functions(main, *functions, opset=18):
    own = [f'<domain: "own", opset_import: ["" : {opset}, "own" : 1]> {each}' for each in functions]
    head = '<ir_version: 10, opset_import: ["" : 18, "own" : 1]>'
    graph = f"net (float[2] x) => (float[2] y) {{ {main} }}"
    return onnx.parser.parse_model("\n".join([head, graph, *own]))


def doubling(levels):
    twice = [f"F{n + 1} (a) => (c) {{ b = own.F{n} (a) c = own.F{n} (b) }}" for n in range(levels)]
    return with_functions(f"y = own.F{levels} (x)", "F0 (a) => (b) { b = Neg (a) }", *twice)


def nested(levels, last="Neg (x)", count="one", grows=False):
    text = f"y0 = {last}"
    for n in range(levels):
        carried = f"Concat <axis = 0> (v{n}, y{n})" if grows else f"Identity (y{n})"
        text = f"""y{n + 1} = Loop ({count}, c, x) <body = b (int64 i{n}, bool c{n}, float[] v{n})
            => (bool d{n}, float[] w{n}) {{ {text} d{n} = Identity (c{n}) w{n} = {carried} }}>"""
    start = "c = Constant <value = bool {1}> ()" if grows else "s = Size (x) c = Less (s, many)"
    graph = f"net (float[2] x, int64 many) => (float[N] y{levels}) {{ {start} {text} }}"
    return parsed(graph, one=np.array(1), most=np.array(10**9))


def test_a_function_has_its_defaults_and_its_own_opset():
    leak = "Leak <k: float = 0.5> (a) => (b) { b = LeakyRelu <alpha: float = @k> (a) }"
    outer = "Outer <k> (a) => (b) { b = own.Leak <k: float = @k> (a) }"
    for main in ("y = own.Leak (x)", "y = own.Leak <k = 0.25> (x)", "y = own.Outer <k = 3.0> (x)"):
        assert_agrees(with_functions(main, leak, outer), X)
    assert load(with_functions("y = own.Outer (x)", leak, outer)).run(X)[0].tolist() == [-1, 2]
    old = "Old (a) => (c) { b = Unsqueeze <axes = [0]> (a) c = Squeeze <axes = [0]> (b) }"
    assert load(with_functions("y = own.Old (x)", old, opset=11)).run(X)[0].tolist() == [-2, 2]


def test_a_function_with_a_branch_an_absent_input_and_an_unused_output():
    function = """F (a, low, high) => (b, unused) {
        unused = Det (a)
        c = Clip (a, low, high)
        flag = Constant <value = bool {1}> ()
        b = If (flag) <then_branch = t () => (float[2] d) { d = Add (c, a) },
                       else_branch = e () => (float[2] f) { f = Neg (a) }>
    }"""
    main = 'one = Constant <value_float = 1.0> () z = own.F (x, "", one) y = own.F (z, one)'
    assert load(with_functions(main, function)).run(X)[0].tolist() == [-3, 6]


def test_functions_that_double_or_recur():
    assert load(doubling(5)).run(X)[0].tolist() == [-2, 2]
    with pytest.raises(OnnxError, match=r"1,073,741,824 nodes.*50,000"):
        load(doubling(30))
    for model in (doubling(40), with_functions("y = own.F (x)", "F (a) => (b) { b = own.F (a) }")):
        with pytest.raises(OnnxError, match="more than 32 deep"):
            load(model)


def test_deep_nests_of_loops_take_no_exponential_time():
    feed = X | {"many": np.array(9)}
    assert load(nested(24)).run(feed)[0].tolist() == [2, -2]
    assert load(nested(24, grows=True)).run(feed)[0].tolist() == [-2, 2] * 24 + [2, -2]


def test_a_loop_that_is_written_out_has_a_limit(monkeypatch):
    monkeypatch.setattr(limits, "MOST_TURNS", 50)
    with pytest.raises(OnnxError, match=r"up to 50 turns.*the Loop node 'y1'"):
        load(nested(1, count="most", grows=True)).run(X | {"many": np.array(0)})


def test_a_split_has_a_limit():
    text = """net (int64[1] n) => (int64 y) {
        x = ConstantOfShape (n) parts = SplitToSequence (x) y = SequenceLength (parts)
    }"""
    with pytest.raises(OnnxError, match="more than 2,048 tensors"):
        load(parsed(text)).run({"n": [10**9]})


DOUBLED = " ".join(f"a{n + 1} = Concat <axis = 0> (a{n}, a{n})" for n in range(40))


@pytest.mark.parametrize(
    ("nodes", "message"),
    [
        (f"a0 = Neg (x) {DOUBLED} y = ReduceMax (a40)", "Concat node 'a36'.*137,438,953,472"),
        ("y = Range (one, huge, one)", "Range node 'y'.*999,999,999 elements.*33,554,432"),
        ("y = RandomNormal <shape = [1000000000]> ()", "RandomNormal node 'y'.*33,554,432"),
        ('y = Resize (x, "", "", long)', "Resize node 'y'.*33,554,432"),
        ('y = GridSample <mode = "cubic"> (image, grid)', "GridSample node 'y'.*1,048,576 pixels"),
    ],
    ids=["concat", "range", "random", "resize", "grid"],
)
def test_a_node_that_asks_for_too_much_is_named(nodes, message):
    given = {"one": np.float32(1), "huge": np.float32(1e9), "long": np.int64([10**9])}
    given |= {"image": np.ones([1] * 12, "float32"), "grid": np.ones([1] * 11 + [10], "float32")}
    with pytest.raises(OnnxError, match=message):
        load(parsed(f"net (float[2] x) => (float[] y) {{ {nodes} }}", **given)).run(X)


def test_a_sparse_tensor_has_a_limit():
    model = parsed("net (float[2] x) => (float[] y) { y = Add (x, w) }")
    parts = map(onnx.numpy_helper.from_array, (np.float32([1]), np.int64([3])), "wi")
    model.graph.sparse_initializer.append(onnx.helper.make_sparse_tensor(*parts, [10**10, 2]))
    with pytest.raises(OnnxError, match=r"'w' of the Add node.*20,000,000,000 elements"):
        load(model)


def test_the_standards_definitions_have_a_limit(monkeypatch):
    monkeypatch.setattr(limits, "MOST_REPEATED", 5)
    model = parsed(
        "net (float[2] x) => (float[] y) { y = MeanVarianceNormalization <axes = [0]> (x) }"
    )
    with pytest.raises(OnnxError, match=r"MeanVarianceNormalization node 'y'.*more than 5 nodes"):
        load(model).run(X)
