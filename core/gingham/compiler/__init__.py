"""From a graph to a schedule of fused kernels. A library for device plugins, which may do without.

`plan` runs the `passes`: it lowers (`lowering`), moves invariant work out (`hoisting`), picks the
values that get memory (`materialization`), writes a loop nest for each (`statements`), fuses them
(`fusion`), orders them (`scheduling`) and packs the memory (`memory`).
A plugin gives it a `Target`, and turns the `kernels` of the resulting `program` into its own code.
"""

from gingham.compiler.planning import plan
from gingham.compiler.target import Target

__all__ = ["Target", "plan"]
