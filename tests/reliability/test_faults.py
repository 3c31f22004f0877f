"""One quick test for each kind of fault in long runs and hard use that other tests leave out."""

import gc
import subprocess
import sys
import threading
import weakref

import keras
import numpy as np
import pytest
from keras import layers, ops

import gingham
from gingham.core import ops as primitives
from gingham.core.devices import find_device, using
from gingham.errors import LimitError
from gingham.tensor import State, apply, as_tensor
from gingham_llvm_cpu import native, system
from gingham_llvm_cpu.device import CpuDevice
from gingham_opencl import device as opencl


@pytest.fixture(params=["llvm_cpu", "opencl"])
def device(request):
    with using(find_device(request.param)) as chosen:
        yield chosen


def test_running_out_of_memory_in_a_step_changes_nothing(device):
    count = State(as_tensor(0))

    @gingham.jit
    def step(row):
        count.write(count.read() + 1)
        return row[:, None] * row

    step(np.ones(4, "float32"))
    with pytest.raises(gingham.OutOfMemoryError, match=rf"{device.name}.*268,435,456 MB.*batch"):
        step(np.ones(2**23, "float32"))
    step(np.ones(4, "float32"))
    assert count.numpy() == 2


def test_a_host_op_that_fails_in_a_step_changes_nothing(device):
    class Fails(primitives.Op):
        fusion = primitives.Fusion.HOST

        def infer(self, x):
            return x.spec

        def reference(self, x):
            raise ArithmeticError

    count = State(as_tensor(0.0))

    @gingham.jit
    def step(x):
        count.write(count.read() + 1)
        return apply(Fails(), x @ x)

    with pytest.raises(ArithmeticError):
        step(np.ones((20, 20), "float32"))
    assert count.numpy() == 0


def test_a_reader_never_sees_half_of_another_threads_step(device):
    first, second = (State(as_tensor(np.zeros(size, "float32"))) for size in (300_000, 200_000))
    stop = threading.Event()

    @gingham.jit
    def advance():
        first.write(first.read() + 1)
        second.write(second.read() + 1)

    @gingham.jit
    def gap(zero):
        return (first.read() + zero).max() - (second.read() + zero).min()

    def train():
        with using(device):
            while not stop.wait(1e-4):
                advance()

    (thread := threading.Thread(target=train)).start()
    try:
        gaps = {float(gap(np.float32(0))) for _ in range(25)}
    finally:
        stop.set()
        thread.join()
    assert gaps == {0}


def test_a_dropped_model_frees_its_weights_and_programs(device):
    model = keras.Sequential([keras.Input((3,)), layers.Dense(2)])
    model.compile("sgd", "mse")
    model.train_on_batch(np.ones((2, 3)), np.ones((2, 2)))
    model.predict_on_batch(np.ones((2, 3)))
    state = weakref.ref(model.weights[0].__gingham_state__())
    del model
    gc.collect()
    assert state() is None


@pytest.mark.filterwarnings("ignore:.*shapes or values")
def test_a_function_keeps_its_signatures_within_a_bound(monkeypatch):
    monkeypatch.setattr("gingham.transforms.signatures.MOST_BYTES", 2**19)
    function = gingham.jit(lambda x: x + len(x))  # It is traced for each length.
    first = weakref.ref(function.compiled_for(np.ones(1)))
    for size in range(2, 100):
        function.compiled_for(np.ones(size))
    assert first() is None


def test_names_never_reach_generated_source(monkeypatch):
    sources = []
    make, build = native.Library, opencl.OpenCLDevice.build
    monkeypatch.setattr(native, "Library", lambda *given: sources.append(given) or make(*given))
    monkeypatch.setattr(opencl.OpenCLDevice, "build", lambda *g: sources.append(g[1:]) or build(*g))
    name = 'Zebra"); }\n#include <x> @évil'
    model = keras.Sequential(
        [keras.Input((7,), name=name + "1"), layers.Dense(13, "selu", name=name)]
    )
    model.compile("adamax", "huber")
    for chosen in (CpuDevice(system.host_machine(), 1), find_device("opencl")):
        sources.clear()
        with using(chosen):
            model.train_on_batch(np.ones((11, 7)), np.ones((11, 13)))
        assert sources
        assert "Zebra" not in repr(sources)


@pytest.mark.parametrize(
    "build",
    [
        lambda: ops.reshape(ops.ones(1), [1] * 33),
        lambda: ops.broadcast_to(ops.ones(1), (2**30, 2**30)),
        lambda: ops.arange(2**31 + 1),
        lambda: apply(primitives.ArgExtreme("max", (0, 1)), ops.ones((2**16, 2**16))),
    ],
)
def test_limits_are_refused_before_any_work(build):
    with pytest.raises(LimitError):
        gingham.jit(build)()


@pytest.mark.full
def test_positions_past_two_to_the_31_do_not_wrap():
    x = np.zeros((2**15 + 1, 2**16), "uint8")
    x[-1, -1] = 7

    @gingham.jit
    def ends(x, row):
        return x.max(), x[row][-1], x[::-1, ::-1][0, 0], x.max(0)[-1], x.max(1)[-1]

    with using("llvm_cpu"):
        assert [int(end) for end in ends(x, np.int32(2**15))] == [7] * 5


@pytest.mark.skipif(sys.platform == "win32", reason="needs SIGINT")
def test_ctrl_c_ends_a_compiled_loop_that_never_would():
    program = """
import os, signal, threading, numpy as np, gingham
from gingham.transforms import while_loop
signal.signal(signal.SIGINT, signal.default_int_handler)
gingham.use("llvm_cpu")
spin = gingham.jit(lambda x: while_loop(lambda v: v > 0, lambda v: v + 1, x))
spin(np.float32(0))
try:
    threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGINT)).start()
    spin(np.float32(1))
except KeyboardInterrupt:
    print(spin(np.float32(-1)))
"""
    assert subprocess.check_output([sys.executable, "-c", program], timeout=300).strip() == b"-1.0"
