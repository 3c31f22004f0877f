"""Choose the products that read their weights as stored, and lay out their other operands."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from gingham.plugin import Node, Spec, dtypes, nodes, ops
from gingham.plugin.compiler import (
    Anchor,
    Dense,
    Strided,
    matrix_view,
    source_and_layout,
    unreshaped,
)
from gingham.plugin.nodes import cast, clamp_index
from gingham_llvm_cpu.costs import Costs
from gingham_llvm_cpu.integer_dots import IntegerDot
from gingham_llvm_cpu.ir import ceil_divide
from gingham_llvm_cpu.weights import gemv
from gingham_llvm_cpu.weights.formats import Format, Matrix
from gingham_llvm_cpu.weights.strips import strip_width


@dataclass(frozen=True)
class WeightProduct(Anchor):
    """`result[part, row, column]`, from rows of words, the weights, and any scaling.

    The weights begin `offset` bytes into their input. Without a `division`, it is a GEMM.
    """

    format: Format
    matrix: Matrix
    offset: int
    rows: int
    row_words: int
    division: gemv.Division | None

    def infer(self, *inputs: Node) -> Spec:
        parts = self.division.parts if self.division else 1
        return Spec((parts, self.rows, self.matrix.columns), self.format.sums)


def lower_dot(node: Node, is_invariant: Callable[[Node], bool], costs: Costs) -> Node | None:
    """Take a product of few rows and a large matrix, and any with half floats for weights."""
    dot, (x, weights) = node.op, node.inputs
    batch, rows, columns, depth = dot.groups()
    if batch or node.dtype not in ("float32", *dtypes.HALVES):
        return None
    extents = dot.extents(x.shape, weights.shape)
    depth = "".join(label for label in dot.right if label in depth)
    height, length = (math.prod(map(extents.__getitem__, group)) for group in (rows, depth))
    matrix = matrix_view(weights, *[list(map(dot.right.index, g)) for g in (depth, columns)])
    if matrix is None:
        return None
    if height <= costs.most_gemv_rows:
        is_wanted = matrix.spec.nbytes >= costs.least_gemv_bytes * height
    else:
        is_wanted = matrix.dtype in dtypes.HALVES and is_invariant(weights)
    if not is_wanted:
        return None
    x = nodes.transpose(x, [dot.left.index(label) for label in rows + depth])
    total = _product(nodes.reshape(x, (height, length)), matrix, matrix.shape[1], costs)
    if total is None:
        return None
    order = rows + columns
    total = nodes.reshape(cast(total, node.dtype), [extents[label] for label in order])
    return nodes.transpose(total, [order.index(label) for label in dot.out])


def lower_quantized_dot(node: Node, dot: IntegerDot, costs: Costs) -> Node | None:
    op, (x, codes, *scaling) = node.op, node.inputs
    is_exact = x.dtype == "int8"
    if not x.size:
        return None
    if is_exact and (op.packed_axis is not None or codes.dtype != "int8"):
        return None
    columns = 2 * codes.shape[1] if op.packed_axis == 1 else op.columns
    if op.packed_axis is not None and not scaling:  # The kernels for nibbles need zeros.
        tables = [nodes.full((1, columns), value, "float32") for value in (1, 0)]
        scaling = [*tables, nodes.full(x.shape[1:], 0, "int32")]
    elif scaling:
        tables = [_table(table, columns) for table in scaling[:2]]
        scaling = [*tables, clamp_index(scaling[2], scaling[0].shape[0] - 1)]
    total = _product(x, codes, columns, costs, op.packed_axis, scaling, dot if is_exact else None)
    if total is None:
        return None
    if is_exact and dot.bias:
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
    dot: IntegerDot | None = None,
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
    x = nodes.place(cast(x, dot.dtype if dot else "float32"), (0, 0), (rows, padded))
    scaling = [*scaling[:2], *[nodes.place(groups, (0,), (padded,)) for groups in scaling[2:]]]
    op = WeightProduct(format, matrix, offset * itemsize, rows, padded // format.word, division)
    return ops.Reduce("sum", (0,))(op(x, source, *scaling))
