"""Write traces as one graph, which computes each size that is open."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper

from gingham.core import dtypes, ops
from gingham.core.extents import always, formula_of, is_open
from gingham.core.extents.formulas import Formula, least
from gingham.core.ops import Graph, Node, Spec
from gingham.core.ops.graph import run_reference
from gingham.core.ops.node import Result, Size, parameter
from gingham.errors import OnnxError
from gingham.onnx.export.builder import Builder, Fixed, Symbol, element_type, integers, stored_dtype
from gingham.onnx.export.lowering import ELEMENTWISE, lower, refusal
from gingham.onnx.export.native import Native, Pointwise, Spatial
from gingham.onnx.export.paths import Fork
from gingham.onnx.export.sizes import Sizes
from gingham.onnx.export.tracing import Tracer
from gingham.support.version import __version__
from gingham.tensor.storage import Storage, Stored

_END = 2**63 - 1
_MOST_GROWTH = 1024  # Folding may add so many elements. A broadcast or a mask stays a node.


def write_model(
    tree: Graph | Fork, tracer: Tracer, opset: int, name: str
) -> tuple[onnx.ModelProto, dict[str, np.ndarray]]:
    """Return a model that lacks the data of its large tensors, and that data by name."""
    writer, graphs = _Writer(Builder(opset), tracer.weight_names), _leaves(tree)
    writer.axis_names |= {Formula("axis", (n, 1)): each for n, each in enumerate(tracer.axis_names)}
    inputs = list(map(writer.builder.fresh, tracer.input_names))
    outputs = list(map(writer.builder.fresh, tracer.output_names))
    for each, node in zip(inputs, graphs[0].inputs, strict=True):
        writer.sizes.note(each, node.shape)
    for symbol, output in zip(writer.write_tree(tree, inputs), outputs, strict=True):
        writer.builder.add_several("Identity", [symbol], [output])
    graph = helper.make_graph(
        writer.builder.nodes,
        name or "model",
        writer.described(inputs, graphs[0].inputs),
        writer.described(outputs, *[graph.outputs for graph in graphs]),
        writer.builder.initializers(),
    )
    opsets = [helper.make_opsetid("", opset)]
    model = helper.make_model(graph, opset_imports=opsets, producer_name="gingham")
    model.producer_version, model.ir_version = __version__, helper.find_min_ir_version_for(opsets)
    return model, writer.builder.arrays


def _leaves(tree: Graph | Fork | None) -> list[Graph]:
    if not isinstance(tree, Fork):
        return [] if tree is None else [tree]
    graphs = _leaves(tree.same) + _leaves(tree.other)
    if len({tuple([(x.rank, x.dtype) for x in graph.outputs]) for graph in graphs}) > 1:
        raise OnnxError(
            f"Cannot export the model to ONNX with open axes: {tree.guard.place.line} chooses by a "
            "size between outputs of different ranks or dtypes. Give that axis a fixed size."
        )
    return graphs


class _Writer:
    def __init__(
        self, builder: Builder, weight_names: Mapping[Storage, str], outer: _Writer | None = None
    ) -> None:
        self.builder, self._weight_names = builder, weight_names
        self.sizes: Sizes = Sizes(builder, self._scalar, outer.sizes if outer else None)
        self.axis_names: dict[Formula, str] = outer.axis_names if outer else {}
        self._fixed: dict[tuple[Any, ...], Fixed] = outer._fixed if outer else {}

    def write_tree(self, tree: Graph | Fork, inputs: Sequence[Symbol]) -> list[Symbol]:
        if not isinstance(tree, Fork):
            return self.write(tree, inputs)
        add, holds = self.builder.add, self.sizes.holds(tree.guard)
        if tree.other is None:  # An index out of range is the one way in which ONNX can fail.
            self.builder.prefix = "unsupported_size"
            index = add("Cast", add("Not", holds), to=element_type("int64"))
            checked = add("Gather", add("Unsqueeze", inputs[0], integers([0])), index)
            return self.write_tree(tree.same, [checked, *inputs[1:]])
        sides = {
            name: self._branch(
                lambda inner, side=side: inner.write_tree(side, inputs),  # type: ignore[misc]
                *[graph.outputs for graph in _leaves(side)],
            )
            for name, side in (("then_branch", tree.same), ("else_branch", tree.other))
        }
        return [*self.builder.add_several("If", [holds], len(sides["then_branch"].output), **sides)]

    def write(self, graph: Graph, inputs: Sequence[Symbol]) -> list[Symbol]:
        symbols: dict[Node, Any] = dict(zip(graph.inputs, inputs, strict=True))
        for node in graph.nodes:
            operands, self.builder.prefix = [symbols[x] for x in node.inputs], node.origin
            symbols[node] = symbol = self._folded(node, operands) or self._node(node, operands)
            if isinstance(symbol, str):
                self.sizes.note(symbol, node.shape)
        return [symbols[node] for node in graph.outputs]

    def described(self, names: Sequence[str], *choices: Sequence[Node]) -> list[Any]:
        """Each of `choices` has a node for each name."""
        infos = []
        for name, *nodes in zip(names, *choices, strict=True):
            shape = []
            for axis, extents in enumerate(zip(*[node.shape for node in nodes], strict=True)):
                extent, *others = set(map(formula_of, extents))
                own = f"{name}_axis{axis}"
                if not others and type(extent) is Formula:
                    extent = self.axis_names.setdefault(extent, own)
                shape.append(own if others else extent)
            infos.append(helper.make_tensor_value_info(name, element_type(nodes[0].dtype), shape))
        return infos

    def _scalar(self, graph: Graph) -> Symbol:
        return self.write(lower(graph, self.builder.opset), ())[0]

    def _folded(self, node: Node, operands: list[Any]) -> Fixed | None:
        """Compute a node of weights and constants now, unless that would make the file larger."""
        op = node.op
        if isinstance(op, Stored):
            name = self._weight_names.get(op.storage, "constant")
            return self._fixed.setdefault((op,), Fixed(op.storage.array(), name))
        if node.has_several_results or isinstance(op, Size | Native | Pointwise):
            return None
        is_known = all(isinstance(each, Fixed) for each in operands)
        if not is_known or is_open(node.shape, *_numbers_of(op)):
            return None
        widens = isinstance(op, ops.Cast) and node.spec.nbytes > 2 * node.inputs[0].spec.nbytes
        if node.size > (0 if widens else sum(x.size for x in node.inputs)) + _MOST_GROWTH:
            return None
        if (key := (op, *operands)) not in self._fixed:  # Branches share what they both fold.
            largest = max(operands, key=lambda each: each.array.size, default=Fixed(np.empty(0)))
            array = run_reference(node, [each.array for each in operands])
            self._fixed[key] = Fixed(array, largest.name)
        return self._fixed[key]

    def _node(self, node: Node, operands: list[Any]) -> Any:
        add, vector = self.builder.add, self.sizes.vector
        match op := node.op:
            case Size():
                return self.sizes.scalar(op.value.formula, op.dtype)
            case ops.Iota():
                bounds = (0, formula_of(op.length), 1)
                return add("Range", *[self.sizes.scalar(each, "int32") for each in bounds])
            case ops.Reshape():
                return self._reshape(operands[0], node.inputs[0].shape, node.shape)
            case ops.Broadcast():
                pairs = itertools.zip_longest(node.inputs[0].shape[::-1], node.shape[::-1])
                return add(
                    "Expand", *operands, vector([1 if a == b else b for a, b in pairs][::-1])
                )
            case ops.Slice():
                return self._slice(operands[0], node)
            case ops.Pad():
                widths = [pair[end] for end in (0, 1) for pair in op.widths]
                return add("Pad", operands[0], vector(widths), operands[1])
            case Native() | Pointwise():
                return self._native(node, operands)
            case ops.Scan():
                return self._scan(op, operands)
            case ops.While():
                return self._while(op, operands)
            case ops.Case():
                return self._case(op.branches, operands[0], operands[1:])
            case Result():
                return operands[0][op.index]
            case ops.Cast() if stored_dtype(op.dtype) == stored_dtype(node.inputs[0].dtype):
                return self.builder.name_of(operands[0])
            case ops.Cast():
                return self._cast(operands[0], node.inputs[0].dtype, op.dtype)
            case ops.Transpose():
                return add("Transpose", *operands, perm=op.axes)
            case ops.Concatenate():
                return add("Concat", *operands, axis=op.axis)
            case ops.CumulativeSum():
                return add("CumSum", *operands, integers(op.axis))
            case ops.Reduce() if op.kind == "sum" or self.builder.opset >= 18:
                return add(f"Reduce{op.kind.title()}", *operands, integers(op.axes), keepdims=0)
            case ops.Reduce():
                return add(f"Reduce{op.kind.title()}", *operands, axes=op.axes, keepdims=0)
        return add(ELEMENTWISE[type(op)], *operands)

    def _cast(self, x: Symbol, old: dtypes.DType, new: dtypes.DType) -> Symbol:
        """A float saturates as it becomes an integer. What Cast gives out of range is undefined."""
        add, to = self.builder.add, element_type(new)
        if not (dtypes.is_float(old) and dtypes.is_integer(new)):
            return add("Cast", x, to=to)
        wide, limits = "float64" if old == "float64" else "float32", np.iinfo(new)
        x = x if stored_dtype(old) == wide else self._cast(x, old, wide)
        lost = limits.max >> (np.finfo(wide).nmant + 1)  # The low bits that no float holds.
        low, high, zero = (Fixed(np.array(n, wide)) for n in (limits.min, limits.max - lost, 0))
        if dtypes.itemsize(new) >= 4:  # NaN would be the lowest int32, whose low bytes are zero.
            x = add("Where", add("IsNaN", x), zero, x)
        clipped = add("Cast", add("Clip", x, low, high), to=to)
        if not lost:
            return clipped
        is_past = add("Cast", add("Greater", x, high), to=to)
        return add("Add", clipped, add("Mul", is_past, Fixed(np.array(lost, new))))

    def _reshape(self, x: Symbol, old: Sequence[int], new: Sequence[int]) -> Symbol:
        """A 0 keeps an extent, and one may be -1 if the others are never 0."""
        opened = [axis for axis, n in enumerate(new) if is_open([n])]
        changed = [axis for axis in opened if tuple(old[axis : axis + 1]) != (new[axis],)]
        shape = [0 if axis in opened and axis not in changed else n for axis, n in enumerate(new)]
        empty = [axis for axis, n in enumerate(new) if least(formula_of(n)) < 1]
        inferred = next((axis for axis in changed if set(empty) <= {axis}), None)
        if inferred is not None:
            shape[inferred] = -1
        elif any(axis in changed or axis not in opened for axis in empty):
            settings = {"allowzero": 1} if self.builder.opset >= 14 else {}
            return self.builder.add("Reshape", x, self.sizes.vector(new), **settings)
        return self.builder.add("Reshape", x, self.sizes.vector(shape))

    def _slice(self, x: Symbol, node: Node) -> Symbol:
        bounds, op = [], node.op
        picks = zip(op.starts, op.shape, op.steps, node.inputs[0].shape, strict=True)
        for axis, (start, count, step, extent) in enumerate(picks):
            if (start, count, step) == (0, extent, 1):
                continue
            stop = start + count * step
            if step < 0:  # Counted from the end, since -1 would be the last element.
                start, stop = start - extent, stop - extent
            bounds.append((start, _END if step > 0 and stop == extent else stop, axis, step))
        if not bounds:
            return x
        return self.builder.add("Slice", x, *map(self.sizes.vector, zip(*bounds, strict=True)))

    def _native(self, node: Node, operands: list[Symbol]) -> Symbol:
        op, attributes = node.op, dict(node.op.attributes)
        if is_open(*[x if isinstance(x, tuple) else [x] for x in attributes.values()]):
            raise refusal(node, f"a setting of its {op.type} changes with an open axis. Fix that.")
        if isinstance(op, Spatial) and is_open(*op.padding):
            attributes["auto_pad"] = "SAME_UPPER"
        elif isinstance(op, Spatial) and op.padding:
            attributes["pads"] = [pair[end] for end in (0, 1) for pair in op.padding]
        if op.type == "Resize":
            operands = [*operands, "", "", self.sizes.vector(node.shape)]
        if op.type == "TopK":  # Its count is an input, and its second output has the positions.
            operands = [*operands, self.sizes.vector(node.shape[-1:])]
            return self.builder.add_several("TopK", operands, 2, **attributes)[1]
        made = self.builder.add(op.type, *operands, **attributes)
        is_pool = op.type in ("AveragePool", "MaxPool")
        return self._whole_windows(made, node.shape, attributes["strides"]) if is_pool else made

    def _whole_windows(self, pooled: Symbol, shape: ops.Shape, strides: Sequence[int]) -> Symbol:
        """ONNX Runtime gives a strided pool one window even if the input is shorter than that."""
        axes = [n for n, step in enumerate(strides, 2) if step > 1 and not always(shape[n], 1)]
        bounds = [0] * len(axes), [shape[axis] for axis in axes], axes
        return (
            self.builder.add("Slice", pooled, *map(self.sizes.vector, bounds)) if axes else pooled
        )

    def _branch(
        self, write: Callable[[_Writer], Sequence[Symbol]], *outputs: Sequence[Node]
    ) -> onnx.GraphProto:
        inner = _Writer(Builder(self.builder.opset, self.builder), self._weight_names, self)
        results = [inner.builder.add("Identity", x) for x in write(inner)]
        described = inner.described(results, *outputs)
        return helper.make_graph(inner.builder.nodes, inner.builder.fresh("body"), [], described)

    def _subgraph(self, graph: Graph, captured: Sequence[Symbol]) -> onnx.GraphProto:
        """Write a body whose last inputs are the outer graph's own values."""
        count = len(graph.inputs) - len(captured)
        names = [self.builder.fresh("body_input") for _ in range(count)]
        body = self._branch(lambda inner: inner.write(graph, [*names, *captured]), graph.outputs)
        body.input.extend(self.described(names, graph.inputs[:count]))
        return body

    def _scan(self, op: ops.Scan, operands: list[Symbol]) -> list[str]:
        carries, sequences, invariants = op.split(operands)
        body, stacks = op.body, len(op.body.outputs) - op.carries
        if not sequences:  # A Scan takes its length from a sequence, so count the turns in one.
            length = self.sizes.scalar(formula_of(op.length), "int64")
            sequences = [self.builder.add("Range", integers(0), length, integers(1))]
            body = _with_unused_input(body, op.carries)
        settings = {"num_scan_inputs": len(sequences), "body": self._subgraph(body, invariants)}
        if op.reverse:
            settings["scan_input_directions"] = [1] * len(sequences)
            settings |= {"scan_output_directions": [1] * stacks} if stacks else {}
        return self.builder.add_several(
            "Scan", carries + sequences, op.carries + stacks, **settings
        )

    def _while(self, op: ops.While, operands: list[Symbol]) -> list[Symbol]:
        count = op.carries
        body = self._subgraph(_with_unused_input(op.body, 0), operands[count:])  # For the turn.
        lasts = self.builder.add_several("Loop", ["", *operands[:count]], count - 1, body=body)
        return [Fixed(np.array(False)), *lasts]

    def _case(self, branches: Sequence[Graph], index: Symbol, operands: list[Symbol]) -> list[Any]:
        """Choose between the last branch and, in the same way, all those before it."""
        *earlier, last = branches
        if not earlier:
            return self.write(last, operands)
        bodies = {
            "then_branch": self._subgraph(last, operands),
            "else_branch": self._branch(lambda w: w._case(earlier, index, operands), last.outputs),
        }
        is_last = self.builder.add("GreaterOrEqual", index, Fixed(np.array(len(earlier), "int32")))
        return self.builder.add_several("If", [is_last], len(last.outputs), **bodies)


def _numbers_of(op: ops.Op) -> list[Sequence[int]]:
    """Return the settings that can be open while the result's shape is not."""
    if isinstance(op, ops.Slice):
        return [op.starts, op.steps]
    return [*op.widths] if isinstance(op, ops.Pad) else []


def _with_unused_input(body: Graph, position: int) -> Graph:
    unused = parameter(Spec((), "int64"))
    return Graph([*body.inputs[:position], unused, *body.inputs[position:]], body.outputs)
