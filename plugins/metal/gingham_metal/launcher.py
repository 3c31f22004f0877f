"""Build a program's kernels, find out what groups Metal gives each, and launch them."""

from __future__ import annotations

import contextlib
import struct
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from gingham.plugin import DeviceError
from gingham.plugin.gpu import Bound, Buffer, Dispatch, GpuBuilder, KernelSource, Launcher, Turns
from gingham_metal import binding, language
from gingham_metal.binding import Function, Handle
from gingham_metal.session import Session, word_in

MOST_BUFFERS = binding.BUFFER_SLOTS - language.OWN_BUFFERS
# The binding divides by zero if a kernel asks for less than a SIMD group, and AMD's are this wide.
_FEWEST_THREADS = 64


@dataclass(eq=False)
class Built:
    function: Function
    group_size: int = 0  # Until it has been rehearsed.


class Builder(GpuBuilder[Built]):
    def __init__(self, session: Session) -> None:
        super().__init__(session.name)
        self._queue = session.queue

    def build_program(self, kernels: list[KernelSource]) -> dict[str, Built]:
        text = language.for_groups_of(kernels[0].threads).program(kernels)
        try:
            functions = self._queue.compile(text, [each.name for each in kernels])
        except binding.Error as error:
            raise self.failure(str(error)) from None
        return {name: Built(function) for name, function in functions.items()}


class MetalLauncher(Launcher):
    def __init__(
        self, session: Callable[[], Session], builder: Builder, dispatches: Sequence[Dispatch]
    ) -> None:
        self._opened, self._session, self._dispatches = session, session(), dispatches
        self._buffers: Mapping[int, Buffer] = {}
        sizes = {dispatch.kernel.threads for dispatch in dispatches}
        if sizes != {1} and any(size % _FEWEST_THREADS for size in sizes):
            self.group_limit = 1
            return
        self._built = builder.build(dispatch.kernel for dispatch in dispatches)
        limits = [limit for dispatch in dispatches if (limit := self._limit(dispatch))]
        self.group_limit = min(limits, default=None)
        self._parameters = [self._pack(dispatch, ()) for dispatch in dispatches]

    def _limit(self, dispatch: Dispatch) -> int | None:
        """Return the group size to write a kernel for, unless it gets the one that it has."""
        built, wanted = self._built[dispatch.kernel.name], dispatch.kernel.threads
        size = built.group_size = built.group_size or self._rehearse(dispatch, built.function)
        if size == wanted:
            return None
        return size if _FEWEST_THREADS <= size < wanted else 1

    def _rehearse(self, dispatch: Dispatch, function: Function) -> int:
        """Launch a kernel to do nothing. Only that shows whether it runs, and in what groups."""
        queue, name, count = self._session.queue, self._session.name, len(dispatch.buffers)
        if count > MOST_BUFFERS:
            raise DeviceError(f"A kernel needs {count} buffers, but {name} takes {MOST_BUFFERS}.")
        status, unused = queue.constant(bytes(4)), queue.buffer(1)
        queue.run(
            function, 1, [status, self._pack(replace(dispatch, groups=0), ()), *[unused] * count]
        )
        if not (size := word_in(status)):
            raise self._session.lost(1)
        return size

    def _pack(self, dispatch: Dispatch, turns: Turns) -> Handle:
        values = [argument.value for argument in dispatch.arguments]
        values[: len(turns)] = turns
        packed = struct.pack(f"={1 + len(values)}q", dispatch.groups, *values)
        return self._session.queue.constant(packed)

    @contextlib.contextmanager
    def running(self, buffers: Mapping[int, Buffer], bound: Bound) -> Iterator[None]:
        with self._opened().working():
            self._buffers = {**bound.buffers, **buffers}
            try:
                yield
            finally:
                self._buffers = {}

    def launch(self, dispatches: range, turns: Turns) -> None:
        for number in dispatches:
            dispatch, parameters = self._dispatches[number], self._parameters[number]
            if any(own_turns := turns[: dispatch.loops]):
                parameters = self._pack(dispatch, own_turns)  # The last turn's may be in use.
            operands = [self._buffers[each].memory.handle for each in dispatch.buffers]
            function = self._built[dispatch.kernel.name].function
            threads = dispatch.groups * dispatch.kernel.threads
            self._session.start(function, threads, [parameters, *operands])

    def time(self, dispatch: int, turns: Turns) -> float:
        """The binding has no timers, so this includes the cost of launching."""
        self._session.finish()
        start = time.perf_counter()
        self.launch(range(dispatch, dispatch + 1), turns)
        self._session.finish()
        return time.perf_counter() - start
