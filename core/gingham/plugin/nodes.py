"""Functions on nodes, for writing decompositions and lowerings, and what ops mean."""

from gingham.ops.composites.attention import Operands
from gingham.ops.elementwise import cast, select
from gingham.ops.graph import run_reference
from gingham.ops.indexing import clamp_index
from gingham.ops.node import constant
from gingham.ops.random import threefry
from gingham.ops.reductions import accumulator, identity
from gingham.ops.views import (
    box,
    broadcast,
    concatenate,
    full,
    narrow,
    place,
    reshape,
    row_major,
    transpose,
)

__all__ = [
    "Operands",
    "accumulator",
    "box",
    "broadcast",
    "cast",
    "clamp_index",
    "concatenate",
    "constant",
    "full",
    "identity",
    "narrow",
    "place",
    "reshape",
    "row_major",
    "run_reference",
    "select",
    "threefry",
    "transpose",
]
