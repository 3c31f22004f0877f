"""From LLVM text to object code, on any number of threads at once."""

from __future__ import annotations

import contextlib
import ctypes
import functools
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import llvmlite.binding as llvm
from llvmlite.binding import ffi
from llvmlite.utils import get_library_name

from gingham.plugin import DeviceError
from gingham_llvm_cpu import system
from gingham_llvm_cpu.system import Machine

# `TargetMachine.emit_object` holds a lock on all of LLVM, for most of a build. LLVM needs none
# while threads share no context and no target machine, so this is its C function, without the lock.
_library = ctypes.CDLL(str(Path(llvm.__file__).with_name(get_library_name())))
_emit = _library.LLVMPY_TargetMachineEmitToMemory
_emit.argtypes = ffi.lib.LLVMPY_TargetMachineEmitToMemory.argtypes
_emit.restype = ffi.LLVMMemoryBufferRef

_Toolchain = tuple[llvm.TargetMachine, llvm.PipelineTuningOptions]
_idle: defaultdict[Machine, list[_Toolchain]] = defaultdict(list)


@functools.cache
def _initialize() -> None:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    for name, address in system.library_functions().items():
        llvm.add_symbol(name, address)


def target_machine(machine: Machine) -> llvm.TargetMachine:
    _initialize()
    if not machine.triple.startswith(llvm.get_process_triple()):  # The others take 10 MB.
        llvm.initialize_all_targets()
        llvm.initialize_all_asmprinters()
    target = llvm.Target.from_triple(machine.triple)
    return target.create_target_machine(machine.cpu, machine.features, codemodel="large", jit=True)


@contextlib.contextmanager
def _toolchain(machine: Machine) -> Iterator[_Toolchain]:
    """Lend one that no other thread is using."""
    try:
        toolchain = _idle[machine].pop()
    except IndexError:
        toolchain = target_machine(machine), llvm.create_pipeline_tuning_options(speed_level=2)
    yield toolchain
    _idle[machine].append(toolchain)


def build_object(machine: Machine, source: str) -> bytes:
    """The source is already vector code with its invariants hoisted, so a few passes suffice."""
    context = llvm.create_context()  # Its own, or its constants would stay for good.
    with _toolchain(machine) as (target, tuning), llvm.parse_assembly(source, context) as module:
        module.triple, module.data_layout = machine.triple, str(target.target_data)
        module.verify()
        passes = llvm.create_new_module_pass_manager()
        passes.add_sroa_pass()
        passes.add_simplify_cfg_pass()
        passes.run(module, llvm.create_pass_builder(target, tuning))
        return _emit_object(target, module)


def _emit_object(target: llvm.TargetMachine, module: llvm.ModuleRef) -> bytes:
    with ffi.OutputString() as error:
        if not (buffer := _emit(target, module, True, error)):
            raise DeviceError(f"LLVM could not compile a kernel: {error}")
    try:
        start, size = ffi.lib.LLVMPY_GetBufferStart(buffer), ffi.lib.LLVMPY_GetBufferSize(buffer)
        return ctypes.string_at(start, size)
    finally:
        ffi.lib.LLVMPY_DisposeMemoryBuffer(buffer)
