"""Choose the products that read their weights as stored, and lay out their other operands."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from gingham.plugin import Node, Spec, dtypes, nodes, ops
from gingham.plugin.compiler import (
    Anchor,
    Dense,
    MatrixProduct,
    Strided,
    source_and_layout,
    unreshaped,
)
from gingham.plugin.extents import example_of
from gingham.plugin.nodes import cast, clamp_index
from gingham_llvm_cpu.costs import Costs
from gingham_llvm_cpu.ir import ceil_divide
from gingham_llvm_cpu.units import LEFT, Unit, unit_for
from gingham_llvm_cpu.weights import gemv
from gingham_llvm_cpu.weights.formats import Format, Matrix
from gingham_llvm_cpu.weights.strips import strip_width


@dataclass(frozen=True)
class WeightProduct(Anchor):
    """`result[part, row, column]`, from rows of words, the weights, and any scaling.

    The weights begin `offset` bytes into their input. Without a `division`, it is a GEMM on
    `unit`, and `row_words` counts elements.
    """

    format: Format
    matrix: Matrix
    offset: int
    rows: int
    row_words: int
    division: gemv.Division | None
    unit: Unit

    def infer(self, *inputs: Node) -> Spec:
        parts = self.division.parts if self.division else 1
        return Spec((parts, self.rows, self.matrix.columns), self.format.sums)


def lower_dot(node: Node, costs: Costs) -> Node | None:
    """Take a product of few rows and a large matrix."""
    if (product := MatrixProduct.of(node)) is None:
        return None
    _, x, weights = product
    repaid = example_of(weights.spec.nbytes) // costs.least_gemv_bytes
    is_wanted = x.shape[0] <= min(costs.most_gemv_rows, repaid)
    total = _product(x, weights, weights.shape[1], costs) if is_wanted else None
    return None if total is None else product.result(total)


def lower_quantized_dot(node: Node, costs: Costs) -> Node | None:
    op, (x, codes, *scaling) = node.op, node.inputs
    is_exact = x.dtype == "int8"
    if not x.size or any(each.dtype == "float64" for each in node.inputs):
        return None
    if is_exact and (op.packed_axis is not None or codes.dtype != "int8"):
        return None
    if is_exact and x.shape[0] > costs.most_gemv_rows:
        return None  # Its decomposition is a GEMM of bytes.
    dot = unit_for(costs.instructions, "int8", matrices=False) if is_exact else None
    columns = 2 * codes.shape[1] if op.packed_axis == 1 else op.columns
    if op.packed_axis is not None and not scaling:  # The kernels for nibbles need zeros.
        tables = [nodes.full((1, columns), 1, "float32"), nodes.full((1, columns), 0, "int8")]
        scaling = [*tables, nodes.full(x.shape[1:], 0, "int32")]
    elif scaling:
        tables = [_table(table, columns) for table in scaling[:2]]
        scaling = [*tables, clamp_index(scaling[2], scaling[0].shape[0] - 1)]
    total = _product(x, codes, columns, costs, op.packed_axis, scaling, dot)
    if total is None:
        return None
    if dot and dot.bias:
        sums = ops.Reduce("sum", (1,))(cast(x, "int32"))
        total = total - nodes.reshape(sums * dot.bias, (x.shape[0], 1))
    return cast(nodes.box(total, (0, 0), node.shape), node.dtype)


def _table(node: Node, columns: int) -> Node:
    """Lay scales or zeros out by groups. Where that takes a copy, it is made once."""
    node = nodes.place(node, (0, 0), (node.shape[0], columns))
    return Dense()(node) if isinstance(unreshaped(node).op, Strided) else node


def _product(
    x: Node,
    weights: Node,
    columns: int,
    costs: Costs,
    packed_axis: int | None = None,
    scaling: Sequence[Node] = (),
    dot: Unit | None = None,
) -> Node | None:
    """Return the sums, or None if the weights are too narrow or lie in no way that is read."""
    source, (offset, strides) = source_and_layout(weights)
    (rows, depth), itemsize = x.shape, dtypes.itemsize(weights.dtype)
    is_transposed = strides[1] != 1
    tables = tuple([table.dtype for table in scaling[:2]])
    format = Format(weights.dtype, is_transposed, packed_axis, tables, dot)
    step = format.step * format.word
    if is_transposed and (strides[0] != 1 or packed_axis == 1 or depth % step):
        return None
    if columns < strip_width(format, costs.lanes):
        return None
    matrix = Matrix(depth, columns, strides[is_transposed] * itemsize)
    division = gemv.divide(format, matrix, costs) if rows <= costs.most_gemv_rows else None
    step = gemv.SCALED_WINDOW if scaling and division else step
    padded = ceil_divide(depth, step) * step
    unit = unit_for(costs.instructions, "float32" if division else x.dtype)
    if depth % (unit.depths * unit.step):  # The prologue fills no padding.
        unit = unit_for(costs.instructions, "float32")
    x = cast(x, dot.factors[LEFT] if dot else unit.stored[LEFT])
    x = nodes.place(x, (0, 0), (rows, padded))
    scaling = [*scaling[:2], *[nodes.place(groups, (0,), (padded,)) for groups in scaling[2:]]]
    words = padded // format.word
    op = WeightProduct(format, matrix, offset * itemsize, rows, words, division, unit)
    return ops.Reduce("sum", (0,))(op(x, source, *scaling))
