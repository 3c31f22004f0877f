"""Load generated code into the process. Its functions can be named before it is compiled."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

import llvmlite
import llvmlite.binding as llvm

from gingham.plugin import DeviceError
from gingham.plugin.support import build_in_parallel, cached, lock_that_fork_awaits
from gingham_llvm_cpu import codegen, system
from gingham_llvm_cpu.system import Machine

_MOST_THREADS = 4  # More would wait for the GEMM, which is a fifth or more of a model's build.

_lock = lock_that_fork_awaits()  # Held while a thread, or those that it started, are inside LLVM.


class Library:
    """Code that is compiled when it is first needed, and unloaded when this is dropped."""

    def __init__(self, machine: Machine, source: str) -> None:
        self.machine, self.source = machine, source
        self.engine: llvm.ExecutionEngine | None = None
        self._addresses: dict[str, int] = {}

    def address(self, function: str) -> int:
        if function not in self._addresses:
            with _lock:
                load([self])
                assert self.engine is not None
                self._addresses[function] = self.engine.get_function_address(function)
        return self._addresses[function]


@dataclass(frozen=True)
class Symbol:
    """Stands for a function's address among a kernel's numbers, and keeps its code loaded."""

    library: Library
    name: str

    def __index__(self) -> int:
        return self.library.address(self.name)


def load(libraries: Iterable[Library], threads: int = 1) -> None:
    """Compile those that are not loaded yet, side by side and the longest first."""
    with _lock:
        missing = [each for each in dict.fromkeys(libraries) if each.engine is None]
        missing.sort(key=lambda each: -len(each.source))
        if len(missing) > 1:
            codes = build_in_parallel(_object_code, missing, min(threads, _MOST_THREADS))
        else:
            codes = [*map(_object_code, missing)]
        for library, code in zip(missing, codes, strict=True):
            library.engine, library.source = _linked(library.machine, code), ""


def _object_code(library: Library) -> bytes:
    machine, source = library.machine, library.source
    key = (llvmlite.__version__, machine.triple, machine.cpu, machine.features, source)
    return cached(key, lambda: codegen.build_object(machine, source))


def _linked(machine: Machine, code: bytes) -> llvm.ExecutionEngine:
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), codegen.target_machine(machine))
    # LLVM ends the process if it meets a symbol that it cannot find.
    if missing := [s for s in system.undefined_symbols(code) if not llvm.address_of_symbol(s)]:
        raise DeviceError(f"A kernel needs {', '.join(missing)}, which this system lacks.")
    engine.add_object_file(llvm.ObjectFileRef.from_data(code))
    engine.finalize_object()
    return engine
