"""The worker threads. They are Python threads that spend their time in one native call."""

from __future__ import annotations

import atexit
import contextlib
import ctypes
import threading
from collections.abc import Iterator

from gingham_llvm_cpu import native, runtime, system
from gingham_llvm_cpu.memory import SCRATCH_BYTES, Memory
from gingham_llvm_cpu.system import Machine

_WORD = ctypes.c_int64


class Pool:
    def __init__(self, machine: Machine, threads: int) -> None:
        self._library = native.Library(machine, runtime.runtime_source(machine))
        self.execute = ctypes.CFUNCTYPE(_WORD, *[_WORD] * 7)(self._library.address("execute"))
        self._work = ctypes.CFUNCTYPE(None, *[_WORD] * 3)(self._library.address("work"))
        self._threads = threads
        self._alone = (_WORD * runtime.LINE)(1)
        self._reset()
        system.after_fork(self._reset)
        atexit.register(self._stop)

    def _reset(self) -> None:
        self._memory = Memory(8 * (runtime.RANGES + runtime.LINE * self._threads))
        self._words = self._memory.array.view("int64")
        self._words[:] = 0
        self._words[runtime.THREADS] = self._threads
        self._taken = threading.Lock()
        self._workers: list[threading.Thread] = []
        self._asleep: list[threading.Semaphore] = []

    @contextlib.contextmanager
    def taken(self, wanted: bool) -> Iterator[int]:
        """Give the address of the pool, or if another run has it, of a pool of one thread."""
        if not (wanted and self._taken.acquire(blocking=False)):
            yield ctypes.addressof(self._alone)
            return
        try:
            self._words[runtime.ACTIVE] = 1
            while len(self._workers) < self._threads - 1:
                number = len(self._workers) + 1
                worker = threading.Thread(
                    target=self._serve, args=[number], name=f"gingham-{number}", daemon=True
                )
                worker.start()
                self._workers.append(worker)
            self._wake()
            yield self._memory.address
        finally:
            self._words[runtime.ACTIVE] = 0
            self._taken.release()

    def _wake(self) -> None:
        with contextlib.suppress(IndexError):
            while self._asleep:
                self._asleep.pop().release()

    def _serve(self, number: int) -> None:
        scratch, alarm = Memory(SCRATCH_BYTES), threading.Semaphore(0)
        while not self._words[runtime.STOP]:
            self._work(self._memory.address, number, scratch.address)
            self._asleep.append(alarm)
            if self._words[runtime.ACTIVE] or self._words[runtime.STOP]:  # The call came just now.
                self._wake()
            alarm.acquire()

    def _stop(self) -> None:
        """Leave native code before the interpreter unloads it."""
        self._words[runtime.STOP] = 1
        self._wake()
        for worker in self._workers:
            worker.join()
