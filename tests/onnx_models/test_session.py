"""Programs written for ONNX Runtime, pickles, and ops from plugins."""

import pickle

import numpy as np
import onnx
import onnxruntime
import pytest

import gingham
from gingham.core.devices import discovery
from gingham.onnx.operators import registry
from gingham.plugin import hookimpl
from onnx_models.making import assert_same, normal, parsed

TEXT = """net (float[N, 2, ?] x, int64[3] n) => (float[N, 4, L] y, int64[3] m) {
    y = Conv (x, w) m = Add (n, large)
}"""
FEED = {"x": normal(1, 2, 9), "n": np.int64([1, 2, 3])}


def model():
    proto = parsed(TEXT, w=normal(4, 2, 3), large=np.array(2**40))
    proto.producer_name, proto.doc_string = "a test", "Filters."
    onnx.helper.set_model_props(proto, {"labels": "a, b"})
    return proto.SerializeToString()


def test_a_program_moves_by_its_import():
    def program(ort):
        options = ort.SessionOptions()
        options.intra_op_num_threads = 1
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_ALL
        session = ort.InferenceSession(model(), options, providers=["CPUExecutionProvider"])
        ends = [(x.name, x.type, x.shape) for x in (*session.get_inputs(), *session.get_outputs())]
        meta = session.get_modelmeta()
        names = [name for name in dir(meta) if not name.startswith("_")]
        results = session.run(None, FEED) + session.run(output_names=["m"], input_feed=FEED)
        return ends, {name: getattr(meta, name) for name in names}, results

    ours, theirs = program(gingham.onnx), program(onnxruntime)
    assert ours[:2] == theirs[:2]
    assert_same(ours[2], theirs[2])


def test_a_model_that_has_run_pickles():
    session = gingham.onnx.InferenceSession(model())
    expected = session.run(None, FEED)
    assert_same(pickle.loads(pickle.dumps(session)).run(None, FEED), expected, 0)


def test_a_plugin_adds_an_op(monkeypatch):
    class Plugin:
        @hookimpl
        def register_onnx_ops(self, register):
            register("com.example.Scaled", lambda x, *, scale_by=1.0: x * scale_by)

    text = "net (float[2] x) => (float[2] y) {{ y = com.example.Scaled <{} = 3.0> (x) }}"
    with pytest.raises(gingham.onnx.OnnxError, match=r"(?s)com\.example\.Scaled.*A plugin can add"):
        gingham.onnx.load(parsed(text.format("scaleBy")))
    (plugins := discovery.Plugins()).add("example", Plugin())
    monkeypatch.setattr(registry, "plugins", lambda: plugins)
    assert gingham.onnx.load(parsed(text.format("scaleBy"))).run({"x": [1, 2]})[0].tolist() == [
        3,
        6,
    ]
    with pytest.raises(gingham.onnx.OnnxError, match="Scaled with other"):
        gingham.onnx.load(parsed(text.format("other")))
