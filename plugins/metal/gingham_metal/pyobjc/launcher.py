"""Build a program's pipelines, and put its launches in the queue."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence

from gingham.plugin.gpu import Dispatch, GpuBuilder, KernelSource, Turns
from gingham_metal import language
from gingham_metal.binding import Gpu, MetalLauncher, MetalSession
from gingham_metal.pyobjc import api
from gingham_metal.pyobjc.api import Launch, Pipeline
from gingham_metal.pyobjc.queue import Duration, Queue


class Builder(GpuBuilder[Pipeline]):
    def __init__(self, name: str, gpu: Gpu) -> None:
        super().__init__(name)
        self._gpu = gpu

    def build_program(self, kernels: list[KernelSource]) -> dict[str, Pipeline]:
        text = language.MSL.program(kernels)
        try:
            return api.build(self._gpu, text, [each.name for each in kernels])
        except api.Error as error:
            raise self.failure(str(error)) from None


class QueueingLauncher(MetalLauncher):
    def __init__(
        self,
        opened: Callable[[], MetalSession],
        queue: Queue,
        builder: Builder,
        dispatches: Sequence[Dispatch],
    ) -> None:
        super().__init__(opened, dispatches)
        kernels = [dispatch.kernel for dispatch in dispatches]
        built = builder.build(kernels)
        self._queue, self._pipelines = queue, [built[kernel.name] for kernel in kernels]
        self._durations: defaultdict[tuple[int, int], Duration] = defaultdict(Duration)
        limits = ((built[kernel.name].most_threads, kernel.threads) for kernel in kernels)
        self.group_limit = min((most for most, wanted in limits if most < wanted), default=None)

    def launch(self, dispatches: range, turns: Turns) -> None:
        for number in dispatches:
            scale = int(self.cycles[number]).bit_length()  # A time holds for like sizes only.
            self._add(number, turns, self._durations[number, scale])

    def _add(self, number: int, turns: Turns, duration: Duration) -> None:
        dispatch, parameters = self.dispatches[number], self.parameters[number]
        if any(own_turns := turns[: dispatch.loops]):
            parameters = language.with_turns(parameters, own_turns)
        grid = self.groups[number], dispatch.kernel.threads
        launch = Launch(self._pipelines[number], parameters, self.operands(dispatch), *grid)
        self._queue.add(launch, duration)

    def time(self, dispatch: int, turns: Turns) -> float:
        self.opened().finish()
        self._add(dispatch, turns, duration := Duration())
        self.opened().finish()
        return duration.seconds
