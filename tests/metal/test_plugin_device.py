"""Memory, waiting, launching and limits, under both bindings."""

import functools
import operator
import os
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import gingham_metal
from gingham.core import ops
from gingham.core.ops import Spec
from gingham.errors import DeviceError, OutOfMemoryError
from metal.macs import AMD, APPLE, LANGUAGES, MATMUL, bound, offered, opened, shared, trial_of
from metal.standin import machine

pytestmark = pytest.mark.usefixtures("faults")
SPEC = Spec((64,), "float32")
DOUBLING = trial_of(lambda inputs: [inputs.normal(SPEC.shape) * 2])


@pytest.fixture
def device(family):
    return shared(APPLE, family)


def unwaited(buffer):
    handle = buffer.memory.handle
    return np.frombuffer(getattr(handle, "_memory", handle), "float32")[: SPEC.shape[0]]


def launches_in(device, build):
    trial = trial_of(build)
    trial.check(device)
    run, arguments = bound(device, trial)
    before = machine.launches
    run(arguments)
    return machine.launches - before


@pytest.mark.parametrize("reading", ["download", "copy", "synchronize"])
def test_a_run_does_not_wait_and_a_read_does(reading, family):
    device, expected = opened(APPLE, family), DOUBLING.arrays[0] * 2
    run, arguments = bound(device, DOUBLING)
    [result] = run(arguments)
    device.upload(expected[:3])
    assert not np.array_equal(unwaited(result), expected)
    found = {
        "download": lambda: device.download(result, SPEC),
        "copy": lambda: device.download(device.copy(result, SPEC), SPEC),
        "synchronize": lambda: device.synchronize() or unwaited(result),
    }[reading]()
    np.testing.assert_array_equal(found, expected)


def test_a_write_waits_for_the_kernels_that_read_the_buffer(device):
    run, [x] = bound(device, DOUBLING)
    [result] = run([x])
    device.write(x, 0, np.zeros(64, "float32"))
    np.testing.assert_array_equal(device.download(result, SPEC), DOUBLING.arrays[0] * 2)


@pytest.mark.parametrize("deferred", [True, False])
def test_uploads_reuse_memory_but_none_that_a_kernel_has_yet_to_read(deferred, family):
    device = opened(replace(APPLE, deferred=deferred), family)
    run, _ = bound(device, DOUBLING)
    results, serials = [], set()
    for value in range(100):
        x = device.upload(np.full(64, value, "float32"))
        results += run([x])
        serials.add(x.memory.serial)
        del x
    assert [device.download(each, SPEC)[0] for each in results] == list(range(0, 200, 2))

    def step():
        x = device.upload(np.zeros(64, "float32"))
        run([x])
        return x.memory.serial

    assert len({step() for _ in range(100)}) < 10


def test_transfers_copy_once(device):
    array = np.arange(2**20, dtype="float32").reshape(1024, 1024).T
    spec = Spec(array.shape, "float32")
    tracemalloc.start()
    try:
        copy = device.copy(device.upload(array), spec)
        assert tracemalloc.get_traced_memory()[1] < array.nbytes / 4
        found = device.download(copy, spec)
        assert tracemalloc.get_traced_memory()[1] < array.nbytes * 1.25
    finally:
        tracemalloc.stop()
    np.testing.assert_array_equal(found, array)
    assert not np.shares_memory(found, unwaited(copy))


def test_empty_arrays_have_buffers_and_no_launches(device):
    spec = Spec((3, 0), "float32")
    empty = device.copy(device.upload(np.zeros((3, 0), "float32")), spec)
    assert device.download(empty, spec).shape == (3, 0)
    assert launches_in(device, lambda inputs: [inputs.normal((3, 0)) + 1]) == 0
    trial_of(lambda inputs: [MATMUL(inputs.normal((3, 0)), inputs.normal((0, 5)))]).check(device)


def test_a_dense_layer_is_one_launch(device):
    def layer(inputs):
        product = MATMUL(inputs.normal((32, 24)), inputs.normal((24, 16)))
        return [ops.Tanh()(product * 2 + 1)]

    assert launches_in(device, layer) == 1


def test_small_kernels_share_launches_of_at_most_31_buffers(device):
    def negations(count):
        return launches_in(device, lambda inputs: [-inputs.normal((2 + n,)) for n in range(count)])

    most = {"metal": 15, "metalcompute": 14}[device.family]
    assert (negations(most), negations(most + 1)) == (1, 2)


