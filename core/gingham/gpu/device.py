"""A GPU as a device: a plugin's driver, with the compiler."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, replace

from gingham.compiler.planning import plan
from gingham.core.devices import Executable, Roles, precision
from gingham.core.ops import Graph
from gingham.errors import DeviceError
from gingham.gpu.passes.looping import is_recurrent
from gingham.gpu.passes.target import GpuTarget
from gingham.gpu.runtime.driver import Driver
from gingham.gpu.runtime.replay import GpuExecutable, GroupTooLarge
from gingham.gpu.sizes import power_below
from gingham.gpu.traits import GpuTraits
from gingham.gpu.tuning import record
from gingham.support.lru import cached_property

# A full and a short batch, or a few sizes, repay kernels of their own. More shapes will not.
_MOST_OWN_BUILDS = 4


class _Builds(Counter[Driver]):
    """How many of one function's graphs each device has compiled."""


@dataclass(eq=False)
class GpuDevice(Driver):
    takes_composites = takes_open_extents = True

    is_tunable = True

    @cached_property
    def tuning(self) -> record.Record:
        return record.load(self)

    def effective_traits(self) -> GpuTraits:
        """Return the traits with what has been measured, and the units that the user allows."""
        traits = record.applied(self.tuning, self.traits)
        if precision() == "tf32":
            traits = replace(traits, matrix_units=traits.matrix_units + traits.tf32_units)
        return traits

    def compile(self, graph: Graph, roles: Roles) -> Executable:
        traits = self.effective_traits()
        builds = roles.notes.of(_Builds)
        builds[self] += 1
        if builds[self] > _MOST_OWN_BUILDS:
            traits = replace(traits, shapes_vary=True)
        while True:
            try:
                target = GpuTarget(self, traits, is_recurrent(graph))
                planned = plan(graph, roles, target)
                return GpuExecutable(self, traits, planned, roles.updated, roles.is_open)
            except GroupTooLarge as refusal:
                if not 0 < refusal.limit < traits.group_size:
                    raise DeviceError(
                        f"{self.name} allows a kernel {refusal.limit} threads, fewer than it needs."
                    ) from None
                traits = replace(traits, group_size=power_below(refusal.limit))
