"""The product with a matrix of quantized weights."""

from __future__ import annotations

from dataclasses import dataclass

from gingham.core.dtypes import FLOATS
from gingham.core.ops import views
from gingham.core.ops.composites.base import Composite
from gingham.core.ops.contraction import PRODUCTS_PER_UNIT, Dot
from gingham.core.ops.elementwise import cast
from gingham.core.ops.indexing import Gather
from gingham.core.ops.node import Node, Spec, register_op
from gingham.core.ops.reductions import accumulator
from gingham.errors import ShapeError

BYTES = ("int8", "uint8")


@register_op
@dataclass(frozen=True)
class QuantizedDot(Composite):
    """`x[rows, depth] @ weights[depth, columns]`, from `x, codes[, scales, zeros, groups]`.

    The codes are int8 or uint8. With a `packed_axis`, each holds two neighbours along that axis, of
    four bits and its own signedness, the first in the low bits. The weight at `[k, n]` is its code,
    or `(code - zeros[groups[k], n]) * scales[groups[k], n]`.

    An int8 `x` takes no scales, and gives the exact sums in int32. For a half float, a device may
    leave the weights in float32 instead of rounding them.
    """

    columns: int
    packed_axis: int | None = None

    def infer(self, x: Node, codes: Node, *scaling: Node) -> Spec:
        self.require_dtype(BYTES, codes)
        dtype = self.require_dtype(FLOATS if scaling else ("int8", *FLOATS), x)
        shape = [*x.shape[1:], self.columns]
        if self.packed_axis is not None and x.rank == 2:
            shape[self.packed_axis] = (shape[self.packed_axis] + 1) // 2
        table = (*scaling[0].shape[:1], self.columns) if scaling else ()
        expected = [tuple(shape), table, table, x.shape[1:]][: 4 if scaling else 1]
        if x.rank != 2 or [each.shape for each in (codes, *scaling)] != expected:
            shapes = ", ".join(str(each.shape) for each in (x, codes, *scaling))
            raise ShapeError(f"The shapes {shapes} do not fit {self}.")
        if scaling:
            self.require_dtype(FLOATS, scaling[0])
            self.require_dtype((*BYTES, *FLOATS), scaling[1])
            self.require_dtype(("int32",), scaling[2])
        return Spec((x.shape[0], self.columns), "int32" if dtype == "int8" else dtype)

    def weights(self, depth: int, codes: Node, *scaling: Node) -> Node:
        """Return the weights: as bytes, or if they have scales, in float32 at least."""
        if (axis := self.packed_axis) is not None:
            # A shift that varies, unlike a concatenation, can be part of a GEMM's prologue.
            extent = codes.shape[axis]
            pairs = views.reshape(codes, views.replaced(codes.shape, axis, extent, 1))
            halves = views.positions(views.replaced(codes.shape, axis, extent, 2), axis + 1)
            pairs = (pairs << cast(4 - 4 * halves, codes.dtype)) >> 4
            whole = views.reshape(pairs, views.replaced(codes.shape, axis, 2 * extent))
            codes = views.box(whole, (0, 0), (depth, self.columns))
        if not scaling:
            return codes
        wide = accumulator(scaling[0].dtype)
        scales, zeros = (cast(Gather()(table, scaling[2]), wide) for table in scaling[:2])
        return (cast(codes, wide) - zeros) * scales

    def decompose(self, x: Node, *stored: Node) -> Node:
        dtype = self.infer(x, *stored).dtype
        weights = self.weights(x.shape[1], *stored)
        return Dot("mk", "kn", "mn")(cast(x, dtype), cast(weights, dtype))

    def work(self, result: Node) -> int:
        return max(super().work(result), result.inputs[0].size * self.columns // PRODUCTS_PER_UNIT)
