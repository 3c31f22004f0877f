"""The four kinds of kernel. A real device would write code here, where this one runs NumPy.

An operand is the bytes from its place to the end of its buffer.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from gingham.plugin import DType, Spec, compiler, dtypes, nodes, ops
from gingham.plugin.compiler import Anchored, CompositeKernel, Nest, Scattering


def run(kernel: compiler.Kernel, operands: list[np.ndarray]) -> None:
    if isinstance(kernel, Nest):
        _nest(kernel, operands)
    elif isinstance(kernel, Anchored):
        _nest(kernel.epilogue, operands, _contraction(kernel, operands))
    elif isinstance(kernel, Scattering):
        _scatter(kernel, operands)
    else:
        _softmax(kernel, operands)


def _flat(memory: np.ndarray, dtype: DType) -> np.ndarray:
    whole = len(memory) - len(memory) % dtypes.itemsize(dtype)
    return memory[:whole].view(dtypes.numpy_dtype(dtype))


def dense(memory: np.ndarray, spec: Spec) -> np.ndarray:
    return _flat(memory, spec.dtype)[: spec.size].reshape(spec.shape)


def _positions(extents: Sequence[int], offset: int, strides: Sequence[int]) -> np.ndarray:
    indices = np.indices(extents, sparse=True)
    steps = [index * stride for index, stride in zip(indices, strides, strict=True) if stride]
    return sum(steps, np.full([1] * len(extents), offset))


def _nest(nest: Nest, operands: list[np.ndarray], product: Any = None) -> None:
    """Run each instruction at all indices at once, and the stores last."""
    values: list[Any] = []
    stores = []
    for function, dtype, arguments, at, detail in nest.code:
        given = [values[index] for index in arguments]
        positions: Any = at and _positions(nest.extents, *at)
        if function == "store":
            stores.append((_flat(operands[detail], dtype), sum(given[1:], positions), given[0]))
            value = given[0]
        elif function == "load":
            value = _flat(operands[detail], dtype)[sum(given, positions)]
        elif function == "fold":
            axes = tuple(np.flatnonzero(nest.reduced))
            terms = np.broadcast_to(given[0], nest.extents)
            value = np.expand_dims(ops.Reduce(detail, axes).reference(terms), axes)
        elif function == "product":
            value = product.reshape(nest.extents)
        else:
            value = positions if function == "position" else _apply(function, dtype, detail, given)
        values.append(np.asarray(value, dtype))
    for memory, positions, value in stores:
        positions, value = np.broadcast_arrays(positions, value)
        memory[positions] = value


def _apply(function: str, dtype: DType, detail: Any, given: list[np.ndarray]) -> Any:
    match function:
        case "literal":
            return detail.reference()
        case "fma":
            return given[0] * given[1] + given[2]
        case "pack":
            return dtypes.convert(given[0], detail).view("uint16")
        case "unpack":
            return given[0].view(dtypes.numpy_dtype(detail))
        case "cast" | "bitcast":
            return ops.REGISTRY[function](dtype).reference(*given)
    return ops.REGISTRY[function]().reference(*given)


def _contraction(kernel: Anchored, operands: list[np.ndarray]) -> np.ndarray:
    op = kernel.op

    def matrices(side: int, offset: int, *groups: tuple[compiler.Axis, ...]) -> np.ndarray:
        axes = [axis for group in groups for axis in group]
        extents, strides = [a.extent for a in axes], [(a.left, a.right)[side] for a in axes]
        positions = np.broadcast_to(_positions(extents, offset, strides), extents)
        dtype = kernel.input_dtypes[side]
        found = _flat(operands[side], dtype)[positions].astype(nodes.accumulator(dtype))
        return found.reshape([math.prod(axis.extent for axis in group) for group in groups])

    left = matrices(0, op.left_offset, op.batch, op.rows, op.depth)
    return left @ matrices(1, op.right_offset, op.batch, op.depth, op.columns)


def _scatter(kernel: Scattering, operands: list[np.ndarray]) -> None:
    target = dense(operands[0], Spec((kernel.outer, kernel.rows, kernel.inner), kernel.dtype))
    indices = dense(operands[1], Spec((kernel.count,), kernel.index_dtype))
    updates = dense(operands[2], Spec((kernel.outer, kernel.count, kernel.inner), kernel.dtype))
    target[...] = ops.Scatter(kernel.kind, 1).reference(target, indices, updates)


def _softmax(kernel: CompositeKernel, operands: list[np.ndarray]) -> None:
    (view,), axes = kernel.inputs, kernel.op.axes
    positions = _positions(view.shape, view.offset, view.strides)
    x = np.broadcast_to(_flat(operands[0], view.dtype)[positions], view.shape)
    raised = np.exp(x - x.max(axes, keepdims=True))
    dense(operands[1], kernel.results[0])[...] = raised / raised.sum(axes, keepdims=True)
