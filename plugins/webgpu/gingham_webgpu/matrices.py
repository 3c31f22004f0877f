"""The micro-kernel of cooperative matrices, which multiply float16 and add in float32."""

from __future__ import annotations

from dataclasses import dataclass

from gingham.plugin import DType
from gingham.plugin.gpu import Pace, SubgroupMatrices, Tile
from gingham.plugin.kernel import Array, Builder, Value, Variable

LOCAL_BYTES = 49152
"""WGSL cannot overlay the panels with the sums, so each tile needs room for both, within this."""


@dataclass(frozen=True, eq=False)
class CooperativeMatrices(SubgroupMatrices):
    lanes, block_rows, block_columns = 32, 16, 16

    def _type(self, element: str, role: str) -> str:
        return f"coop_mat{self.block_rows}x{self.block_columns}<{element}, {role}>"

    def staged_dtype(self, dtype: DType) -> DType:
        return "uint16"

    def staged(self, code: Builder, dtype: DType, value: Value) -> Value:
        return value

    def zero(self, code: Builder) -> Variable:
        return code.variable(self._type("f32", "C"), None, "sum")

    def load(self, code: Builder, side: int, at: Array, pitch: int, by_rows: bool) -> Variable:
        matrix = code.variable(self._type("f16", "AB"[side]), None, "factor")
        function = "coopLoadT" if by_rows else "coopLoad"
        code.intrinsic(f"$0 = {function}<{matrix.dtype}>($1, {pitch}u);", matrix, at)
        return matrix

    def accumulate(self, code: Builder, total: Variable, left: Variable, right: Variable) -> None:
        code.intrinsic("$0 = coopMultiplyAdd($1, $2, $0);", total, left, right)

    def store(self, code: Builder, total: Variable, at: Array, pitch: int) -> None:
        code.intrinsic(f"coopStoreT($0, $1, {pitch}u);", total, at)


COOPERATIVE_MATRICES = CooperativeMatrices(
    ("float16",),
    Pace(800),
    tiles=(
        Tile(128, 128, 32, 2, 2, stages=1),
        Tile(128, 64, 32, 2, 2, stages=1),
        Tile(64, 128, 32, 2, 2, stages=1),
        Tile(64, 64, 32, 2, 2),
        Tile(128, 32, 32, 4, 1, stages=1),
        Tile(32, 32, 64, 2, 2),
    ),
)
