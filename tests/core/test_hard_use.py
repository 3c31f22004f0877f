"""Laziness, aliasing, threads, fork and Ctrl-C."""

import multiprocessing
import os
import signal
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from gingham import DeviceError, grad, jit
from gingham.core import ops
from gingham.core.devices import Interpreter, Traits, find_device, using
from gingham.core.ops.graph import ancestors
from gingham.tensor import State, apply, as_tensor
from gingham.transforms import cond, scan, while_loop

LARGE = (600, 2000)  # Past the sizes that NumPy computes at once.


class Counting(Interpreter):
    def __init__(self, kernels=()):
        super().__init__("counting", "", Traits(), dict(kernels))
        self.graphs = []

    def compile(self, graph, roles):
        self.graphs.append(graph)
        return super().compile(graph, roles)


@pytest.fixture(autouse=True)
def usual_laziness(monkeypatch):
    monkeypatch.delenv("GINGHAM_COMPILE_ALL", raising=False)


def test_small_work_is_not_compiled_unless_asked(monkeypatch):
    with using(Counting()) as device:
        assert ((as_tensor([1.0]) + 1).item(), len(device.graphs)) == (2, 0)
        monkeypatch.setenv("GINGHAM_COMPILE_ALL", "1")
        assert ((as_tensor([1.0]) + 1).item(), len(device.graphs)) == (2, 1)


def test_large_work_is_put_off_and_compiled_once_whatever_its_scalars():
    x = as_tensor(np.ones(LARGE, "float32"))
    with using(Counting()) as device:
        y = (x * 5 + 7).max()
        assert not device.graphs
        assert y.item() == 12
        assert [(x * factor + 7).max().item() for factor in (6, 8)] == [13, 15]
        assert len(device.graphs) == 1


def test_a_python_loop_cannot_grow_a_graph_without_bound():
    x = as_tensor(np.ones(LARGE, "float32")).max()
    for _ in range(10_000):
        x = x + 1
    assert len(ancestors([x.node])) < 5000
    assert x.item() == 10_001


def test_an_eager_training_loop_lets_go_of_old_steps():
    weight, batches = State(as_tensor([1.0, 2.0])), []
    for _ in range(5):
        batch = as_tensor([0.5, 0.25])
        batches.append(weakref.ref(batch.storage.host))
        (gradient,) = grad(lambda x: (weight.read() * x) ** 2, [weight])(batch)
        weight.write(weight.read() - gradient)
    assert [batch() is None for batch in batches[:3]] == [True] * 3


@pytest.mark.parametrize("error", [DeviceError, np.linalg.LinAlgError])
def test_work_that_fails_does_not_spoil_other_tensors(error):
    def refuse(*_):
        raise error("No.")

    x = as_tensor(np.ones(LARGE, "float32"))
    with using(Counting({ops.Sin: refuse})):
        bad, good = apply(ops.Sin(), x), (x + 1).max()
        assert good.item() == 2
        with pytest.raises(error):
            bad.numpy()


@pytest.mark.parametrize("shape", [(2, 3), LARGE])
def test_tensors_never_share_a_users_array(shape):
    array = np.ones(shape, "float32")
    tensors = [as_tensor(array), as_tensor(0.0) + array, jit(lambda x: x)(array)]
    array[...] = 5
    for tensor in tensors:
        tensor.numpy()[...] = 6
        np.array(tensor)[...] = 7
        assert not np.asarray(tensor).flags.writeable
        assert (tensor.numpy() == 1).all()


def test_an_update_in_place_leaves_earlier_values_alone():
    first = as_tensor(np.zeros(LARGE, "float32"))
    weight, twin = State(first), State(first)
    step = jit(lambda: weight.write(weight.read() + 1))
    step()
    held = [weight.numpy(), weight.read(), weight.read() * 1, np.asarray(weight.read())]
    step()
    step()
    assert [np.max(np.asarray(x)) for x in (first, twin.read(), *held, weight.read())] == [
        0,
        0,
        1,
        1,
        1,
        1,
        3,
    ]


