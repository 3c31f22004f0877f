"""ONNX's operators, as functions of tensors. Importing a family registers it."""

from gingham.onnx.operators import (  # noqa: F401
    control,
    convolution,
    elementwise,
    host,
    indexing,
    layers,
    quantization,
    recurrent,
    reductions,
    resampling,
    shapes,
)
from gingham.onnx.operators.registry import OPERATORS, ValueNeeded

EXPANDED = frozenset(
    {"AffineGrid", "BlackmanWindow", "CausalConvWithState", "CenterCropPad", "HammingWindow"}
    | {"DynamicQuantizeLinear", "HannWindow", "LinearAttention", "MeanVarianceNormalization"}
    | {"Mish", "NegativeLogLikelihoodLoss", "RotaryEmbedding", "Shrink"}
    | {"SoftmaxCrossEntropyLoss", "Softsign", "SwiGLU", "Swish", "ThresholdedRelu"}
)
"""The ops that are left to their definitions in the standard, as functions of other ops."""

__all__ = ["EXPANDED", "OPERATORS", "ValueNeeded"]
