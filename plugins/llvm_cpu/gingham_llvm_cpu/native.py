"""From LLVM text to code that can be called."""

from __future__ import annotations

import functools
from dataclasses import dataclass, field

import llvmlite
import llvmlite.binding as llvm

from gingham.plugin import DeviceError
from gingham.plugin.support import cached, lock_that_fork_awaits
from gingham_llvm_cpu import system
from gingham_llvm_cpu.system import Machine

_lock = lock_that_fork_awaits()  # Held while a thread is inside LLVM.


@functools.cache
def _initialize() -> None:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    for name, address in system.library_functions().items():
        llvm.add_symbol(name, address)


def _target_machine(machine: Machine) -> llvm.TargetMachine:
    _initialize()
    if not machine.triple.startswith(llvm.get_process_triple()):  # The others take 10 MB.
        llvm.initialize_all_targets()
        llvm.initialize_all_asmprinters()
    target = llvm.Target.from_triple(machine.triple)
    return target.create_target_machine(machine.cpu, machine.features, codemodel="large", jit=True)


@functools.cache
def _toolchain(machine: Machine) -> tuple[llvm.TargetMachine, llvm.PassTuningOptions]:
    return _target_machine(machine), llvm.create_pipeline_tuning_options(speed_level=2)


def build_object(machine: Machine, source: str) -> bytes:
    """The source is already vector code with its invariants hoisted, so a few passes suffice."""
    with _lock:
        target, tuning = _toolchain(machine)
        context = llvm.create_context()  # Its own, or its constants would stay for good.
        with llvm.parse_assembly(source, context) as module:
            module.triple, module.data_layout = machine.triple, str(target.target_data)
            module.verify()
            passes = llvm.create_new_module_pass_manager()
            passes.add_sroa_pass()
            passes.add_simplify_cfg_pass()
            passes.run(module, llvm.create_pass_builder(target, tuning))
            return target.emit_object(module)


@dataclass(frozen=True)
class Library:
    """Loaded code, which is unloaded when this is dropped."""

    engine: llvm.ExecutionEngine
    _addresses: dict[str, int] = field(default_factory=dict, compare=False)

    def address(self, function: str) -> int:
        if function not in self._addresses:
            with _lock:
                self._addresses[function] = self.engine.get_function_address(function)
        return self._addresses[function]


def load(machine: Machine, source: str) -> Library:
    key = (llvmlite.__version__, machine.triple, machine.cpu, machine.features, source)
    code = cached(key, lambda: build_object(machine, source))
    with _lock:
        engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), _target_machine(machine))
        # LLVM ends the process if it meets a symbol that it cannot find.
        if missing := [s for s in system.undefined_symbols(code) if not llvm.address_of_symbol(s)]:
            raise DeviceError(f"A kernel needs {', '.join(missing)}, which this system lacks.")
        engine.add_object_file(llvm.ObjectFileRef.from_data(code))
        engine.finalize_object()
    return Library(engine)
