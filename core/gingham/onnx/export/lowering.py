"""Rewrite one trace until each of its ops is one of ONNX's, in a dtype that runtimes have."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial

from gingham.compiler.passes.layout import sink_transposes
from gingham.core import dtypes, ops
from gingham.core.extents import is_open
from gingham.core.ops import Graph, Node, Spec, views
from gingham.core.ops.composites.rows import along
from gingham.core.ops.elementwise import cast, select
from gingham.core.ops.indexing import clamp_index
from gingham.core.ops.node import Parameter, Result, Size, constant
from gingham.core.ops.rewrite import rewrite
from gingham.errors import OnnxError
from gingham.library.resizing import Resize
from gingham.onnx.export.convolutions import convolution, with_bias
from gingham.onnx.export.layers import as_layer
from gingham.onnx.export.native import (
    WIDELY_RUN,
    Native,
    Pointwise,
    Spatial,
    native,
    pointwise,
    take,
    wider,
)
from gingham.tensor.storage import Stored

ELEMENTWISE: dict[type[ops.Op], str] = {
    ops.Abs: "Abs", ops.Add: "Add", ops.And: "And", ops.Ceil: "Ceil", ops.Cos: "Cos",
    ops.Divide: "Div", ops.Equal: "Equal", ops.Erf: "Erf", ops.Exp: "Exp", ops.Floor: "Floor",
    ops.Less: "Less", ops.LessEqual: "LessOrEqual", ops.Log: "Log", ops.Maximum: "Max",
    ops.Minimum: "Min", ops.Multiply: "Mul", ops.Negative: "Neg", ops.Not: "Not", ops.Or: "Or",
    ops.Power: "Pow", ops.Quotient: "Div", ops.Relu: "Relu", ops.Round: "Round",
    ops.Select: "Where", ops.Sigmoid: "Sigmoid", ops.Sin: "Sin", ops.Sqrt: "Sqrt",
    ops.Subtract: "Sub", ops.Tanh: "Tanh", ops.Xor: "Xor",
}  # fmt: skip
_FINAL = (
    *(Native, Pointwise, Result, Size, Stored, ops.Constant, ops.Iota, ops.Cast, ops.CumulativeSum),
    *(ops.Transpose, ops.Broadcast, ops.Slice, ops.Pad, ops.Concatenate),
)
_BITWISE = (ops.And, ops.Or, ops.Xor, ops.Not)


def lower(graph: Graph, opset: int) -> Graph:
    rule = _Lowering(opset)
    return sink_transposes(rewrite(rewrite(graph, rule.layer), rule), Spatial)


def refusal(node: Node, reason: str) -> OnnxError:
    place = f"the layer {node.origin!r}" if node.origin else "the model"
    return OnnxError(f"Cannot export {place} to ONNX: {reason}")


class _Lowering:
    def __init__(self, opset: int) -> None:
        self._opset = opset
        self._done: list[ops.Op] = []  # Loops and branches whose bodies are lowered.
        self._fixed: set[Node] = set()  # What follows from weights and constants alone.

    def layer(self, node: Node) -> Node | list[Node] | None:
        """Give layers ONNX's ops for them, and remove what only wraps other ops."""
        op, inputs = node.op, node.inputs
        is_input = isinstance(op, Parameter | Size) or is_open(node.shape)
        if self._fixed.issuperset(inputs) and not is_input:
            self._fixed.add(node)  # As primitives, the writer computes it.
        elif found := as_layer(node, self._opset):
            return found
        match op:
            case ops.Attention():
                return _attention(node) if self._has_attention(op) else op.at_once(inputs)
            case ops.Normalize() if self._opset >= (17 if op.centred else 23):
                return _normalization(node)
            case ops.Conv():
                return convolution(node)
            case ops.Add() if inputs[1] in self._fixed:
                return with_bias(*inputs)
            case Resize() if not inputs[1:]:
                raise refusal(node, "antialiasing with open axes needs opset_version=18 or more.")
            case ops.TopK():
                return _ranking(node, largest=1)
            case ops.QuantizedDot() if node.dtype == "int32":
                return _integer_product(node)
            case ops.Barrier():
                return list(inputs)
            case ops.Composite() | ops.Remat() | ops.CustomGradient() | ops.StopGradient():
                return op.decompose(*inputs)
        return None

    def _has_attention(self, op: ops.Attention) -> bool:
        """ONNX Runtime gives zeros where a query's whole bias is the lowest float."""
        is_filled = getattr(op, "fill", None) is not None and (op.masked or op.causal)
        return self._opset >= 23 and not (op.dropout or op.soft_cap or op.biased or is_filled)

    def __call__(self, node: Node) -> Node | list[Node] | None:
        op, inputs = node.op, node.inputs
        match op:
            case _ if isinstance(op, _FINAL) or any(op is done for done in self._done):
                return None
            case ops.Scan() | ops.While() | ops.Case():
                self._done.append(op.with_graphs(*[lower(g, self._opset) for g in op.graphs]))
                return self._done[-1](*inputs).results()
            case ops.Reshape():
                source = inputs[0].inputs[0] if isinstance(inputs[0].op, ops.Reshape) else inputs[0]
                is_final = source is inputs[0] and source.shape != node.shape
                return None if is_final else views.reshape(source, node.shape)
            case ops.Elementwise():
                return self._elementwise(node)
            case ops.Reduce():
                return _widely_run(node) if op.axes else inputs[0]
            case ops.Dot():
                return _widely_run(node) or _matrix_product(node)
            case ops.Gather():
                last = inputs[0].shape[op.axis] - 1
                return take(inputs[0], clamp_index(inputs[1], last), op.axis)
            case ops.Windows():
                return take(inputs[0], _window_positions(op, node.shape[op.axis]), op.axis)
            case ops.DynamicSlice():
                return _dynamic_slice(node)
            case ops.DynamicUpdate():
                return _dynamic_update(node)
            case ops.Scatter() if self._opset >= 18 or op.kind == "replace":
                return _widely_run(node, [0, 2]) or _scatter(node)
            case ops.ArgExtreme():
                return _position_of_extreme(node)
            case ops.ArgSort():
                return _ranking(node, largest=0)
        return self._decomposed(node)

    def _decomposed(self, node: Node) -> Node | list[Node]:
        if (parts := node.op.decompose(*node.inputs)) is None:
            specs = ", ".join(str(source.spec) for source in node.inputs)
            raise refusal(node, f"opset {self._opset} has no op for {node.op.name} of {specs}.")
        return parts

    def _elementwise(self, node: Node) -> Node | list[Node] | None:
        op, inputs, dtype = node.op, node.inputs, node.inputs[-1].dtype
        match op:
            case ops.NotEqual():
                return ~inputs[0].equals(inputs[1])
            case ops.Select() if dtype == "bool":
                return (inputs[0] & inputs[1]) | (~inputs[0] & inputs[2])
            case ops.Select():
                return _widely_run(node, [1, 2])
            case ops.Relu() if dtypes.is_integer(dtype):
                return ops.Maximum()(inputs[0], constant(0, dtype))
            case ops.Remainder():
                return native("Mod", node.spec, *inputs, fmod=1)
            case ops.Arctan2():
                return _arctan2(*inputs)
            case ops.ShiftLeft() | ops.ShiftRight():
                return _shift(op, *inputs)
            case ops.Bitcast() if dtypes.is_integer(dtype) and dtypes.is_integer(node.dtype):
                return cast(inputs[0], node.dtype)
            case _ if isinstance(op, _BITWISE) and dtype == "bool":
                return None
            case _ if isinstance(op, _BITWISE) and self._opset >= 18:
                return native(f"Bitwise{ELEMENTWISE[type(op)]}", node.spec, *inputs)
            case _ if type(op) in ELEMENTWISE and not isinstance(op, _BITWISE):
                return _widely_run(node)
        return self._decomposed(node)


