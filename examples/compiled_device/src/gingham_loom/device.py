"""The device, the choices that it makes for the compiler, and the running of a plan's steps."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from gingham import plugin
from gingham.plugin import Spec, compiler, dtypes, nodes, ops
from gingham.plugin.compiler import Branch, Call, Launch, Place, Program, Step
from gingham_loom import kernels


class LoomTarget(compiler.Target):
    def claims(self, kernel: compiler.CompositeKernel) -> bool:
        """All else is declined, and arrives decomposed."""
        return isinstance(kernel.op, ops.Softmax) and kernel.inputs[0].dtype == "float32"


class Loom(plugin.HostDevice):
    takes_composites = True

    def compile(self, graph: plugin.Graph, roles: plugin.Roles) -> plugin.Executable:
        return _Planned(self, compiler.plan(graph, roles, LoomTarget(self)))


@dataclass(frozen=True)
class _Planned(plugin.Executable):
    device: Loom
    plan: compiler.Plan

    def prepare(self, fixed: Sequence[np.ndarray]) -> Sequence[np.ndarray]:
        return [*fixed, *self._run(self.plan.prepare, fixed)]

    def bind(self, prepared: Sequence[np.ndarray], updated: Sequence[np.ndarray]) -> plugin.Run:
        return lambda arguments: self._run(self.plan.main, [*arguments, *prepared, *updated])

    def _run(self, program: Program, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        outputs = [np.empty(shape, dtypes.numpy_dtype(dtype)) for shape, dtype in program.outputs]
        arenas = [np.empty(size, "uint8") for size in program.arenas]
        buffers = [array.reshape(-1).view("uint8") for array in (*inputs, *outputs, *arenas)]
        with np.errstate(all="ignore"):
            self._steps(program.steps, buffers, ())
        return outputs

    def _steps(
        self, steps: Sequence[Step], buffers: list[np.ndarray], turns: tuple[int, ...]
    ) -> None:
        def locate(place: Place) -> np.ndarray:
            moved = sum(step * turn for step, turn in zip(place.steps, turns, strict=False))
            return buffers[place.buffer][place.offset + moved :]

        for step in steps:
            operands = list(map(locate, step.places))
            if isinstance(step, Launch):
                kernels.run(step.kernel, operands)
            elif isinstance(step, Call):
                self._call(step, operands)
            elif isinstance(step, Branch):
                index = kernels.dense(operands[0], Spec((), "int32"))
                self._steps(step.branches[index], buffers, turns)
            elif step.count is not None:
                for turn in range(step.count):
                    self._steps(step.body, buffers, (*turns, turn))
            else:
                while operands[0][0]:
                    self._steps(step.body, buffers, (*turns, 0))

    def _call(self, call: Call, operands: list[np.ndarray]) -> None:
        node, count = call.node, len(call.node.inputs)
        arrays = list(map(kernels.dense, operands, call.input_specs + call.result_specs))
        if kernel := plugin.handwritten(self.device, node):
            values = kernel(self.device, node, *arrays[:count])
        else:
            values = nodes.run_reference(node, arrays[:count])
        values = values if node.has_several_results else [values]
        for result, value in zip(arrays[count:], values, strict=True):
            result[...] = value
