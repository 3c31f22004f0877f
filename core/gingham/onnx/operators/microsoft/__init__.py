"""The ops that ONNX Runtime's optimiser and quantizers write, as its CPU kernels mean them."""

from gingham.onnx.operators.microsoft import attention, fused, quantized  # noqa: F401
