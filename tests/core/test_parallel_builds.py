"""Builds that run side by side."""

import subprocess
import sys
import threading

import pytest

from gingham.plugin import find_device
from gingham.plugin.support import build_in_parallel
from gingham_llvm_cpu import codegen, runtime, system
from gingham_llvm_cpu.gemm.microkernels import long_tile_source
from gingham_llvm_cpu.units import unit_for


def test_builds_overlap_and_return_in_order():
    all_started = threading.Barrier(3, timeout=120)

    def build(number):
        all_started.wait()
        return -number

    assert build_in_parallel(build, range(6), 3) == [0, -1, -2, -3, -4, -5]


def test_an_error_reaches_the_caller_and_leaves_no_thread():
    threads = set()

    def build(number):
        threads.add(threading.current_thread())
        return [][number]

    with pytest.raises(IndexError):
        build_in_parallel(build, range(9), 2)
    assert threads and not any(each.is_alive() for each in threads)


def test_llvm_emits_the_same_code_on_many_threads():
    machine = system.host_machine()
    tiles = [long_tile_source(unit_for(machine.instructions, x)) for x in ("float32", "float64")]
    sources = [*tiles, runtime.runtime_source(machine)]
    alone = [codegen.build_object(machine, source) for source in sources]
    together = build_in_parallel(lambda text: codegen.build_object(machine, text), sources * 8, 4)
    assert together == alone * 8


@pytest.mark.parametrize("device", ["llvm_cpu", "opencl"])
def test_a_thread_that_outlives_the_main_one_can_compile(device):
    find_device(device)  # Without a driver, this skips the test.
    program = f"""
import threading, numpy as np, gingham
gingham.use({device!r})
def work():
    threading.main_thread().join()
    print(gingham.jit(lambda x: (x @ x).sum())(np.ones((16, 16), "float32")).numpy())
threading.Thread(target=work).start()
"""
    assert (
        subprocess.check_output([sys.executable, "-c", program], timeout=300).strip() == b"4096.0"
    )
