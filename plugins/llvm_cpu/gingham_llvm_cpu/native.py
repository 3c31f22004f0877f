"""Load generated code into the process. Its functions can be named before it is compiled."""

from __future__ import annotations

import functools
import hashlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path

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


def kept_source(write: Callable[..., str], *settings: object) -> str:
    """Return `write(*settings)` from the disk cache. The settings' `repr` must say all of them."""
    key = (_own_code(), write.__module__, write.__name__, repr(settings))
    return cached(key, lambda: write(*settings).encode()).decode() if key[0] else write(*settings)


@functools.cache
def _own_code() -> str:
    """Return a digest of this plugin's Python, or nothing if it is installed without its source."""
    texts = [path.read_bytes() for path in sorted(Path(__file__).parent.rglob("*.py"))]
    return hashlib.sha256(b"\0".join(texts)).hexdigest() if texts else ""


def _object_code(library: Library) -> bytes:
    machine, source = library.machine, library.source
    key = (llvmlite.__version__, machine.triple, machine.cpu, machine.features, source)
    return cached(key, lambda: codegen.build_object(machine, source))


def _linked(machine: Machine, code: bytes) -> llvm.ExecutionEngine:
    with llvm.parse_assembly("") as empty:  # An engine must start with one, and would compile it.
        engine = llvm.create_mcjit_compiler(empty, codegen.target_machine(machine))
        engine.remove_module(empty)
    # LLVM ends the process if it meets a symbol that it cannot find.
    if missing := [s for s in system.undefined_symbols(code) if not llvm.address_of_symbol(s)]:
        raise DeviceError(f"A kernel needs {', '.join(missing)}, which this system lacks.")
    engine.add_object_file(llvm.ObjectFileRef.from_data(code))
    engine.finalize_object()
    return engine
