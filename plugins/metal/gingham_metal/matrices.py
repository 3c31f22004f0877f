"""The tiles and the pace of Apple silicon's 8 by 8 matrices, which a SIMD group holds."""

from __future__ import annotations

from dataclasses import replace

from gingham.plugin.gpu import DealtFragments, Fragments, Pace, Tile
from gingham.plugin.kernel import MatrixUnit

UNIT = MatrixUnit(rows=8, columns=8, depth=8, lanes=32)


class SimdgroupMatrices(Fragments):
    """Tuning files know the micro-kernel by this name."""


_FOR_PRODUCTS = SimdgroupMatrices(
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
    unit=UNIT,
    widens=True,
)
_FOR_ATTENTION = DealtFragments(
    _FOR_PRODUCTS.takes,
    _FOR_PRODUCTS.pace,
    tiles=(),
    attention_tiles=(Tile(32, 32, 0, 4, 1), Tile(32, 16, 0, 4, 1), Tile(16, 16, 0, 2, 1)),
    unit=UNIT,
    widens=True,
)

ON_SINGLES: tuple[Fragments, ...] = (_FOR_PRODUCTS, _FOR_ATTENTION)
"""Every factor is widened to float32."""

ON_HALVES: tuple[Fragments, ...] = (
    *[replace(each, takes=("float32", "bfloat16")) for each in ON_SINGLES],
    *[replace(each, takes=("float16",), widens=False) for each in ON_SINGLES],
)
"""float16 factors stay so, in half the memory, and are summed in float32. MSL 2.3 has no bfloat."""
