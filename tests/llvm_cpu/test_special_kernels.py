"""Short last axes, scatters, top-k and the FFT, at sizes that get their kernels, against NumPy."""

import dataclasses

import numpy as np
import pytest
from keras import ops

import gingham
from gingham.compiler.program import walk
from gingham.core.devices import using
from gingham.testing.fuzz import check_seed
from gingham_llvm_cpu import unrolling
from gingham_llvm_cpu.device import CpuDevice
from llvm_cpu.guard_pages import guarded
from llvm_cpu.test_conformance import device_for, posix

pytestmark = posix
each_instruction_set = pytest.mark.parametrize(
    "name", ["AVX2", *[pytest.param(n, marks=pytest.mark.full) for n in ("SSE", "AVX512", "NEON")]]
)
rng = np.random.default_rng(0)


def run(name, function, *arrays):
    """Return the results, and the names of the ops that have kernels of their own."""
    with using(device_for(name)), guarded():
        jitted = gingham.jit(function)
        found = [x.numpy() for x in jitted(*arrays)]
        steps = walk(jitted.compiled_for(*arrays).executable.plan.main.steps)
    return found, {step.kernel.op.name for step in steps if hasattr(step.kernel, "op")}


@each_instruction_set
@pytest.mark.parametrize("columns", [3, 10])
def test_short_last_axes(name, columns, monkeypatch):
    def compute(m, x, scale):
        raised = m.exp(x - m.max(x, -1, keepdims=True))
        softmax = raised / m.sum(raised, -1, keepdims=True)
        return softmax, m.mean(x * x, 0), m.argmax(x[::-1], -1), x[1:] * scale > 1

    unrolled, unroll = [], unrolling._unrolled
    monkeypatch.setattr(unrolling, "_unrolled", lambda nest: unrolled.append(nest) or unroll(nest))
    x, scale = (rng.standard_normal(shape, "float32") for shape in [(30_011, columns), columns])
    found, _ = run(name, lambda *arrays: compute(ops, *arrays), x, scale)
    assert len(unrolled) >= 3
    for ours, exact in zip(found, compute(np, x.astype("float64"), scale), strict=True):
        np.testing.assert_allclose(ours, exact, 2e-6)


@pytest.mark.parametrize("filters", [(48, 1), (32, 2)])
def test_depthwise_convolutions_in_two_vectors_and_with_a_multiplier(filters):
    x, kernel = (
        rng.standard_normal(n, "float32") for n in [(2, 20, 21, filters[0]), (3, 3, *filters)]
    )
    (found,), kernels = run("AVX2", lambda *arrays: [ops.depthwise_conv(*arrays)], x, kernel)
    windows = np.lib.stride_tricks.sliding_window_view(x.astype("float64"), (3, 3), (1, 2))
    exact = np.einsum("bhwcij,ijcm->bhwcm", windows, kernel).reshape(found.shape)
    assert not kernels
    np.testing.assert_allclose(found, exact, atol=1e-5)


@pytest.mark.parametrize("seed", range(300, 320))
def test_random_graphs_with_every_short_axis_unrolled(seed):
    device = CpuDevice(device_for("SSE").machine, threads=3)
    eager = {"fewest_unrolled": 0, "shuffle_cycles": 0, "task_cycles": 16, "scatter_ratio": 1}
    device.costs = device.maker.costs = dataclasses.replace(device.costs, **eager)
    with guarded(seed):
        check_seed(device, seed)


@each_instruction_set
@pytest.mark.parametrize(("row", "segments"), [((), 50), ((3,), 50), ((37,), 50), ((37,), 40_000)])
def test_segments_with_ids_out_of_range(name, row, segments):
    data = rng.integers(-99, 99, (70_001, *row)).astype("float32")
    ids = rng.integers(-5, segments + 5, len(data), "int32")
    found, kernels = run(
        name, lambda *x: [f(*x, segments) for f in (ops.segment_sum, ops.segment_max)], data, ids
    )
    assert ("partial_scatter" in kernels) == (segments == 50)
    inside = (ids >= 0) & (ids < segments)
    for ours, combine, start in zip(found, (np.add, np.maximum), (0, -np.inf), strict=True):
        exact = np.full((segments, *row), start, "float32")
        combine.at(exact, ids[inside], data[inside])
        np.testing.assert_array_equal(ours, exact)


@each_instruction_set
@pytest.mark.parametrize(("length", "k"), [(8, 2), (8, 8), (1003, 50)])
def test_top_k_puts_nan_first_and_settles_ties_by_position(name, length, k):
    x = rng.integers(-300, 3, (301, length)).astype("float32")
    special = rng.choice([np.nan, -np.nan, np.inf, -np.inf, -0.0], x.shape).astype("float32")
    x = np.where(rng.random(x.shape) < 0.03, special, x)
    x[0] = -np.inf
    (values, positions), kernels = run(name, lambda x: ops.top_k(x, k), x)
    assert kernels == {"heap_top_k"}
    order = np.lexsort([-np.where(np.isnan(x), 0, x), ~np.isnan(x)])[:, :k]
    np.testing.assert_array_equal(positions, order)
    np.testing.assert_array_equal(values, np.take_along_axis(x, order, -1))


@each_instruction_set
@pytest.mark.parametrize(
    "shape", [(5, 2), (21, 400), (2, 70, 45), (3, 7 * 11 * 13), (1, 2**15), (9, 34), (2, 2 * 521)]
)
def test_fourier_transforms(name, shape):
    x, y = rng.standard_normal((2, *shape), "float32")
    found, kernels = run(name, lambda x, y: [*ops.rfft(x), *ops.fft2((x, y))], x, y)
    assert "stockham" in kernels
    exact = np.fft.rfft(x.astype("float64")), np.fft.fft2(x + 1j * y.astype("float64"))
    for real, imaginary, wanted in zip(found[::2], found[1::2], exact, strict=True):
        assert abs(real + 1j * imaginary - wanted).max() < 6e-7 * abs(wanted).max()
