"""Describe the steps of a program for people."""

from __future__ import annotations

from collections.abc import Iterable

from gingham.compiler.kernels import Anchored, CompositeKernel, Kernel, Scattering
from gingham.compiler.lowered import Contract
from gingham.compiler.program import Call, Launch
from gingham.core.devices import Device, handwritten
from gingham.core.devices.device import StepProfile


def describe(kernel: Kernel) -> str:
    if isinstance(kernel, Scattering):
        return f"scatter {kernel.count}x{kernel.inner}"
    if isinstance(kernel, CompositeKernel):
        return f"{kernel.op.name} " + "x".join(map(str, kernel.inputs[0].shape))
    if isinstance(kernel, Anchored):
        if isinstance(kernel.op, Contract):
            return "contraction " + "x".join(str(size) for size in kernel.op.sizes if size > 1)
        return f"{kernel.op.name} " + "x".join(map(str, kernel.epilogue.extents))
    kind = "row" if len(kernel.phases) > 1 else "reduce" if kernel.phases else "map"
    return f"{kind} " + "x".join(map(str, kernel.extents))


def profiles(device: Device, timed: Iterable[tuple[Launch | Call, float]]) -> list[StepProfile]:
    """Add up the seconds of each step, which in a loop runs many times."""
    runs: dict[int, tuple[Launch | Call, list[float]]] = {}
    for step, seconds in timed:
        runs.setdefault(id(step), (step, []))[1].append(seconds)
    found = []
    for step, times in runs.values():
        timing = sum(times), len(times)
        if isinstance(step, Launch):
            name = describe(step.kernel)
            is_own = any(handwritten(device, node) for node in step.nodes[:1])
            source = "hand-written" if is_own else "generated"
            found.append(StepProfile(name, step.nodes, source, *timing, step.refusal))
        else:
            where = "hand-written" if handwritten(device, step.node) else "host"
            found.append(StepProfile(step.node.op.name, (step.node,), where, *timing))
    return found