def _widely_run(node: Node, positions: Sequence[int] | None = None) -> Node | None:
    """Return the node computed in a wider dtype, unless runtimes have it in its own."""
    inputs, chosen = list(node.inputs), range(len(node.inputs)) if positions is None else positions
    if inputs[chosen[0]].dtype in (*WIDELY_RUN, "uint64", *dtypes.FLOAT8):
        return None
    for position in chosen:
        inputs[position] = cast(inputs[position], wider(inputs[position].dtype))
    return cast(node.op(*inputs), node.dtype)


def _matrix_product(node: Node) -> Node:
    op = node.op
    extents = op.extents(*[source.shape for source in node.inputs])
    batch, rows, columns, depth = op.groups()

    def grouped(x: Node, labels: str, groups: list[str]) -> Node:
        x = views.transpose(x, [labels.index(label) for label in "".join(groups)])
        return views.reshape(x, [math.prod(map(extents.__getitem__, group)) for group in groups])

    leading = [*batch, rows] if batch or not rows else [*rows]
    left = grouped(node.inputs[0], op.left, [*leading, depth])
    right = grouped(node.inputs[1], op.right, [*batch, depth, columns])
    product = native("MatMul", Spec((*left.shape[:-1], right.shape[-1]), node.dtype), left, right)
    order = batch + rows + columns
    unmerged = views.reshape(product, [extents[label] for label in order])
    return views.transpose(unmerged, [order.index(label) for label in op.out])


