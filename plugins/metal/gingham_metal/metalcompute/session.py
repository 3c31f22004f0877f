"""An open GPU. The host works on its buffers in place, and so has to wait its turn."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from gingham.plugin import DeviceError, Spec
from gingham.plugin.gpu import Buffer, Dispatch, GpuTraits, Launcher
from gingham_metal.binding import BUFFER_SLOTS, Gpu, MetalSession, array_in, spec_of
from gingham_metal.metalcompute import api, language
from gingham_metal.metalcompute.api import Handle, Queue
from gingham_metal.metalcompute.launcher import Builder, RehearsingLauncher

MOST_LAUNCHES = 100_000
"""The binding keeps every launch, and searches them all as each ends: five billion looks by now."""
_WORD = 2**32


class Session(MetalSession):
    """Its marks are counts of launches."""

    automatic, own_buffers, error = False, 2, api.Error
    language = staticmethod(language.for_groups_of)

    def __init__(self, name: str, gpu: Gpu) -> None:
        super().__init__(name, replace(gpu, buffer_bytes=gpu.memory_bytes))  # Metal may allow it.
        with self.explaining():
            self._queue = Queue(gpu)
            self._status = self._queue.constant(bytes(4))
        self._builder = Builder(self, self._queue)

    def build(self, dispatches: Sequence[Dispatch], opened: Callable[[], MetalSession]) -> Launcher:
        most = BUFFER_SLOTS - self.own_buffers  # The binding does not check.
        if (count := max((len(each.buffers) for each in dispatches), default=0)) > most:
            raise DeviceError(f"A kernel needs {count} buffers, but {self.name} takes {most}.")
        return RehearsingLauncher(opened, self._queue, self._status, self._builder, dispatches)

    def narrowed(self, traits: GpuTraits, launcher: Launcher) -> GpuTraits:
        if launcher.group_limit != 1:
            return traits
        logging.getLogger("gingham").warning(
            "%s does not give kernels the groups of threads that they ask for, so gingham "
            "uses kernels without groups, which are much slower.",
            self.name,
        )
        return replace(traits, group_size=1, subgroup_size=1, matrix_units=())

    def submit(self, run: Callable[[], None], may_wait: bool) -> None:
        """The limit falls between runs, so that no step is left half done."""
        if Queue.leaked >= MOST_LAUNCHES:
            raise DeviceError(
                f"{self.name} stops after {MOST_LAUNCHES:,} launches in one process, since "
                "metalcompute leaks memory and slows down with each. The weights are whole, as the "
                "last step left them: save them, and go on in a new process. The device metal has "
                "no such limit: choose it with `gingham setup`."
            )
        super().submit(run, may_wait)

    def reserve(self, size: int) -> Handle | None:
        try:
            return self._queue.buffer(size)
        except api.Error:
            return None

    def mark(self) -> int:
        return self._queue.started

    def has_passed(self, mark: int) -> bool:
        return mark <= self._queue.ended

    def wait_for(self, mark: int) -> None:
        self._queue.wait(mark)

    def finish(self) -> None:
        """Wait, and raise if any launch did not sign in: the binding would not say so."""
        with self._working:
            self.wait_for(self.mark())
            missing = (self.mark() - api.word_in(self._status)) % _WORD
        if 0 < missing < _WORD // 2:
            raise self.stopped(f"did not run {missing} of its kernels")

    def upload(self, array: np.ndarray) -> Buffer:
        buffer = self.allocate(array.nbytes, at_rest=True)
        np.copyto(_view(buffer, 0, spec_of(array)), array)
        return buffer

    def read(self, buffer: Buffer, offset: int, spec: Spec) -> np.ndarray:
        with self._settled():
            return _view(buffer, offset, spec).copy()

    def write(self, buffer: Buffer, offset: int, array: np.ndarray) -> None:
        with self._settled():
            np.copyto(_view(buffer, offset, spec_of(array)), array)

    def move(self, source: tuple[Buffer, int], target: tuple[Buffer, int], size: int) -> None:
        spec = Spec((size,), "uint8")
        with self._settled():
            np.copyto(_view(*target, spec), _view(*source, spec))

    @contextlib.contextmanager
    def _settled(self) -> Iterator[None]:
        """Lend the buffers to the host, while no launch is under way."""
        with self._working:
            self.finish()
            yield


def _view(buffer: Buffer, offset: int, spec: Spec) -> np.ndarray:
    return array_in(api.contents(buffer.memory.handle), offset, spec)
