"""ONNX models in and out. It never imports Keras."""
