"""Models in ONNX's text syntax, and ONNX Runtime as their oracle."""

import numpy as np
import onnx
import onnxruntime

import gingham

onnxruntime.set_default_logger_severity(4)


def parsed(text, opset=21, **weights):
    imports = f'"" : {opset}' + ', "com.microsoft" : 1' * ("com.microsoft" in text)
    model = onnx.parser.parse_model(f"<ir_version: 10, opset_import: [{imports}]> {text}")
    model.graph.initializer.extend(onnx.numpy_helper.from_array(a, n) for n, a in weights.items())
    return model


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, "float32")


def session(model):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else str(model)
    return onnxruntime.InferenceSession(source, options)


def assert_same(found, expected, tolerance=1e-4):
    for ours, theirs in zip(found, expected, strict=True):
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
        scale = np.abs(theirs).max(initial=0) if theirs.dtype.kind == "f" else 0
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=tolerance * scale)


def assert_agrees(model, *feeds):
    """Return the loaded model, having compared it with ONNX Runtime on each feed."""
    loaded, oracle = gingham.onnx.load(model), session(model)
    for feed in feeds:
        assert_same(loaded.run(feed), oracle.run(None, feed))
    return loaded