def test_threads_share_a_function_and_lose_no_update():
    count = State(as_tensor(0))
    step, square = jit(lambda: count.write(count.read() + 1)), jit(grad(lambda x: x * x))

    def work(number):
        step()
        return square(np.full(3, number, "float32")).tolist()

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(work, range(200))) == [[2 * number] * 3 for number in range(200)]
    assert count.numpy() == 200


def test_a_trace_in_one_thread_leaves_the_others_eager():
    weight = State(as_tensor(1.0))

    @jit
    def step(x):
        weight.write(x)
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(lambda: (weight.read() + 1).item()).result()

    assert step(as_tensor(5.0)) == 2


@pytest.mark.skipif(not hasattr(os, "fork"), reason="This system cannot fork.")
@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("stage", ["tracing", "compiling"])
def test_a_child_forked_while_another_thread_is_busy_can_work(stage):
    parent, busy, resume = os.getpid(), threading.Event(), threading.Event()

    def pause_at(reached):
        if reached == stage and os.getpid() == parent:
            busy.set()
            resume.wait()

    class Slow(Counting):
        def compile(self, graph, roles):
            pause_at("compiling")
            return super().compile(graph, roles)

    device, function = Slow(), jit(lambda x: (pause_at("tracing"), x + 1)[1])

    def work():
        with using(device):
            assert function(as_tensor(1)).item() == 2

    with ThreadPoolExecutor(1) as pool:
        in_thread = pool.submit(work)
        busy.wait()
        child = multiprocessing.get_context("fork").Process(target=work)
        child.start()
        resume.set()
        child.join(30)
        child.kill()
    in_thread.result()
    assert child.exitcode == 0


def test_ctrl_c_waits_for_the_end_of_the_step(ctrl_c):
    def interrupting(device, node, x):
        signal.raise_signal(signal.SIGINT)
        return -x

    a, b = State(as_tensor(1)), State(as_tensor(2))
    step = jit(lambda: (a.write(-a.read()), b.write(b.read() + 1)))
    with using(Counting({ops.Negative: interrupting})), pytest.raises(KeyboardInterrupt):
        step()
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    assert (a.numpy(), b.numpy()) == (-1, 3)
    step()
    assert (a.numpy(), b.numpy()) == (1, 4)


@pytest.mark.parametrize("device", ["llvm_cpu", "opencl:0"])
@pytest.mark.parametrize("is_counted", [False, True])
def test_ctrl_c_stops_a_sampling_loop_and_puts_its_seed_back(device, is_counted, ctrl_c):
    seed, turns = State(as_tensor(0)), 2**31 - 1  # Minutes, at the least.

    def turn(x):
        seed.write(seed.read() + 1)
        return (x @ x + seed.read()) % 3

    @jit
    def sample(x, goes_on):
        def loop():
            if is_counted:
                return scan(lambda x, _: (turn(x), None), x, None, turns)[0]
            return while_loop(lambda _: seed.read() < turns, turn, x)

        return cond(goes_on, loop, lambda: turn(x))

    with using(find_device(device, "the test")):
        sample(x := np.ones((8, 8), "float32"), np.False_)
        with pytest.raises(KeyboardInterrupt):
            threading.Timer(0.2, signal.raise_signal, [signal.SIGINT]).start()
            sample(x, np.True_)
        assert seed.numpy() == 1
        sample(x, np.False_)
    assert seed.numpy() == 2


def test_threads_meet_new_shapes_while_others_run_known_ones():
    double, interval = jit(lambda x: x + x), sys.getswitchinterval()

    def run(sizes):
        with using(find_device("numpy", "the test")):
            return all(double(np.ones(size, "float32")).numpy().sum() == 2 * size for size in sizes)

    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(3) as pool:
            assert all(pool.map(run, [[*range(30)] * 100, range(30, 300), range(300, 30, -1)]))
    finally:
        sys.setswitchinterval(interval)


def test_ctrl_c_while_tracing_leaves_the_thread_usable(ctrl_c):
    interrupts = [KeyboardInterrupt]

    @jit
    @grad
    def function(x):
        if interrupts:
            raise interrupts.pop()
        return x * x

    with pytest.raises(KeyboardInterrupt):
        function(as_tensor(1.0))
    assert function(as_tensor(3.0)).item() == 6
