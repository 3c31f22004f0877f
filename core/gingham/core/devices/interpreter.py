"""The device that runs each op's NumPy reference: slow, and the oracle for all the others."""

from __future__ import annotations

import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from gingham.core.devices.device import (
    Executable,
    HostDevice,
    Roles,
    Run,
    StepProfile,
    Traits,
    handwritten,
)
from gingham.core.devices.hooks import DeviceRegistrar, hookimpl
from gingham.core.ops import Graph, Node
from gingham.core.ops.graph import run_reference
from gingham.core.ops.pruning import prune
from gingham.errors import OutOfMemoryError


class Interpreter(HostDevice):
    def compile(self, graph: Graph, roles: Roles) -> Executable:
        return _Interpreted(self, prune(graph))

    def compute(self, node: Node, arrays: list[Any]) -> Any:
        """Return the value of one node."""
        kernel = handwritten(self, node)
        return kernel(self, node, *arrays) if kernel else run_reference(node, arrays)


@dataclass(frozen=True)
class _Interpreted(Executable):
    device: Interpreter
    graph: Graph

    def bind(self, prepared: Sequence[np.ndarray], updated: Sequence[np.ndarray]) -> Run:
        def run(arguments: Sequence[np.ndarray]) -> list[np.ndarray]:
            try:
                values = self.graph.evaluate([*arguments, *prepared, *updated], self.device.compute)
                outputs = [self.device.upload(value) for value in values]
            except MemoryError as error:
                largest = max(node.spec.nbytes for node in self.graph.nodes if node.dtype)
                raise OutOfMemoryError.of(largest, self.device.name) from error
            count = len(outputs) - len(updated)
            for buffer, value in zip(updated, outputs[count:], strict=True):
                buffer[...] = value
            return outputs[:count]

        return run

    def profile(
        self,
        arguments: Sequence[np.ndarray],
        fixed: Sequence[np.ndarray],
        updated: Sequence[np.ndarray],
    ) -> list[StepProfile]:
        steps = []

        def timed(node: Node, arrays: list[Any]) -> Any:
            start = time.perf_counter()
            value = self.device.compute(node, arrays)
            source = "hand-written" if handwritten(self.device, node) else "host"
            steps.append(StepProfile(node.op.name, (node,), source, time.perf_counter() - start))
            return value

        self.graph.evaluate([*arguments, *fixed, *updated], timed)
        return steps


@hookimpl
def register_devices(register: DeviceRegistrar) -> None:
    register(Interpreter("numpy", "NumPy reference interpreter (slow)", Traits(gflops=0)))
