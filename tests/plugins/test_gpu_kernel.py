"""Hand-written kernels on GPUs: the example in the kernel IR, and one on the device's buffers."""

import importlib
from pathlib import Path

import numpy as np
import pytest
from scipy.special import logsumexp

from gingham.core import ops
from gingham.core.devices import Roles, find_device
from gingham.core.devices.device import SelectiveKernel
from gingham.core.ops import Graph, Spec
from gingham.core.ops.node import parameter
from gingham.errors import DeviceError
from metal.macs import APPLE, shared, trial_of
from metal.standin import machine

EXAMPLE = Path(__file__).parents[2] / "examples" / "gpu_kernel" / "src"


@pytest.fixture
def example(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLE)
    return importlib.import_module("gingham_peak")


@pytest.fixture(params=["opencl", "metal"])
def gpu(request):
    yield shared(APPLE) if request.param == "metal" else find_device("opencl")
    machine.raise_fault()


def with_example(device, example, monkeypatch, family=None):
    def register(op, own_family, kernel, accepts):
        if own_family == (family or device.family):
            monkeypatch.setitem(device.kernels, op, SelectiveKernel(kernel, accepts))

    example.register_kernels(register)
    return device


def run(device, build, array):
    """Return the result, and where each step's code came from."""
    x = parameter(Spec(array.shape, array.dtype.name))
    graph, buffers = Graph([x], [build(x)]), [device.upload(array)]
    executable = device.compile(graph, Roles())
    (result,) = executable.bind([], [])(buffers)
    sources = {step.source for step in executable.profile(buffers, [], [])}
    return device.download(result, graph.outputs[0].spec), sources


def test_the_example_runs_as_part_of_a_program(gpu, example, monkeypatch):
    device = with_example(gpu, example, monkeypatch)
    rows = np.random.default_rng(0).normal([[0], [-1e4], [90]], 5, (3, 701)).astype("float32")
    result, sources = run(device, lambda x: example.LogSumExp()(x + x), rows)
    np.testing.assert_allclose(result, logsumexp(2 * rows.astype("float64"), -1), rtol=1e-6)
    assert sources == {"generated", "hand-written"}


def test_the_example_declines_other_dtypes_and_has_a_gradient(example, monkeypatch):
    device = with_example(find_device("opencl"), example, monkeypatch)
    assert run(device, example.LogSumExp(), np.ones((2, 5), "float16"))[1] == {"generated"}
    trial_of(
        lambda inputs: inputs.with_gradients(example.LogSumExp()(inputs.normal((4, 9))))
    ).check(device)


def test_a_device_without_a_renderer_says_so(example, monkeypatch):
    device = with_example(find_device("llvm_cpu"), example, monkeypatch, family="opencl")
    with pytest.raises(DeviceError, match="written in the kernel IR, which llvm_cpu does not"):
        run(device, example.LogSumExp(), np.ones((2, 5), "float32"))


def test_a_kernel_on_buffers_makes_no_trip_through_the_host(gpu, monkeypatch):
    def identity(device, node, buffer):
        return device.copy(buffer, node.spec)

    device, x = gpu, parameter(Spec((2, 3), "float32"))
    monkeypatch.setitem(device.kernels, ops.Floor, identity)
    graph = Graph([x], [ops.Floor()(ops.Floor()(x * 2) + ops.Floor()(x + 1))])
    start, buffer = (
        device.compile(graph, Roles()).bind([], []),
        device.upload(np.full((2, 3), 0.25, "float32")),
    )
    with monkeypatch.context() as patch:
        for transfer in ("read", "write", "upload"):
            patch.setattr(device, transfer, lambda *arguments: pytest.fail("The host was used."))
        (result,) = start([buffer])
    assert (device.download(result, x.spec) == 1.75).all()
