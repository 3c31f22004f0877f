"""Write aligned traces as one graph, with a formula wherever they differ."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper

from gingham import ops
from gingham.onnx.export.alignment import Aligned, Row, align, rows_of, size_dependent
from gingham.onnx.export.builder import Builder, Fixed, Symbol, element_type, integers, stored_dtype
from gingham.onnx.export.extents import Extents, NoFormula, Series
from gingham.onnx.export.lowering import ELEMENTWISE
from gingham.onnx.export.native import Native, Pointwise, Spatial
from gingham.onnx.export.sampling import Sampler
from gingham.ops import Graph, Spec
from gingham.ops.graph import run_reference
from gingham.ops.node import Result, parameter
from gingham.tensor.storage import Storage, Stored
from gingham.version import __version__

_END = 2**63 - 1
_MOST_GROWTH = 1024  # Folding may add so many elements. A broadcast or a mask stays a node.


def write_model(
    graphs: Sequence[Graph], sampler: Sampler, opset: int, name: str
) -> tuple[onnx.ModelProto, dict[str, np.ndarray]]:
    """Return a model that lacks the data of its large tensors, and that data by name."""
    writer, declared = _Writer(Builder(opset), sampler.weight_names), sampler.inputs
    inputs = [writer.builder.fresh(each.name) for each in declared]
    outputs = [writer.builder.fresh(each) for each in sampler.output_names]
    for row, each in zip(rows_of([graph.inputs for graph in graphs]), declared, strict=True):
        pairs = zip(_extents_of(row), each.shape or (), strict=True)
        writer.axis_names |= {series: n for series, n in pairs if isinstance(n, str)}
    for symbol, output in zip(writer.write(graphs, inputs), outputs, strict=True):
        writer.builder.add_several("Identity", [symbol], [output])
    graph = helper.make_graph(
        writer.builder.nodes,
        name or "model",
        writer.described(inputs, [graph.inputs for graph in graphs]),
        writer.described(outputs, [graph.outputs for graph in graphs]),
        writer.builder.initializers(),
    )
    opsets = [helper.make_opsetid("", opset)]
    model = helper.make_model(graph, opset_imports=opsets, producer_name="gingham")
    model.producer_version, model.ir_version = __version__, helper.find_min_ir_version_for(opsets)
    return model, writer.builder.arrays


def _extents_of(row: Row) -> list[Series]:
    return list(zip(*[node.shape for node in row], strict=True))


def _common(values: Sequence[Any]) -> Any:
    if any(value != values[0] for value in values):
        raise NoFormula
    return values[0]


class _Writer:
    def __init__(
        self, builder: Builder, weight_names: Mapping[Storage, str], outer: _Writer | None = None
    ) -> None:
        self.builder, self._weight_names = builder, weight_names
        self._extents: Extents = Extents(builder, outer._extents if outer else None)
        self.axis_names: dict[Series, str] = outer.axis_names if outer else {}

    def write(self, graphs: Sequence[Graph], inputs: Sequence[Symbol]) -> list[Symbol]:
        symbols: dict[Row, Any] = {}

        def define(row: Row, symbol: Any) -> None:
            symbols[row] = symbol
            if isinstance(symbol, str):
                self._extents.note(symbol, [node.shape for node in row])

        for row, symbol in zip(rows_of([graph.inputs for graph in graphs]), inputs, strict=True):
            define(row, symbol)
        for item in align(graphs):
            operands, node = [symbols[row] for row in item.inputs], item.nodes[0]
            self.builder.prefix = node.origin
            try:
                define(item.row, _folded(item.nodes, operands) or self._node(item, operands))
            except NoFormula:
                kind = getattr(node.op, "type", node.op.name).replace("stored", "constant")
                raise size_dependent(node, f"one of its ops ({kind}) changes") from None
        return [symbols[row] for row in rows_of([graph.outputs for graph in graphs])]

    def described(self, names: Sequence[str], nodes: Sequence[Sequence[ops.Node]]) -> list[Any]:
        infos = []
        for name, row in zip(names, rows_of(nodes), strict=True):
            shape = [
                s[0] if len(set(s)) == 1 else self.axis_names.setdefault(s, f"{name}_axis{axis}")
                for axis, s in enumerate(_extents_of(row))
            ]
            infos.append(helper.make_tensor_value_info(name, element_type(row[0].dtype), shape))
        return infos

    def _node(self, item: Aligned, operands: list[Any]) -> Any:
        nodes, add, vector = item.nodes, self.builder.add, self._extents.vector
        node, all_ops = nodes[0], [each.op for each in nodes]
        match op := node.op:
            case Stored():
                return self._stored([each.storage for each in all_ops])
            case ops.Constant():
                return self._extents.scalar([each.value for each in all_ops], node.dtype)
            case ops.Iota():
                length = self._extents.scalar([each.length for each in all_ops], "int32")
                return add(
                    "Range", Fixed(np.array(0, "int32")), length, Fixed(np.array(1, "int32"))
                )
            case ops.Reshape():
                return self._reshape(operands[0], _extents_of(item.inputs[0]), _extents_of(nodes))
            case ops.Broadcast():
                old, new = _extents_of(item.inputs[0]), _extents_of(nodes)
                pairs = itertools.zip_longest(old[::-1], new[::-1])
                return add(
                    "Expand", *operands, vector([1 if a == b else b for a, b in pairs][::-1])
                )
            case ops.Slice():
                return self._slice(operands[0], nodes)
            case ops.Pad():
                widths = [[pair[end] for end in (0, 1) for pair in each.widths] for each in all_ops]
                return add("Pad", operands[0], vector(list(zip(*widths, strict=True))), operands[1])
            case Native() | Pointwise():
                return self._native(nodes, operands)
            case ops.Scan():
                return self._scan(all_ops, operands)
            case ops.While():
                return self._while(all_ops, operands)
            case ops.Case():
                branches = rows_of([each.branches for each in all_ops])
                return self._case(branches, operands[0], operands[1:])
        match _common(all_ops):
            case Result():
                return operands[0][op.index]
            case ops.Cast() if stored_dtype(op.dtype) == stored_dtype(node.inputs[0].dtype):
                return self.builder.name_of(operands[0])
            case ops.Cast():
                return add("Cast", *operands, to=element_type(op.dtype))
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

    def _stored(self, storages: list[Storage]) -> Symbol:
        first, arrays = storages[0], [storage.array() for storage in storages]
        if all(s is first or _are_equal(s, first) for s in storages):
            return Fixed(arrays[0], self._weight_names.get(first, "constant"))
        if all(array.size and (array == array.flat[0]).all() for array in arrays):
            fill = self._extents.scalar(
                [array.flat[0].item() for array in arrays], first.spec.dtype
            )
            shape = list(zip(*[array.shape for array in arrays], strict=True))
            return self.builder.add("Expand", fill, self._extents.vector(shape))
        if arrays[0].dtype.kind == "f" or _common([array.shape for array in arrays])[1:]:
            raise NoFormula
        sizes = self._extents.vector(list(zip(*[a.ravel().tolist() for a in arrays], strict=True)))
        return self.builder.add("Cast", sizes, to=element_type(first.spec.dtype))

    def _reshape(self, x: Symbol, old: list[Series], new: list[Series]) -> Symbol:
        if not all(map(min, new)):  # Then 0 must mean itself.
            return self.builder.add("Reshape", x, self._extents.vector(new), allowzero=1)
        varying = [axis for axis, series in enumerate(new) if len(set(series)) > 1]
        kept = [axis for axis in varying if old[axis : axis + 1] == [new[axis]]]
        changed = [axis for axis in varying if axis not in kept]
        for inferred in changed or [
            len(new)
        ]:  # Any one of them may be left to follow from the size.
            shape = [0 if a in kept else -1 if a == inferred else s for a, s in enumerate(new)]
            try:
                return self.builder.add("Reshape", x, self._extents.vector(shape))
            except NoFormula:
                continue
        raise NoFormula

    def _slice(self, x: Symbol, nodes: Row) -> Symbol:
        bounds = []
        for axis in range(nodes[0].rank):
            wholes = [range(node.inputs[0].shape[axis]) for node in nodes]
            picks = [
                range(n.op.starts[axis], _END * n.op.steps[axis], n.op.steps[axis])[: n.shape[axis]]
                for n in nodes
            ]
            if picks != wholes:
                step = _common([pick.step for pick in picks if len(pick) > 1] or [1])
                bounds.append((*_bounds(wholes, picks, step), axis, step))
        if not bounds:
            return x
        return self.builder.add("Slice", x, *map(self._extents.vector, zip(*bounds, strict=True)))

    def _native(self, nodes: Row, operands: list[Symbol]) -> Symbol:
        op = nodes[0].op
        attributes = dict(_common([(each.op.type, each.op.attributes) for each in nodes])[1])
        if isinstance(op, Spatial) and op.padding:
            if all(each.op.padding == op.padding for each in nodes):
                attributes["pads"] = [pair[end] for end in (0, 1) for pair in op.padding]
            elif all(each.op.is_same for each in nodes) and op.type != "ConvTranspose":
                attributes["auto_pad"] = "SAME_UPPER"
            else:
                raise NoFormula
        if op.type == "Resize":
            operands = [*operands, "", "", self._extents.vector(_extents_of(nodes))]
        if op.type == "TopK":  # Its count is an input, and its second output has the positions.
            operands = [*operands, self._extents.vector(_extents_of(nodes)[-1:])]
            return self.builder.add_several("TopK", operands, 2, **attributes)[1]
        return self.builder.add(op.type, *operands, **attributes)

    def _subgraph(
        self, graphs: Sequence[Graph], captured: Sequence[Symbol], is_counted: bool = False
    ) -> onnx.GraphProto:
        """Write a body whose last inputs are the outer graph's own values.

        If it `is_counted`, it takes the number of the turn first, as the body of a Loop does.
        """
        inner = _Writer(Builder(self.builder.opset, self.builder), self._weight_names, self)
        count = len(graphs[0].inputs) - len(captured)
        names = [inner.builder.fresh("body_input") for _ in range(count)]
        results = [
            inner.builder.add("Identity", x) for x in inner.write(graphs, [*names, *captured])
        ]
        inputs = inner.described(names, [graph.inputs[:count] for graph in graphs])
        if is_counted:
            turn = inner.builder.fresh("turn")
            inputs.insert(0, helper.make_tensor_value_info(turn, element_type("int64"), []))
        outputs = inner.described(results, [graph.outputs for graph in graphs])
        return helper.make_graph(inner.builder.nodes, inner.builder.fresh("body"), inputs, outputs)

    def _scan(self, scans: list[ops.Scan], operands: list[Symbol]) -> list[str]:
        op = scans[0]
        _common([(s.carries, s.sequences, s.reverse, len(s.body.outputs)) for s in scans])
        carries, sequences, invariants = op.split(operands)
        bodies, stacks = [each.body for each in scans], len(op.body.outputs) - op.carries
        if not sequences:  # A Scan takes its length from a sequence, so count the turns in one.
            length = self._extents.scalar([each.length for each in scans], "int64")
            sequences = [self.builder.add("Range", integers(0), length, integers(1))]
            bodies = [_with_unused_input(body, op.carries) for body in bodies]
        settings = {"num_scan_inputs": len(sequences), "body": self._subgraph(bodies, invariants)}
        if op.reverse:
            settings["scan_input_directions"] = [1] * len(sequences)
            settings |= {"scan_output_directions": [1] * stacks} if stacks else {}
        return self.builder.add_several(
            "Scan", carries + sequences, op.carries + stacks, **settings
        )

    def _while(self, loops: list[ops.While], operands: list[Symbol]) -> list[Symbol]:
        count = _common([each.carries for each in loops])
        body = self._subgraph([each.body for each in loops], operands[count:], is_counted=True)
        lasts = self.builder.add_several("Loop", ["", *operands[:count]], count - 1, body=body)
        return [Fixed(np.array(False)), *lasts]

    def _case(self, branches: list[Any], index: Symbol, operands: list[Symbol]) -> list[Any]:
        """Choose between the last branch and, in the same way, all those before it."""
        *earlier, last = branches
        if not earlier:
            return self.write(last, operands)
        inner = _Writer(Builder(self.builder.opset, self.builder), self._weight_names, self)
        results = [inner.builder.add("Identity", x) for x in inner._case(earlier, index, operands)]
        outputs = inner.described(results, [graph.outputs for graph in last])
        bodies = {
            "then_branch": self._subgraph(last, operands),
            "else_branch": helper.make_graph(inner.builder.nodes, "earlier", [], outputs),
        }
        is_last = self.builder.add("GreaterOrEqual", index, Fixed(np.array(len(earlier), "int32")))
        return self.builder.add_several("If", [is_last], len(outputs), **bodies)


def _are_equal(one: Storage, other: Storage) -> bool:
    return one.spec == other.spec and one.array().tobytes() == other.array().tobytes()


def _folded(nodes: Row, operands: list[Any]) -> Fixed | None:
    """Compute a node of weights and constants now, unless that would make the file larger."""
    node = nodes[0]
    is_known = all(isinstance(each, Fixed) for each in operands) and not node.has_several_results
    if not is_known or isinstance(node.op, Stored | Native | Pointwise):
        return None
    widens = isinstance(node.op, ops.Cast) and node.spec.nbytes > 2 * node.inputs[0].spec.nbytes
    is_larger = node.size > (0 if widens else sum(x.size for x in node.inputs)) + _MOST_GROWTH
    if is_larger or any(each.op != node.op for each in nodes):
        return None
    largest = max(operands, key=lambda each: each.array.size, default=Fixed(np.empty(0)))
    return Fixed(run_reference(node, [each.array for each in operands]), largest.name)


def _bounds(
    wholes: list[range], picks: list[range], step: int
) -> tuple[Series | int, Series | int]:
    """Return a slice's start and stop: as Python's constants if any do, and else for each trace."""
    sign = 1 if step > 0 else -1
    stops = [pick[-1] + sign if pick else pick.start for pick in picks]
    pairs = list(zip(wholes, picks, stops, strict=True))
    starts = [pick.start - shift for whole, pick, _ in pairs for shift in (0, len(whole))]
    ends = [
        stop + sign * n - shift for w, _, stop in pairs for shift in (0, len(w)) for n in (0, 1)
    ]

    def fits(start: Series | int, stop: Series | int) -> bool:
        firsts, lasts = ([n] * len(picks) if isinstance(n, int) else n for n in (start, stop))
        return [w[a:b:step] for w, a, b in zip(wholes, firsts, lasts, strict=True)] == picks

    firsts: list[Series | int] = [*dict.fromkeys(starts), tuple([pick.start for pick in picks])]
    lasts: list[Series | int] = [sign * _END, *dict.fromkeys(ends), tuple(stops)]
    for start, stop in itertools.product(firsts, lasts):
        if fits(start, stop):
            return start, stop
    raise NoFormula


def _with_unused_input(body: Graph, position: int) -> Graph:
    unused = parameter(Spec((), "int64"))
    return Graph([*body.inputs[:position], unused, *body.inputs[position:]], body.outputs)
