"""ONNX's operators, as functions of tensors. Importing a family registers it."""

from gingham.onnx.operators import (  # noqa: F401
    activations,
    control,
    convolution,
    detection,
    elementwise,
    host,
    indexing,
    layers,
    microsoft,
    quantization,
    recurrent,
    reductions,
    resampling,
    shapes,
    signals,
)
from gingham.onnx.operators.registry import ValueNeeded, operator_for

EXPANDED = frozenset(
    {"AffineGrid", "BlackmanWindow", "CausalConvWithState", "CenterCropPad", "HammingWindow"}
    | {"GeGLU", "GroupedMatMul", "LogCumSumExp", "Pack", "Unpack"}
    | {"HannWindow", "LinearAttention", "MeanVarianceNormalization"}
    | {"Mish", "NegativeLogLikelihoodLoss", "RotaryEmbedding", "Shrink"}
    | {"SoftmaxCrossEntropyLoss", "SwiGLU", "Swish"}
)
"""The ops that are left to their definitions in the standard, as functions of other ops."""

__all__ = ["EXPANDED", "ValueNeeded", "operator_for"]
