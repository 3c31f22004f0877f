"""Run a compiled program: one native call, but for the ops that leave generated code."""

from __future__ import annotations

import copy
import ctypes
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from gingham.plugin import Executable, HostDevice, Run, Spec, StepProfile, dtypes, handwritten
from gingham.plugin.compiler import Call, Launch, Plan, Program, profiles
from gingham.plugin.extents import Filler, Sizes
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


class _Held:
    def __init__(self, *arrays: np.ndarray) -> None:
        self.arrays, self.addresses = arrays, [*map(address_of, arrays)]


class _Runner:
    def __init__(
        self, device: Processor, program: Program, pauses: bool = False, is_open: bool = False
    ) -> None:
        self._device, self._inputs = device, len(program.inputs)
        self._commands = Commands(program.steps, device.maker, pauses, is_open)
        self._memory = program.outputs, program.arena_bytes
        self._filled = Filler(self._memory if is_open else None)
        self._turns = 1

    def at(self, sizes: Sizes) -> _Runner:
        sized = copy.copy(self)
        sized._commands, sized._memory = self._commands.at(sizes), self._filled(sizes)
        return sized

    def bind(self, held: _Held, on_stop: Callable[[Launch | Call], None] | None = None) -> Run:
        """`held` are the last inputs. The others are given with each run."""
        (specs, arena_bytes), commands, pool = self._memory, self._commands, self._device.pool
        first_output = self._inputs
        arena = first_output + len(specs)
        breath, counters, pointers = arena + 1, arena + 2, arena + 2 + commands.deepest
        words = ctypes.c_int64 * (pointers + commands.most_places)
        template = words()
        template[first_output - len(held.arrays) : first_output] = [*held.addresses]

        def run(arguments: Sequence[np.ndarray], held: _Held = held) -> list[np.ndarray]:
            outputs = [*map(empty, specs)]
            frame = words.from_buffer_copy(template)
            frame[: len(arguments)] = [*map(address_of, arguments)]
            frame[first_output:arena] = [*map(address_of, outputs)]
            tables = [ctypes.addressof(frame) + 8 * start for start in (0, counters, pointers)]
            with (
                workspace(arena_bytes) as memory,
                pool.taken(commands.is_parallel) as threads,
            ):
                if (rubbish := self._device.rubbish) is not None:
                    memory.fill(arena_bytes, rubbish)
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
    def __init__(self, device: Processor, plan: Plan, is_open: bool = False) -> None:
        self._device, self._plan = device, plan
        self._sizes: Sizes = ()
        self._filled = Filler(plan) if is_open else None
        self._prepare = _Runner(device, plan.prepare)
        self._main = _Runner(device, plan.main, is_open=is_open)

    @property
    def plan(self) -> Plan:
        return self._filled(self._sizes) if self._filled and self._sizes else self._plan

    def at(self, sizes: Sizes) -> CpuExecutable:
        if self._filled is None:
            return self
        sized = copy.copy(self)
        sized._sizes, sized._main = sizes, self._main.at(sizes)
        return sized

    def prepare(self, fixed: Sequence[np.ndarray]) -> Sequence[np.ndarray]:
        has_work = self._plan.prepare.outputs
        return [*fixed, *self._prepare.bind(_Held(*fixed))([])] if has_work else fixed

    def bind(self, prepared: Sequence[np.ndarray], updated: Sequence[np.ndarray]) -> Run:
        return self.binder(prepared, updated)(self)

    def binder(
        self, prepared: Sequence[np.ndarray], updated: Sequence[np.ndarray]
    ) -> Callable[[Any], Run]:
        held = _Held(*prepared, *updated)
        return lambda sized: sized._main.bind(held)

    @property
    def prepared_bytes(self) -> int:
        return self._plan.prepared_bytes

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
        held = _Held(*self.prepare(fixed), *updated)
        run = runner.bind(held, lambda step: stops.append((step, time.perf_counter())))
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
