"""Tensors that remember the integers they stand for, and products of those integers.

A file in the QDQ form wraps each float op in DequantizeLinear and QuantizeLinear. A product that
finds `Quantized` operands multiplies their codes, and the floats are then never made.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from gingham.core import ops
from gingham.library.windows import Patches, Window
from gingham.numerics import arithmetic, arrays
from gingham.numerics.arguments import sliced
from gingham.onnx.elements import constant
from gingham.tensor import Tensor, apply, scalar

BYTES = ("int8", "uint8")
_DEEPEST = 2**31 // 255**2  # Products of bytes that an int32 can sum.
_DEEPEST_IN_FLOAT = 2**24 // 255**2
_FEW_ROWS = 8  # Up to here a product is bound by reading its weights, which `QuantizedDot` suits.


def derived(x: Tensor, key: Hashable, function: Callable[[Any], Any]) -> Tensor:
    """Return `function(x)`, worked out once if `x` is a weight: the compiler would not keep it."""
    if x.traced_by is not None:
        return function(x)
    if key not in (kept := vars(x).setdefault("derived", {})):
        kept[key] = constant(np.ascontiguousarray(function(np.asarray(x))))
    return kept[key]


def _sums(codes: Tensor, axes: tuple[int, ...]) -> Tensor:
    return derived(codes, axes, lambda x: x.sum(axes, keepdims=True).astype("int32"))


def spread(x: Tensor, setting: Tensor, axis: int, block_size: int = 0) -> Tensor:
    """Return a value for the tensor, for each position along `axis`, or for each block along it."""
    if setting.size == 1:
        return setting.reshape(())
    if block_size:
        return sliced(arrays.repeat(setting, block_size, axis), axis, 0, x.shape[axis])
    if setting.ndim == 1:
        return setting.reshape(-1, *[1] * (x.ndim - 1 - axis % x.ndim))
    return setting


@dataclass(frozen=True)
class Quantized:
    """`(codes - zero) * scale`, where the two are one value, or spread along `axis`."""

    codes: Tensor
    scale: Any = None
    zero: Tensor | None = None
    axis: int = 1
    block_size: int = 0

    @staticmethod
    def behind(x: Tensor) -> Quantized | None:
        return vars(x).get("quantized")

    def floats(self, dtype: str) -> Tensor:
        y = (self.centred("float32") * self.setting(self.scale)).astype(dtype)
        vars(y)["quantized"] = self
        return y

    def setting(self, values: Tensor) -> Tensor:
        return spread(self.codes, values, self.axis, self.block_size)

    def centred(self, dtype: str) -> Tensor:
        own = self.unsigned() if "unsigned" in vars(self.codes) else self
        wide = own.codes.astype(dtype)
        return wide - own.offset.astype(dtype) if own.has_offset else wide

    @property
    def offset(self) -> Tensor:
        return scalar(0, "int32") if self.zero is None else self.setting(self.zero).astype("int32")

    @property
    def has_offset(self) -> bool:
        zero = self.zero
        return zero is not None and (zero.traced_by is not None or bool(np.any(np.asarray(zero))))

    def varies_only_along(self, axis: int | None) -> bool:
        """Whether it is of bytes whose scale and zero can be taken out of a sum over the rest."""
        is_one = all(each is None or each.size == 1 for each in (self.scale, self.zero))
        is_along = axis is not None and (self.axis - axis) % self.codes.ndim == 0
        return self.codes.dtype in BYTES and not self.block_size and (is_one or is_along)

    def unsigned(self) -> Quantized:
        """Return the same values by unsigned codes, which x86 multiplies by signed weights."""
        return self._shifted("uint8", 128, vars(self.codes).get("unsigned"))

    def signed(self) -> Quantized:
        return self._shifted("int8", -128, None)

    def _shifted(self, dtype: str, shift: int, codes: Tensor | None) -> Quantized:
        if self.codes.dtype == dtype:
            return self
        codes = (self.codes.astype("int32") + shift).astype(dtype) if codes is None else codes
        zero = scalar(0, "int32") if self.zero is None else self.zero.astype("int32")
        return replace(self, codes=codes, zero=zero + shift)


def as_signed(unsigned: Tensor) -> Tensor:
    """Return `unsigned - 128` as int8. What reads it as codes takes the unsigned ones."""
    signed = (unsigned.astype("int32") - 128).astype("int8")
    vars(signed)["unsigned"] = unsigned
    return signed


def multiplied(a: Quantized, b: Quantized) -> Tensor:
    """Return the exact matrix product of the centred codes, multiplying the bytes as they are."""
    if min(a.codes.ndim, b.codes.ndim) < 2:
        return arithmetic.matmul(a.centred("int32"), b.centred("int32"))
    a = a.signed() if math.prod(a.codes.shape[:-1]) <= _FEW_ROWS else a.unsigned()
    left, right = a.codes.astype("int32"), b.codes.astype("int32")
    sums = arithmetic.matmul(left, right)
    if a.has_offset:
        sums = sums - a.offset * _sums(b.codes, (-2,))
    if b.has_offset:
        sums = sums - (left.sum(-1, keepdims=True) - a.offset * left.shape[-1]) * b.offset
    return sums


def matmul(a: Tensor, b: Tensor, turns_b: bool = False) -> Tensor | None:
    """Return `a @ b` from the integers behind them, if they have such as can be used."""
    left, right = Quantized.behind(a), Quantized.behind(b)
    if right is None or min(a.ndim, b.ndim) < 2 or a.dtype == "float64" or not b.size:
        return None
    if turns_b:
        scale, zero = (x if x is None else x.T for x in (right.scale, right.zero))
        right = Quantized(right.codes.T, scale, zero, 1 - right.axis % 2, right.block_size)
    fits = a.shape[-1] <= _DEEPEST and right.varies_only_along(-1)
    if left and left.varies_only_along(None) and fits:
        factor = left.setting(left.scale).astype("float32") * right.setting(right.scale)
        return (multiplied(left, right).astype("float32") * factor).astype(a.dtype)
    if right.block_size and right.codes.dtype in BYTES and b.ndim == 2 and right.axis % 2 == 0:
        zeros = scalar(0, "int8") if right.zero is None else right.zero
        groups = block_numbers(a.shape[-1], right.block_size)
        return by_blocks(a, right.codes, right.scale, zeros, groups)
    return None


@functools.lru_cache(64)
def block_numbers(depth: int, block_size: int) -> Tensor:
    return constant(np.arange(depth, dtype="int32") // block_size)


def by_blocks(
    x: Tensor, codes: Tensor, scales: Tensor, zeros: Tensor, groups: Tensor, is_packed: bool = False
) -> Tensor:
    """Multiply floats by weights that have a scale and a zero for each group of rows."""
    op = ops.QuantizedDot(codes.shape[1], 0 if is_packed else None)
    rows = x.reshape(math.prod(x.shape[:-1]), x.shape[-1])
    y = apply(op, rows, codes, scales, arithmetic.broadcast_to(zeros, scales.shape), groups)
    return y.reshape(*x.shape[:-1], op.columns)


def can_convolve(x: Quantized | None, kernel: Quantized | None) -> bool:
    if x is None or kernel is None or math.prod(kernel.codes.shape[1:]) > _DEEPEST:
        return False
    return x.varies_only_along(None) and kernel.varies_only_along(0)


def convolved(op: ops.Conv, x: Quantized, kernel: Quantized) -> Tensor:
    """Return the exact sums, with channels last, for centred codes that are laid out as ONNX's."""
    rank, depth = kernel.codes.ndim, math.prod(kernel.codes.shape[1:])
    order = (*range(2, rank), 1, 0)
    if op.groups > 1 or not can_convolve(x, kernel):  # Devices have depthwise kernels for floats.
        dtype = "float32" if op.groups > 1 and depth <= _DEEPEST_IN_FLOAT else "int32"
        centred = arrays.moveaxis(x.centred(dtype), 1, -1), kernel.centred(dtype).transpose(order)
        return apply(replace(op, exact=True), *centred).astype("int32")
    x = x.unsigned()
    codes, weights = arrays.moveaxis(x.codes, 1, -1), kernel.codes.transpose(order).astype("int32")
    if any(map(any, op.padding)):
        codes = apply(ops.Pad(((0, 0), *op.padding, (0, 0))), codes, x.offset.astype("uint8"))
    op, codes = replace(op, padding=((0, 0),) * (rank - 2)), codes.astype("int32")
    sums = apply(op, codes, weights)
    if x.has_offset:
        sums = sums - x.offset * _sums(kernel.codes, tuple(range(1, rank))).flatten()
    if kernel.has_offset:
        window = Window(1, weights.shape[:-2], op.strides, op.dilations, op.padding)
        view = apply(Patches(window), codes.sum(-1, keepdims=True))
        totals = view.sum(window.inner_axes) - x.offset * depth
        sums = sums - totals * kernel.offset.flatten()
    return sums