def test_fusion_stops_short_of_32_buffers(device):
    def total(inputs):
        return [functools.reduce(operator.add, [inputs.normal((9,)) for _ in range(70)])]

    def epilogue(inputs):
        product = MATMUL(inputs.normal((5, 6)), inputs.normal((6, 7)))
        return [product * inputs.normal((5, 7)) for _ in range(20)]

    def concatenation(inputs):
        return [ops.Concatenate(0)(*[inputs.normal((3,)) for _ in range(40)])]

    for build in (total, epilogue, concatenation):
        assert 1 < launches_in(device, build) <= 5


def test_float64_is_refused_with_advice(device):
    trial = trial_of(lambda inputs: [inputs.normal((3,), "float64") * 2])
    with pytest.raises(DeviceError, match=rf"{device.name} has no float64.*Use float32"):
        trial.check(device)


@pytest.mark.parametrize("size", [APPLE.largest_buffer_bytes + 1, APPLE.working_set_bytes + 1])
def test_too_much_memory_is_refused_and_the_device_goes_on(device, size):
    with pytest.raises(OutOfMemoryError, match=rf"{device.name}.*batch_size"):
        device.allocate(size)
    DOUBLING.check(device)


def test_the_compilers_complaint_is_passed_on(monkeypatch, family):
    device, language = opened(APPLE, family), LANGUAGES[family]
    monkeypatch.setattr(language, "MSL", replace(language.MSL, preamble="double x;"))
    with pytest.raises(DeviceError, match=r"could not build(?s:.*)'double' is not supported"):
        DOUBLING.check(device)


def test_threads_share_a_program(device):
    run, _ = bound(device, DOUBLING)

    def doubled(value):
        return device.download(run([device.upload(np.full(64, value, "float32"))])[0], SPEC)[0]

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(doubled, range(200))) == list(range(0, 400, 2))


def test_a_forked_child_is_told_to_spawn(device, monkeypatch):
    run, arguments = bound(device, DOUBLING)
    monkeypatch.setattr(os, "getpid", lambda: -1)
    with pytest.raises(DeviceError, match=r"after a fork.*spawn"):
        run(arguments)


def test_each_gpu_is_a_device(family):
    with offered(AMD, APPLE, family=family) as register:
        assert [device.name for device in register.devices] == [f"{family}:0", f"{family}:1"]
        for device in register.devices:
            DOUBLING.check(device)
    assert [bool(device.traits.matrix_units) for device in register.devices] == [False, True]


def test_a_profile_names_each_launch(device):
    executable = device.compile(DOUBLING.graph, DOUBLING.roles)
    [step] = executable.profile([device.upload(DOUBLING.arrays[0])], [], [])
    assert step.source == "generated" and step.seconds > 0


@pytest.mark.parametrize("gpu", [APPLE, AMD], ids=["shared", "private"])
def test_bytes_move_between_any_offsets(gpu, family):
    device, random = shared(gpu, family), np.random.default_rng(0)
    source, expected = random.integers(0, 256, (2, 3000), "uint8")
    old, new = device.upload(source), device.upload(expected)
    for start, to, size in [(0, 0, 0), (16, 32, 2049), (1, 17, 40), (7, 2990, 10), (32, 5, 1)]:
        device.move((old, start), (new, to), size)
        device.write(new, to + size // 2, source[:3][: size // 2])
        expected[to : to + size] = source[start : start + size]
        expected[to + size // 2 :][: min(3, size // 2)] = source[:3][: size // 2]
        np.testing.assert_array_equal(device.read(new, 1, Spec((2999,), "uint8")), expected[1:])


def test_a_read_that_has_started_does_not_see_later_writes(device):
    buffer = device.upload(np.array([1, 2], "int32"))
    read = device.start_reading(buffer, 4, Spec((), "int32"))
    device.write(buffer, 4, np.array([3], "int32"))
    assert (read(), device.read(buffer, 4, Spec((), "int32"))) == (2, 3)


@pytest.mark.parametrize(
    ("module", "folder"), [("metalcompute", "metalcompute"), ("Metal", "pyobjc")]
)
def test_one_module_knows_each_binding(module, folder):
    root = Path(gingham_metal.__file__).parent
    knowing = [path for path in root.rglob("*.py") if f"\nimport {module}\n" in path.read_text()]
    assert knowing == [root / folder / "api.py"]