def _integer_product(node: Node) -> Node:
    """Both factors are unsigned: without VNNI, ONNX Runtime's sums of mixed ones saturate."""
    x, codes = node.inputs
    factors, zeros = [], []
    for each in (x, node.op.weights(x.shape[1], codes)):
        shift = 128 if each.dtype == "int8" else 0
        factors.append(cast(cast(each, "int16") + shift, "uint8") if shift else each)
        zeros.append(constant(shift, "uint8"))
    return native("MatMulInteger", node.spec, *factors, *zeros)


def _attention(node: Node) -> list[Node]:
    op, given = node.op, node.op.named(node.inputs)
    (batch, queries, heads, _), (_, keys, key_heads, _) = given.query.shape, given.key.shape
    mask, is_causal = given.mask, op.causal and not (op.masked or op.has_offset)
    if op.causal and not is_causal:
        last = views.reshape(views.Iota(queries)(), (1, 1, queries, 1))
        earlier = views.Iota(keys)() <= (last + given.offset if op.has_offset else last)
        mask = earlier if mask is None else mask & earlier
    # ONNX Runtime broadcasts a mask over the batch and the heads alone.
    extras = [] if mask is None else [views.broadcast(mask, (*mask.shape[:2], queries, keys))]
    merged = [views.reshape(x, (*x.shape[:2], math.prod(x.shape[2:]))) for x in given[:3]]
    spec = Spec((batch, queries, heads * given.value.shape[3]), given.query.dtype)
    counts = {"q_num_heads": heads, "kv_num_heads": key_heads}
    y = native(
        "Attention", spec, *merged, *extras, is_causal=int(is_causal), scale=op.scale, **counts
    )
    y = views.reshape(y, node.spec[0].shape)
    if mask is not None:  # Runtimes differ on a query that sees no key.
        y = select(views.transpose(along("max", mask, (3,)), (0, 2, 1, 3)), y, 0)
    return [y, *op.at_once(node.inputs)[1:]]


def _normalization(node: Node) -> Node:
    op, (x, *affine) = node.op, node.inputs
    order = [*[axis for axis in range(x.rank) if axis not in op.axes], *op.axes]
    first = x.rank - len(op.axes)
    x, *affine = [
        views.transpose(views.reshape(each, (1,) * (x.rank - each.rank) + each.shape), order)
        for each in node.inputs
    ]
    own = affine[: 1 + op.centred] if all(math.prod(a.shape[:first]) == 1 for a in affine) else []
    row = [
        views.broadcast(views.reshape(each, each.shape[first:]), x.shape[first:]) for each in own
    ]
    type_ = "LayerNormalization" if op.centred else "RMSNormalization"
    settings = {"axis": first - x.rank, "epsilon": op.epsilon}
    y = native(type_, x.spec, x, *row or [views.full(x.shape[first:], 1, x.dtype)], **settings)
    for combine, each in list(zip((Node.__mul__, Node.__add__), affine, strict=False))[len(own) :]:
        y = combine(y, each)
    return views.transpose(y, [order.index(axis) for axis in range(x.rank)])


