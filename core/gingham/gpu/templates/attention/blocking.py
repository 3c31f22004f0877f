"""Choose the micro-kernel and the blocks of an attention kernel."""

from __future__ import annotations

import functools
from dataclasses import dataclass, replace

from gingham.core import dtypes, ops
from gingham.core.dtypes import DType
from gingham.core.ops import Node, Spec
from gingham.gpu.micro_kernels.base import MicroKernel, Panel, Tile
from gingham.gpu.sizes import ceiling, rounded_up
from gingham.gpu.traits import GpuTraits

_UNIT = 16  # Depths are padded to the step of tensor cores, which every tile's workers divide.
_WIDEST = 256  # The most columns of one product, on any matrix unit.
# A thread holds its scores beside its sums, but no fetched operands as in a GEMM.
_SUMS_PER_ACCUMULATOR = 1.5
STATISTICS = 3  # For each query: the peak, the inverse sum, and the gradient's delta.


@dataclass(frozen=True)
class QueryGradient(ops.AttentionGradient):
    """The first result of `AttentionGradient`."""

    def infer(self, *inputs: Node) -> Spec:
        return inputs[0].spec


@dataclass(frozen=True)
class KeyValueGradient(ops.AttentionGradient):
    """Its other two."""

    def infer(self, *inputs: Node) -> list[Spec]:
        return [inputs[1].spec, inputs[2].spec]


@dataclass(frozen=True)
class Blocking:
    """`tile` has the rows that a group keeps, and the columns that it takes at a time."""

    kind: type[ops.Composite]
    micro_kernel: MicroKernel
    tile: Tile
    dtype: DType
    depth: int  # Of queries and keys, padded.
    value_depth: int

    @property
    def threads(self) -> int:
        return self.tile.workers * self.micro_kernel.lanes

    @property
    def own_panels(self) -> list[Panel]:
        depths = (self.depth,) if self.kind is ops.Attention else (self.depth, self.value_depth)
        return [self.micro_kernel.two_way_panel(self.tile.rows, depth) for depth in depths]

    @property
    def streamed_panels(self) -> list[Panel]:
        depths = self.depth, self.value_depth
        return [self.micro_kernel.two_way_panel(self.tile.columns, depth) for depth in depths]

    @property
    def weights_panel(self) -> Panel:
        """Where the scores go to be multiplied, unless that can be done from registers."""
        panel = self.micro_kernel.two_way_panel(self.tile.rows, self.tile.columns)
        return replace(panel, size=0) if self.micro_kernel.multiplies_registers else panel

    @property
    def scratch_bytes(self) -> int:
        return self.tile.workers * self.micro_kernel.scratch_bytes

    @property
    def sharers(self) -> int:
        """How many neighbouring threads hold one row of scores."""
        return self.tile.across * self.micro_kernel.lanes_across

    def exchange_size(self, traits: GpuTraits) -> int:
        """Return the float32 that threads pass each other in local memory."""
        if self.kind is KeyValueGradient:
            return self.tile.stages * STATISTICS * self.tile.columns
        needs_memory = self.kind is ops.Attention and self.sharers > traits.subgroup_size
        return self.tile.rows * self.sharers if needs_memory else 0

    def fits(self, traits: GpuTraits) -> bool:
        tile, panels = self.tile, [*self.own_panels, self.weights_panel]
        panels += self.streamed_panels * tile.stages
        itemsize = dtypes.itemsize(self.micro_kernel.staged_dtype(self.dtype))
        local_bytes = itemsize * sum(panel.size for panel in panels)
        local_bytes += self.scratch_bytes + 4 * self.exchange_size(traits)
        row = {
            ops.Attention: tile.columns + self.value_depth,
            QueryGradient: 2 * tile.columns + self.depth,
            KeyValueGradient: 2 * tile.columns + self.depth + self.value_depth,
        }[self.kind]
        accumulators = self.micro_kernel.accumulators or traits.accumulators
        return (
            tile.columns <= self.threads <= traits.group_size
            and local_bytes <= traits.local_bytes
            and tile.rows * row <= self.threads * accumulators * _SUMS_PER_ACCUMULATOR
        )

    def padded(self, depth: int) -> int:
        return rounded_up(depth, _UNIT)

    def padded_scores(self, rows: int, columns: int) -> int:
        return rounded_up(rows, self.tile.rows) * rounded_up(columns, self.tile.columns)

    def trimmed(self, columns: int) -> Blocking:
        """Return the blocking with the fewest columns of which as many blocks cover them all."""
        least = rounded_up(ceiling(columns, ceiling(columns, self.tile.columns)), _UNIT)
        return replace(self, tile=self.tile._replace(columns=min(least, self.tile.columns)))


@functools.lru_cache(256)
def candidates(
    kind: type[ops.Composite], dtype: DType, depth: int, value_depth: int, traits: GpuTraits
) -> list[Blocking]:
    """Return the blockings of the first micro-kernel that has any that fit, the best first."""
    depths = rounded_up(depth, _UNIT), rounded_up(value_depth, _UNIT)
    if dtype == "float64" or max(depths) > _WIDEST:
        return []
    for micro_kernel in (*traits.matrix_units, traits.multiply_add):
        tiles = micro_kernel.attention_tiles if dtype in micro_kernel.takes else ()
        stages = 2 if micro_kernel.copier else 1  # Other copies would not overlap the products.
        options = [
            Blocking(kind, micro_kernel, tile._replace(stages=stages), dtype, *depths)
            for tile in tiles
        ]
        if fitting := [each for each in options if each.fits(traits)]:
            return fitting
    return []
