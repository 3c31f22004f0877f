"""Record a program's dispatches. A bind group is made when its buffers are first seen together."""

from __future__ import annotations

import contextlib
import struct
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate

import numpy as np

from gingham.plugin.gpu import Bound, Buffer, Dispatch, Launcher, Turns
from gingham_webgpu.building import Builder, Built
from gingham_webgpu.gpu import Gpu
from gingham_webgpu.native import Handle, ffi, lib, new, owned
from gingham_webgpu.queue import padded
from gingham_webgpu.session import Session, handle_of
from gingham_webgpu.timing import seconds_of
from gingham_webgpu.wgsl.renderer import TURNS_BYTES, packed_numbers

_UNIFORM = lib.WGPUBufferUsage_Uniform | lib.WGPUBufferUsage_CopyDst
_UNIFORM_ALIGNMENT = 256  # The most that an adapter may ask for.
_MOST_BIND_GROUPS = 16  # For one dispatch. Inputs and outputs take turns in a few buffers.
_MOST_TURNS = 4096  # In a table of a megabyte. A longer loop takes several submissions.

_set_pipeline = lib.wgpuComputePassEncoderSetPipeline
_set_bind_group = lib.wgpuComputePassEncoderSetBindGroup
_dispatch = lib.wgpuComputePassEncoderDispatchWorkgroups


def _bind_group(gpu: Gpu, layout: Handle, ranges: Sequence[tuple[Handle, int, int]]) -> Handle:
    entries = ffi.new(
        "WGPUBindGroupEntry[]", [(ffi.NULL, number, *each) for number, each in enumerate(ranges)]
    )
    described = new("BindGroupDescriptor", layout=layout, entryCount=len(entries), entries=entries)
    group = owned("BindGroup", lib.wgpuDeviceCreateBindGroup(gpu.device, described))
    gpu.check()
    return group


class TurnTable:
    """The turns of loops, each at an offset that a dispatch is given. They stay from run to run."""

    def __init__(self, session: Session, builder: Builder) -> None:
        self._session = session
        self._table = session.allocation(_MOST_TURNS * TURNS_BYTES, _UNIFORM)
        whole = self._table.handle, 0, TURNS_BYTES
        self.bind_group = _bind_group(session.gpu, builder.turns_layout, [whole])
        self._offsets: dict[Turns, Handle] = {}

    def offset_of(self, turns: Turns) -> Handle:
        if turns not in self._offsets:
            if len(self._offsets) == _MOST_TURNS:
                self._session.wait_for(self._session.mark())
                self._offsets.clear()
            offset = len(self._offsets) * TURNS_BYTES
            data = struct.pack(f"<{len(turns)}i", *turns).ljust(TURNS_BYTES, b"\0")
            # This goes ahead of the commands that are being gathered, so their pass stays open.
            queue = self._session.gpu.queue
            lib.wgpuQueueWriteBuffer(queue, self._table.handle, offset, data, len(data))
            self._offsets[turns] = ffi.new("uint32_t *", offset)
        return self._offsets[turns]


@dataclass(eq=False, slots=True)
class _Command:
    built: Built
    grid: tuple[int, int, int]
    numbers: tuple[Handle, int, int]
    buffers: tuple[int, ...]
    has_turns: bool
    bind_group: Handle = None
    known: dict[tuple[int, ...], Handle] = field(default_factory=dict)  # By the buffers' serials.


class WebGpuLauncher(Launcher):
    def __init__(
        self,
        session: Callable[[], Session],
        turns: TurnTable,
        dispatches: Sequence[Dispatch],
        built: Mapping[str, Built],
    ) -> None:
        self._opened, self._session, self._turns = session, session(), turns
        numbers = [packed_numbers(dispatch) for dispatch in dispatches]
        slots = [each.ljust(padded(len(each), _UNIFORM_ALIGNMENT), b"\0") for each in numbers]
        self._numbers = self._session.constant(np.frombuffer(b"".join(slots), "u1"), _UNIFORM)
        most = self._session.gpu.adapter.limits.groups
        self._commands = [
            _Command(
                built[dispatch.kernel.name],
                _grid(dispatch.groups, most),
                (self._numbers.handle, start, len(own)),
                dispatch.buffers,
                dispatch.loops > 0,
            )
            for dispatch, own, start in zip(
                dispatches, numbers, accumulate(map(len, slots), initial=0), strict=False
            )
        ]
        self._uses: defaultdict[int, list[_Command]] = defaultdict(list)
        for command in self._commands:
            for number in command.buffers:
                self._uses[number].append(command)
        self._serials: dict[int, int] = {}  # Of the memory that each buffer was last time.
        self._stale: set[_Command] = set(self._commands)
        self._bound: object = None

    @contextlib.contextmanager
    def running(self, buffers: Mapping[int, Buffer], bound: Bound) -> Iterator[None]:
        with self._opened().working():
            if bound.token is not self._bound:
                self._bound = None
                self._note(bound.buffers)
                self._bound = bound.token
            self._note(buffers)
            for command in self._stale:
                self._bind(command, buffers, bound.buffers)
            self._stale.clear()
            yield

    def _note(self, buffers: Mapping[int, Buffer]) -> None:
        for number, buffer in buffers.items():
            if self._serials.get(number) != buffer.memory.serial:
                self._stale.update(self._uses[number])
                self._serials[number] = buffer.memory.serial

    def _bind(
        self, command: _Command, given: Mapping[int, Buffer], bound: Mapping[int, Buffer]
    ) -> None:
        key = tuple([self._serials[number] for number in command.buffers])
        if key not in command.known:
            if len(command.known) == _MOST_BIND_GROUPS:
                del command.known[next(iter(command.known))]
            buffers = [given.get(number) or bound[number] for number in command.buffers]
            ranges = [command.numbers, *[(handle_of(b), 0, b.memory.size) for b in buffers]]
            command.known[key] = _bind_group(self._session.gpu, command.built.layout, ranges)
        command.bind_group = command.known[key]

    def launch(self, dispatches: range, turns: Turns) -> None:
        offset = self._turns.offset_of(turns)
        self._record(self._session.queue.compute_pass(), dispatches, offset)

    def _record(self, compute_pass: Handle, dispatches: range, turns_offset: Handle) -> None:
        nothing = ffi.NULL
        for command in self._commands[dispatches.start : dispatches.stop]:
            _set_pipeline(compute_pass, command.built.pipeline)
            _set_bind_group(compute_pass, 0, command.bind_group, 0, nothing)
            if command.has_turns:
                _set_bind_group(compute_pass, 1, self._turns.bind_group, 1, turns_offset)
            _dispatch(compute_pass, *command.grid)

    def time(self, dispatch: int, turns: Turns) -> float:
        alone, offset = range(dispatch, dispatch + 1), self._turns.offset_of(turns)
        return seconds_of(self._session, lambda opened: self._record(opened, alone, offset))


def _grid(groups: int, most: int) -> tuple[int, int, int]:
    """Fold groups into rows of at most `most`. The few beyond their count do nothing."""
    rows = max(1, -(-groups // most))
    return -(-groups // rows), rows, 1