def _window_positions(op: ops.Windows, count: int) -> Node:
    return (
        views.reshape(views.Iota(count)() * op.stride, (count, 1))
        + views.Iota(op.size)() * op.dilation
    )


def _starts(whole: Node, shape: ops.Shape, starts: Sequence[Node]) -> list[tuple[int, Node]]:
    """Return each axis on which a window is not the whole, and where it starts there."""
    slacks = [extent - count for extent, count in zip(whole.shape, shape, strict=True)]
    return [
        (axis, cast(clamp_index(start, slack), "int32"))
        for axis, (start, slack) in enumerate(zip(starts, slacks, strict=True))
        if slack
    ]


def _dynamic_slice(node: Node) -> Node:
    x, *starts = node.inputs
    for axis, start in _starts(x, node.shape, starts):
        x = take(x, views.Iota(node.shape[axis])() + start, axis)
    return x


def _dynamic_update(node: Node) -> Node:
    x, update, *starts = node.inputs
    inside = constant(True, "bool")
    for axis, start in _starts(x, update.shape, starts):
        own = views.Iota(x.shape[axis])() - start
        clamped = clamp_index(own, update.shape[axis] - 1)
        update = take(update, clamped, axis)
        inside &= views.reshape(own.equals(clamped), views.positions(x.shape, axis).shape)
    return select(inside, update, x)


def _scatter(node: Node) -> Node:
    """An index out of range goes to one more row, which is then dropped."""
    op, (target, indices, updates) = node.op, node.inputs
    extent, rows = target.shape[op.axis], cast(indices, "int64")
    rows = views.reshape(select((rows >= 0) & (rows < extent), rows, extent), (indices.size, 1))
    flat = views.reshape(updates, views.replaced(target.shape, op.axis, indices.size))
    widths = ((0, 1), *[(0, 0)] * (target.rank - 1))
    padded = ops.Pad(widths)(views.move_axis(target, op.axis, 0), constant(0, target.dtype))
    names = {"sum": "add", "prod": "mul", "max": "max", "min": "min"}
    settings = {"reduction": names[op.kind]} if op.kind in names else {}
    result = native(
        "ScatterND", padded.spec, padded, rows, views.move_axis(flat, op.axis, 0), **settings
    )
    return views.move_axis(views.narrow(result, 0, 0, extent), 0, op.axis)


def _position_of_extreme(node: Node) -> Node:
    op, (x,) = node.op, node.inputs
    order = [*[axis for axis in range(x.rank) if axis not in op.axes], *sorted(op.axes)]
    length = math.prod(x.shape[axis] for axis in op.axes)
    rows = cast(views.reshape(views.transpose(x, order), (*node.shape, length)), wider(x.dtype))
    found = native(f"Arg{op.kind.title()}", Spec(node.shape, "int64"), rows, axis=-1, keepdims=0)
    return cast(found, "int32")


def _ranking(node: Node, largest: int) -> Node:
    keys = cast(node.inputs[0], wider(node.inputs[0].dtype))
    return cast(native("TopK", Spec(node.shape, "int64"), keys, largest=largest), "int32")


def _arctan2(y: Node, x: Node) -> Node:
    angle = pointwise("Atan", select(y.equals(0), y, y / x))
    is_left, is_below = ((each < 0) | (1 / each < 0) for each in (x, y))  # As -0.0 is.
    return select(is_left, select(is_below, angle - math.pi, angle + math.pi), angle)


def _shift(op: ops.Op, x: Node, counts: Node) -> Node:
    """BitShift takes unsigned integers, and ONNX Runtime has it for all widths but 16."""
    unsigned = f"uint{8 * dtypes.itemsize(x.dtype)}".replace("16", "32")
    direction = "LEFT" if isinstance(op, ops.ShiftLeft) else "RIGHT"
    shift = partial(native, "BitShift", Spec(op(x, counts).shape, unsigned), direction=direction)

    def shifted(bits: Node) -> Node:
        return cast(shift(cast(bits, unsigned), cast(counts, unsigned)), x.dtype)

    if direction == "LEFT" or x.dtype in dtypes.UNSIGNED:
        return shifted(x)
    return select(x < 0, ~shifted(~x), shifted(x))
