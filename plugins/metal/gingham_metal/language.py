"""The Metal Shading Language, version 2.3.

A kernel's first buffer holds longs: the number of its groups, and then its arguments.
"""

from __future__ import annotations

import struct

from gingham.plugin.gpu import C_TYPES, CRenderer, Dispatch, Turns
from gingham.plugin.kernel import Kernel, Matrix
from gingham.plugin.kernel import statements as ir

LONG_BYTES = 8
WIDEST_SIMD_GROUP = 64  # AMD's.
INLINE = "static inline __attribute__((always_inline))"
IN_GROUPS = (
    "uint own_group [[threadgroup_position_in_grid]], uint own [[thread_position_in_threadgroup]]"
)

_ELEMENTS = {"float16": "half", "float32": "float"}
_PRECISE = "atan2 cos exp fabs floor fma fmod log pow rint sin sqrt tanh"

# Fitted to within 2 units of the last place, with the lowest power first.
_ERF_OVER_X = (  # Below 1, in powers of x^2.
    (1.1283791, -0.37612626, 0.11283594, -0.026854211, 5.1890872e-3, -8.0168643e-4, 7.875875e-5)
)
_LOG_OF_ERFC = (  # From 1 to 4, where erf has rounded to 1, in powers of x - 1.
    (-1.8496056, -2.6389644, -0.84314126, -0.04142086, 9.76861e-3, -1.743267e-3, 1.654037e-4)
)


def _polynomial(variable: str, coefficients: tuple[float, ...]) -> str:
    text = f"{coefficients[-1]}f"
    for coefficient in coefficients[-2::-1]:
        text = f"precise::fma({text}, {variable}, {coefficient}f)"
    return text


_PREAMBLE = f"""\
#pragma METAL fp contract(off)
#include <metal_stdlib>
using namespace metal;

{INLINE} float unpack_float16(ushort bits) {{
  return float(as_type<half>(bits));
}}

{INLINE} ushort pack_float16(float value) {{
  return as_type<ushort>(half(value));
}}

{INLINE} float error_function(float x) {{
  float size = precise::fabs(x), square = x * x;
  if (size < 1.0f) return x * {_polynomial("square", _ERF_OVER_X)};
  float beyond = size > 4.0f ? 3.0f : size - 1.0f;
  float value = 1.0f - precise::exp({_polynomial("beyond", _LOG_OF_ERFC)});
  return x < 0.0f ? -value : value;
}}
"""


def packed_parameters(dispatch: Dispatch) -> bytes:
    values = [argument.value for argument in dispatch.arguments]
    return struct.pack(f"={1 + len(values)}q", dispatch.groups, *values)


def with_turns(parameters: bytes, turns: Turns) -> bytes:
    packed = struct.pack(f"={len(turns)}q", *turns)
    return parameters[:LONG_BYTES] + packed + parameters[LONG_BYTES + len(packed) :]


def head(kernel: Kernel, name: str, positions: str, start: str, own_buffers: str = "") -> str:
    """Buffers without an attribute take the slots in order."""
    buffers = "".join(f"device uchar* b{number}, " for number in range(len(kernel.written)))
    arguments = "".join(
        f"\n  {C_TYPES[each.name.dtype]} {each.name.operands[0]} = parameters[{number}];"
        for number, each in enumerate(kernel.arguments, 1)
    )
    return (
        f"kernel void {name}({own_buffers}constant long* parameters, {buffers}\n"
        f"    {positions}) {{\n  {start}{arguments}"
    )


def group_limit(threads: int) -> str:
    """This has the compiler leave registers for so many threads, and plan for no more."""
    return f"[[max_total_threads_per_threadgroup({threads})]]\n"


def _head(kernel: Kernel, name: str) -> str:
    start = "int group = own_group, thread_number = own;"
    # A pipeline's limit may be rounded down to whole SIMD groups.
    return group_limit(max(kernel.threads, WIDEST_SIMD_GROUP)) + head(
        kernel, name, IN_GROUPS, start
    )


class MslRenderer(CRenderer):
    """The IR's matrices are SIMD-group matrices. MSL does not say which lane has which element."""

    def simple(self, statement: ir.Statement) -> str:
        match statement:
            case ir.MakeMatrix(matrix, (value,)):
                element = _ELEMENTS[matrix.fragment.dtype]
                fill = f"make_filled_simdgroup_matrix<{element}, 8, 8>"
                return f"{self._matrix(matrix)} = {fill}({element}({self.value(value)}));"
            case ir.LoadMatrix(matrix, source, stride, is_transposed):
                place = self._place(matrix, source, stride)
                layout = f"{place}, ulong2(0, 0), {str(is_transposed).lower()}"
                return f"{self._matrix(matrix)}; simdgroup_load({layout});"
            case ir.StoreMatrix(matrix, target, stride):
                return f"simdgroup_store({self._place(matrix, target, stride)});"
            case ir.MultiplyMatrices():
                total, left, right = map(self.value, statement)
                return f"simdgroup_multiply_accumulate({total}, {left}, {right}, {total});"
            case ir.Meet():
                return "simdgroup_barrier(mem_flags::mem_threadgroup);"
        return super().simple(statement)

    def _matrix(self, matrix: Matrix) -> str:
        return f"simdgroup_{_ELEMENTS[matrix.fragment.dtype]}8x8 {self.value(matrix)}"

    def _place(self, matrix: Matrix, address: ir.Address, stride: int) -> str:
        pointer = f"(threadgroup {_ELEMENTS[matrix.fragment.dtype]}*){self.address(address)}"
        return f"{self.value(matrix)}, {pointer}, {stride}"


MSL = MslRenderer(
    preamble=_PREAMBLE,
    head=_head,
    inline=INLINE,
    global_space="device",
    local_space="threadgroup",
    restrict="",
    local_barrier="threadgroup_barrier(mem_flags::mem_threadgroup);",
    full_barrier="threadgroup_barrier(mem_flags::mem_threadgroup | mem_flags::mem_device);",
    vector="{type}({items})",
    bitcast="as_type<{type}>({value})",
    unroll="#pragma unroll {count}",
    repeat="#pragma unroll 1\ndo",
    shuffle="simd_shuffle_xor({value}, ushort({flip}))",
    # It has no `is_nan`, since a pragma that turns fast math off may not reach into the library's.
    functions={name: f"precise::{name}" for name in _PRECISE.split()}
    | {"erf": "error_function", "fast_exp2": "precise::exp2"},
)
