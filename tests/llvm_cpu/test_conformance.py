"""The conformance kit on the host, and on the other instruction sets whatever the host is."""

import dataclasses
import functools
import signal
import subprocess
import sys
from pathlib import Path

import llvmlite.binding as llvm
import pytest

from gingham.core.devices import find_device
from gingham.testing import DeviceConformance, all_cases
from gingham.testing.fuzz import check_seed
from gingham.testing.generator import with_hostile_data
from gingham_llvm_cpu import system
from gingham_llvm_cpu.device import CpuDevice
from llvm_cpu.guard_pages import guarded

posix = pytest.mark.skipif(sys.platform == "win32", reason="guard pages need mprotect")


@functools.cache
def device_for(name):
    """Use the real instructions where the host has them. Else LLVM splits or joins the vectors."""
    host, instructions = system.host_machine(), getattr(system, name)
    level = {"SSE": "x86-64-v2", "AVX2": "x86-64-v3"}.get(name)
    if level and host.is_x86 and (name == "SSE" or llvm.get_host_cpu_features()["avx2"]):
        return CpuDevice(system.Machine(host.triple, level, "", instructions), threads=3)
    converts = host.instructions.converts_float16
    instructions = dataclasses.replace(instructions, converts_float16=converts)
    return CpuDevice(dataclasses.replace(host, instructions=instructions), threads=3)


class TestHost(DeviceConformance):
    seeds = range(100)

    @pytest.fixture
    def device(self):
        return find_device("llvm_cpu")


class TestEachInstructionSetQuickly(DeviceConformance):
    quick, seeds = True, range(100, 110)

    @pytest.fixture(params=["SSE", "AVX2", "AVX512", "NEON"])
    def device(self, request):
        return device_for(request.param)


@pytest.mark.full
class TestEachInstructionSet(TestEachInstructionSetQuickly):
    quick, seeds = False, range(110, 150)


@posix
@pytest.mark.parametrize("case", all_cases(), ids=lambda case: case.name)
def test_cases_stay_inside_their_arrays(case):
    with guarded():
        case.check(find_device("llvm_cpu"))


# A Fourier transform's roots of unity are an input, and must stay what they are.
@pytest.mark.full
@pytest.mark.parametrize(
    "case", [case for case in all_cases() if "fourier" not in case.name], ids=lambda case: case.name
)
def test_cases_on_hostile_data(case):
    for seed in range(2):
        with_hostile_data(case.trial(), seed).check(find_device("llvm_cpu"))


@posix
@pytest.mark.parametrize("seed", range(200, 260))
def test_random_graphs_stay_inside_their_arrays(seed):
    with guarded(seed):
        check_seed(find_device("llvm_cpu"), seed)


@posix
def test_the_guards_catch_a_kernel_that_overruns():
    program = """
import numpy as np, gingham
from guard_pages import guarded
from gingham_llvm_cpu import body
body.first_lanes = lambda count, lanes: count.function.constant(1, "bool", lanes)
body.Body._can_mask = lambda self: True
gingham.use("llvm_cpu")
with guarded():
    for size in range(9, 16):
        gingham.jit(lambda x: x + x)(np.ones(size, "float32"))
"""
    folder = Path(__file__).parent
    done = subprocess.run([sys.executable, "-c", program], cwd=folder, capture_output=True)
    assert -done.returncode in (signal.SIGSEGV, signal.SIGBUS), done.stderr
