"""Functions on nodes, for writing decompositions and lowerings, and what ops mean."""

from gingham.core.ops.composites.attention import Operands
from gingham.core.ops.composites.attention_parts import AttentionPart, joined_attention
from gingham.core.ops.composites.fourier import prime_factors, roots_of_unity
from gingham.core.ops.elementwise import cast, select
from gingham.core.ops.graph import run_reference
from gingham.core.ops.indexing import clamp_index
from gingham.core.ops.node import constant, parameter
from gingham.core.ops.random import threefry
from gingham.core.ops.reductions import accumulator, identity
from gingham.core.ops.safe_arithmetic import SafeArithmetic
from gingham.core.ops.views import (
    box,
    broadcast,
    concatenate,
    full,
    move_axis,
    narrow,
    place,
    reshape,
    row_major,
    transpose,
)

__all__ = [
    "AttentionPart",
    "Operands",
    "SafeArithmetic",
    "accumulator",
    "box",
    "broadcast",
    "cast",
    "clamp_index",
    "concatenate",
    "constant",
    "full",
    "identity",
    "joined_attention",
    "move_axis",
    "narrow",
    "parameter",
    "place",
    "prime_factors",
    "reshape",
    "roots_of_unity",
    "row_major",
    "run_reference",
    "select",
    "threefry",
    "transpose",
]
