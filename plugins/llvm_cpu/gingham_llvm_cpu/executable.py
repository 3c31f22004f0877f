"""Run a compiled program: one native call, but for the ops that leave generated code."""

from __future__ import annotations

import ctypes
import time
from collections.abc import Callable, Sequence

import numpy as np

from gingham.plugin import Executable, HostDevice, Run, Spec, StepProfile, dtypes, handwritten
from gingham.plugin.compiler import Call, Launch, Plan, Program, profiles
from gingham.plugin.nodes import run_reference
from gingham_llvm_cpu.commands import Commands
from gingham_llvm_cpu.kernels import KernelMaker
from gingham_llvm_cpu.memory import address_of, empty, workspace
from gingham_llvm_cpu.pool import Pool

_BREATH_SECONDS = 0.05  # Ctrl-C then feels instant.
_MOST_TURNS = 4096  # A return costs microseconds, and a program's later loops may be slower.


class Processor(HostDevice):
    """What a program needs of its device: code for its kernels, and threads to run them."""

    maker: KernelMaker
    pool: Pool


def _array_at(address: int, spec: Spec) -> np.ndarray:
    memory = (ctypes.c_char * spec.nbytes).from_address(address)
    return np.ndarray(spec.shape, dtypes.numpy_dtype(spec.dtype), memoryview(memory))


class _Runner:
    def __init__(self, device: Processor, program: Program, pauses: bool = False) -> None:
        self._device, self._program = device, program
        self._commands = Commands(program.steps, device.maker, pauses)
        self._turns = 1

    def bind(
        self, held: Sequence[np.ndarray], on_stop: Callable[[Launch | Call], None] | None = None
    ) -> Run:
        """`held` are the last inputs. The others are given with each run."""
        program, commands, pool = self._program, self._commands, self._device.pool
        first_output = len(program.inputs)
        arena = first_output + len(program.outputs)
        breath, counters, pointers = arena + 1, arena + 2, arena + 2 + commands.deepest
        words = ctypes.c_int64 * (pointers + commands.most_places)
        template = words()
        template[first_output - len(held) : first_output] = [*map(address_of, held)]

        def run(
            arguments: Sequence[np.ndarray], held: Sequence[np.ndarray] = held
        ) -> list[np.ndarray]:
            outputs = [*map(empty, program.outputs)]
            frame = words.from_buffer_copy(template)
            frame[: len(arguments)] = [*map(address_of, arguments)]
            frame[first_output:arena] = [*map(address_of, outputs)]
            tables = [ctypes.addressof(frame) + 8 * start for start in (0, counters, pointers)]
            with (
                workspace(program.arena_bytes) as memory,
                pool.taken(commands.is_parallel) as threads,
            ):
                if (rubbish := self._device.rubbish) is not None:
                    memory.fill(program.arena_bytes, rubbish)
                    for output in outputs:
                        ctypes.memset(address_of(output), rubbish, output.nbytes)
                frame[arena], frame[breath], position = memory.arena.address, self._turns, 0
                since = time.perf_counter()
                while True:
                    stop = pool.execute(
                        commands.address, position, *tables, threads, memory.scratch.address
                    )
                    if stop == commands.end:
                        return outputs
                    step, position = commands.stops[stop]
                    if step is None:
                        frame[breath], since = self._next_breath(since), time.perf_counter()
                    if isinstance(step, Call):
                        self._call(step, frame[pointers : pointers + len(step.places)])
                    if on_stop and step:
                        on_stop(step)

        return run

    def _next_breath(self, since: float) -> int:
        """Return the turns of loops that should pass before Python next hears signals."""
        growth = _BREATH_SECONDS / max(time.perf_counter() - since, _BREATH_SECONDS / 8)
        self._turns = max(1, min(int(self._turns * growth), _MOST_TURNS))
        return self._turns

    def _call(self, step: Call, addresses: list[int]) -> None:
        node, device = step.node, self._device
        arrays = list(map(_array_at, addresses, step.input_specs + step.result_specs))
        inputs, results = arrays[: len(node.inputs)], arrays[len(node.inputs) :]
        kernel = handwritten(device, node)
        if kernel is None and node.op.takes_out:
            node.op.reference(*inputs, out=results)
            return
        values = kernel(device, node, *inputs) if kernel else run_reference(node, inputs)
        for result, value in zip(
            results, values if node.has_several_results else [values], strict=True
        ):
            result[...] = value


class CpuExecutable(Executable):
    def __init__(self, device: Processor, plan: Plan) -> None:
        self._device, self.plan = device, plan
        self._prepare, self._main = _Runner(device, plan.prepare), _Runner(device, plan.main)

    def prepare(self, fixed: Sequence[np.ndarray]) -> Sequence[np.ndarray]:
        return [*fixed, *self._prepare.bind(fixed)([])] if self.plan.prepare.outputs else fixed

    def bind(self, prepared: Sequence[np.ndarray], updated: Sequence[np.ndarray]) -> Run:
        return self._main.bind([*prepared, *updated])

    @property
    def prepared_bytes(self) -> int:
        return self.plan.prepared_bytes

    @property
    def memory_bytes(self) -> int:
        return self.plan.memory_bytes

    def profile(
        self,
        arguments: Sequence[np.ndarray],
        fixed: Sequence[np.ndarray],
        updated: Sequence[np.ndarray],
    ) -> list[StepProfile]:
        stops: list[tuple[Launch | Call, float]] = []
        runner = _Runner(self._device, self.plan.main, pauses=True)
        run = runner.bind(
            [*self.prepare(fixed), *updated], lambda step: stops.append((step, time.perf_counter()))
        )
        run(arguments)
        stops.clear()
        start = time.perf_counter()
        run(arguments)
        ends = [end for _, end in stops]
        return profiles(
            self._device,
            [
                (step, end - begin)
                for (step, end), begin in zip(stops, [start, *ends], strict=False)
            ],
        )
