"""Launch the kernels that plugins write in the IR as part of the program, like generated ones."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NoReturn

from gingham.compiler.kernels import CompositeKernel, View
from gingham.compiler.program import Call, Launch, Step, with_bodies
from gingham.core.devices import Buffer, Device, handwritten
from gingham.core.devices.device import SelectiveKernel
from gingham.core.ops import Node
from gingham.core.ops.views import row_major
from gingham.errors import DeviceError
from gingham.gpu.templates.composites import OwnKernel, Write


@dataclass(frozen=True)
class GpuKernel:
    """A hand-written kernel in the IR. `write(kernel, arrays, traits)` returns its routine."""

    write: Write

    def __call__(self, device: Device, node: Node, *buffers: Buffer) -> NoReturn:
        raise DeviceError(
            f"The kernel for {node.op.name!r} is written in the kernel IR, which {device.name} "
            "does not render. Register it only for families of GPU devices."
        )


def _launches(call: Call, device: Device) -> list[Step]:
    kernel = handwritten(device, call.node)
    kernel = kernel.kernel if isinstance(kernel, SelectiveKernel) else kernel
    if not isinstance(kernel, GpuKernel):
        return [call]
    if not any(spec.nbytes for spec in call.result_specs):
        return []
    views = [View(each.shape, each.dtype, 0, row_major(each.shape)) for each in call.input_specs]
    described: CompositeKernel = OwnKernel(
        call.node.op, tuple(views), tuple(call.result_specs), kernel.write
    )
    return [Launch(described, call.places, (call.node,))]


def with_own_kernels(steps: Sequence[Step], device: Device) -> tuple[Step, ...]:
    changed: list[Step] = []
    for step in steps:
        step = with_bodies(step, with_own_kernels, device)
        changed += _launches(step, device) if isinstance(step, Call) else [step]
    return tuple(changed)
