"""The micro-kernel of Apple silicon: 8 by 8 matrices that a SIMD group holds."""

from __future__ import annotations

from dataclasses import dataclass

from gingham.plugin.gpu import Pace, SubgroupMatrices, Tile
from gingham.plugin.kernel import Array, Builder, Variable

_MATRIX = "simdgroup_float8x8"


@dataclass(frozen=True, eq=False)
class SimdgroupMatrices(SubgroupMatrices):
    """Half floats are staged as float32, since all operands of a product have one type."""

    lanes, block_rows, block_columns = 32, 8, 8

    def zero(self, code: Builder) -> Variable:
        total = code.variable(_MATRIX, None, "sum")
        code.intrinsic(f"$0 = {_MATRIX}(0.0f);", total)
        return total

    def load(self, code: Builder, side: int, at: Array, pitch: int, by_rows: bool) -> Variable:
        matrix, flip = code.variable(_MATRIX, None, "factor"), "false" if by_rows else "true"
        code.intrinsic(f"simdgroup_load($0, $1, {pitch}, ulong2(0, 0), {flip});", matrix, at)
        return matrix

    def accumulate(self, code: Builder, total: Variable, left: Variable, right: Variable) -> None:
        code.intrinsic("simdgroup_multiply_accumulate($0, $1, $2, $0);", total, left, right)

    def store(self, code: Builder, total: Variable, at: Array, pitch: int) -> None:
        code.intrinsic(f"simdgroup_store($0, $1, {pitch});", total, at)


SIMDGROUP_MATRICES = SimdgroupMatrices(
    ("float32", "float16", "bfloat16"),
    # Not measured. These are the figures of plain multiply-adds, whose arithmetic units it shares.
    Pace(128, fetched_bytes_per_cycle=52),
    tiles=(
        Tile(64, 64, 16, 2, 2),
        Tile(64, 32, 16, 2, 2),
        Tile(32, 64, 16, 2, 2),
        Tile(128, 16, 16, 4, 1),
        Tile(16, 128, 16, 1, 4),
        Tile(32, 32, 32, 2, 2),
        Tile(16, 16, 64, 1, 1, 4),
    ),
)
