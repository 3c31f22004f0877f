"""MSL for a binding that turns fast math on, picks the size of groups, and hides faults.

A kernel has a status word before its other buffers, in which `sign_in` reports to the host.
"""

from dataclasses import replace

from gingham.plugin.gpu import CRenderer
from gingham.plugin.kernel import Kernel
from gingham_metal import language
from gingham_metal.language import IN_GROUPS, INLINE, group_limit, head

_STATUS = "device uint* status, "

# The pragma undoes fast math for operators, as `precise::` does for calls.
_PREAMBLE = f"""\
#pragma METAL fp math_mode(safe)
{language.MSL.preamble}
// Returns whether this group is to work. A rehearsal, of no groups, only reports their size.
// Otherwise the last group counts the launch, unless the groups are not as the kernel was written.
{INLINE}
bool sign_in(device uint* status, long groups, uint group, uint lane, uint size, uint wanted) {{
  if (groups == 0 && group == 0 && lane == 0) *status = size;
  if (group >= groups || size != wanted) return false;
  if (group == groups - 1 && lane == 0) *status += 1;
  return true;
}}
"""


def _head(kernel: Kernel, name: str) -> str:
    """The binding launches the largest groups that a kernel allows."""
    positions = f"{IN_GROUPS}, uint size [[threads_per_threadgroup]]"
    start = (
        f"if (!sign_in(status, parameters[0], own_group, own, size, {kernel.threads})) return;\n"
        "  int group = own_group, thread_number = own;"
    )
    return group_limit(kernel.threads) + head(kernel, name, positions, start, _STATUS)


def _head_without_groups(kernel: Kernel, name: str) -> str:
    start = (
        f"if (!sign_in(status, parameters[0], own_group, 0, 1, {kernel.threads})) return;\n"
        "  int group = own_group, thread_number = 0;"
    )
    return head(kernel, name, "uint own_group [[thread_position_in_grid]]", start, _STATUS)


MSL = replace(language.MSL, preamble=_PREAMBLE, head=_head)

# Each thread is a group of its own, so this is right whatever groups Metal forms.
MSL_WITHOUT_GROUPS = replace(
    MSL, head=_head_without_groups, local_space="thread", local_barrier="", full_barrier=""
)


def for_groups_of(group_size: int) -> CRenderer:
    return MSL_WITHOUT_GROUPS if group_size == 1 else MSL
