"""The Metal Shading Language, version 2.3.

Every kernel's first buffer is a status word, and its second holds longs: the number of groups, and
then the arguments. The binding picks the size of the groups and never says whether a launch ran, so
kernels report both in `sign_in`.
"""

from dataclasses import replace

from gingham.plugin.gpu import C_TYPES, CRenderer
from gingham.plugin.kernel import Kernel

OWN_BUFFERS = 2

_INLINE = "static inline __attribute__((always_inline))"

# The binding turns fast math on. The pragmas undo that for operators, and `precise::` for calls.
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
#pragma METAL fp math_mode(safe)
#pragma METAL fp contract(off)
#include <metal_stdlib>
using namespace metal;

// Returns whether this group is to work. A rehearsal, of no groups, only reports their size.
// Otherwise the last group counts the launch, unless the groups are not as the kernel was written.
{_INLINE}
bool sign_in(device uint* status, long groups, uint group, uint lane, uint size, uint wanted) {{
  if (groups == 0 && group == 0 && lane == 0) *status = size;
  if (group >= groups || size != wanted) return false;
  if (group == groups - 1 && lane == 0) *status += 1;
  return true;
}}

{_INLINE} float unpack_float16(ushort bits) {{
  return float(as_type<half>(bits));
}}

{_INLINE} ushort pack_float16(float value) {{
  return as_type<ushort>(half(value));
}}

{_INLINE} float error_function(float x) {{
  float size = precise::fabs(x), square = x * x;
  if (size < 1.0f) return x * {_polynomial("square", _ERF_OVER_X)};
  float beyond = size > 4.0f ? 3.0f : size - 1.0f;
  float value = 1.0f - precise::exp({_polynomial("beyond", _LOG_OF_ERFC)});
  return x < 0.0f ? -value : value;
}}
"""


def _signature(kernel: Kernel, name: str, positions: str) -> str:
    """Buffers without an attribute take the slots in order, which is how the binding fills them."""
    buffers = ", ".join(f"device uchar* b{number}" for number in range(len(kernel.written)))
    own = "device uint* status, constant long* parameters"
    return f"kernel void {name}({own}, {buffers},\n    {positions}) {{\n"


def _arguments(kernel: Kernel) -> str:
    return "".join(
        f"\n  {C_TYPES[each.name.dtype]} {each.name.operands[0]} = parameters[{number}];"
        for number, each in enumerate(kernel.arguments, 1)
    )


def _head(kernel: Kernel, name: str) -> str:
    positions = (
        "uint own_group [[threadgroup_position_in_grid]],\n"
        "    uint own [[thread_position_in_threadgroup]], uint size [[threads_per_threadgroup]]"
    )
    return (  # The binding launches the largest groups that a kernel allows.
        f"[[max_total_threads_per_threadgroup({kernel.threads})]]\n"
        + _signature(kernel, name, positions)
        + f"  if (!sign_in(status, parameters[0], own_group, own, size, {kernel.threads}))\n"
        + "    return;\n"
        + "  int group = own_group, thread_number = own;"
        + _arguments(kernel)
    )


def _head_without_groups(kernel: Kernel, name: str) -> str:
    return (
        _signature(kernel, name, "uint own_group [[thread_position_in_grid]]")
        + f"  if (!sign_in(status, parameters[0], own_group, 0, 1, {kernel.threads})) return;\n"
        + "  int group = own_group, thread_number = 0;"
        + _arguments(kernel)
    )


MSL = CRenderer(
    preamble=_PREAMBLE,
    head=_head,
    inline=_INLINE,
    global_space="device",
    local_space="threadgroup",
    restrict="",
    local_barrier="threadgroup_barrier(mem_flags::mem_threadgroup);",
    full_barrier="threadgroup_barrier(mem_flags::mem_threadgroup | mem_flags::mem_device);",
    vector="{type}({items})",
    bitcast="as_type<{type}>({value})",
    unroll="#pragma unroll {count}",
    repeat="#pragma unroll 1\ndo",
    # It has no `is_nan`, since the pragmas may not reach into the library's.
    functions={name: f"precise::{name}" for name in _PRECISE.split()}
    | {"erf": "error_function", "fast_exp2": "precise::exp2"},
)

# Each thread is a group of its own, so this is right whatever groups Metal forms.
MSL_WITHOUT_GROUPS = replace(
    MSL, head=_head_without_groups, local_space="thread", local_barrier="", full_barrier=""
)


def for_groups_of(threads: int) -> CRenderer:
    return MSL_WITHOUT_GROUPS if threads == 1 else MSL
