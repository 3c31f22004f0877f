"""Build a program's kernels, find out what groups the binding gives each, and launch them."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from gingham.plugin.gpu import Dispatch, GpuBuilder, KernelSource, Turns
from gingham_metal.binding import MetalLauncher, MetalSession
from gingham_metal.language import WIDEST_SIMD_GROUP, packed_parameters, with_turns
from gingham_metal.metalcompute import api
from gingham_metal.metalcompute.api import Function, Handle, Queue

# The binding divides by zero if a kernel asks for less than a SIMD group.
_FEWEST_THREADS = WIDEST_SIMD_GROUP


@dataclass(eq=False)
class Built:
    function: Function
    group_size: int = 0  # Until it has been rehearsed.


class Builder(GpuBuilder[Built]):
    def __init__(self, session: MetalSession, queue: Queue) -> None:
        super().__init__(session.name)
        self._language, self._queue = session.language, queue

    def build_program(self, kernels: list[KernelSource]) -> dict[str, Built]:
        text = self._language(kernels[0].threads).program(kernels)
        try:
            functions = self._queue.compile(text, [each.name for each in kernels])
        except api.Error as error:
            raise self.failure(str(error)) from None
        return {name: Built(function) for name, function in functions.items()}


class RehearsingLauncher(MetalLauncher):
    def __init__(
        self,
        opened: Callable[[], MetalSession],
        queue: Queue,
        status: Handle,
        builder: Builder,
        dispatches: Sequence[Dispatch],
    ) -> None:
        super().__init__(opened, dispatches)
        self._queue, self._status = queue, status
        sizes = {dispatch.kernel.threads for dispatch in dispatches}
        if sizes != {1} and any(size % _FEWEST_THREADS for size in sizes):
            self.group_limit = 1
            return
        self._built = builder.build(dispatch.kernel for dispatch in dispatches)
        limits = [limit for dispatch in dispatches if (limit := self._limit(dispatch))]
        self.group_limit = min(limits, default=None)
        self._sent = [(each, queue.constant(each)) for each in self.parameters]

    def _limit(self, dispatch: Dispatch) -> int | None:
        """Return the group size to write a kernel for, unless it gets the one that it has."""
        built, wanted = self._built[dispatch.kernel.name], dispatch.kernel.threads
        size = built.group_size = built.group_size or self._rehearse(dispatch, built.function)
        if size == wanted:
            return None
        return size if _FEWEST_THREADS <= size < wanted else 1

    def _rehearse(self, dispatch: Dispatch, function: Function) -> int:
        """Launch a kernel to do nothing. Only that shows whether it runs, and in what groups."""
        queue, idle = self._queue, packed_parameters(replace(dispatch, groups=0))
        status, unused = queue.constant(bytes(4)), [queue.buffer(1)] * len(dispatch.buffers)
        queue.run(function, 1, [status, queue.constant(idle), *unused])
        if not (size := api.word_in(status)):
            raise self.opened().stopped("did not run 1 of its kernels")
        return size

    def launch(self, dispatches: range, turns: Turns) -> None:
        for number in dispatches:
            dispatch, packed = self.dispatches[number], self.parameters[number]
            if any(own_turns := turns[: dispatch.loops]):  # The last turn's may be in use,
                parameters = self._queue.constant(with_turns(packed, own_turns))
            else:
                if packed != self._sent[number][0]:  # and so may the last size's.
                    self._sent[number] = packed, self._queue.constant(packed)
                parameters = self._sent[number][1]
            function = self._built[dispatch.kernel.name].function
            # Metal orders launches that write to one buffer, so the status orders them all.
            buffers = [self._status, parameters, *self.operands(dispatch)]
            self._queue.start(function, self.groups[number] * dispatch.kernel.threads, buffers)

    def time(self, dispatch: int, turns: Turns) -> float:
        """The binding has no timers, so this includes the cost of launching."""
        self.opened().finish()
        start = time.perf_counter()
        self.launch(range(dispatch, dispatch + 1), turns)
        self.opened().finish()
        return time.perf_counter() - start
