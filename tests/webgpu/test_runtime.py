"""Submissions, transfers, the adapter's limits, and what happens when something fails."""

import gc
import json
import os
import subprocess
import sys
from collections import Counter

import keras
import numpy as np
import pytest

import gingham
from gingham import ops
from gingham.devices import Roles, using
from gingham.errors import DeviceError, OutOfMemoryError
from gingham.ops import Graph, Spec
from gingham.ops.node import parameter
from opencl.graphs import check
from webgpu.adapters import limits, opened, plainest


def small_model():
    keras.utils.set_random_seed(0)
    layers = [keras.Input((6,)), keras.layers.Dense(8, "tanh"), keras.layers.Dense(1)]
    model = keras.Sequential(layers)
    model.compile("adam", "mse")
    x = np.random.default_rng(0).normal(size=(64, 6)).astype("float32")
    return model, x, x[:, :1]


def test_a_model_trains_as_on_the_cpu():
    losses = []
    for device in (plainest(), "llvm_cpu"):
        with using(device):
            model, x, y = small_model()
            losses.append(model.fit(x, y, 16, epochs=4, shuffle=False, verbose=0).history["loss"])
    np.testing.assert_allclose(*losses, rtol=1e-4)


def test_a_step_is_one_submission_and_makes_nothing(device, monkeypatch):
    from gingham_webgpu import gpu, launcher

    x, weight = parameter(Spec((16, 16), "float32")), parameter(Spec((16, 16), "float32"))
    y = ops.Dot("mk", "kn", "mn")(x, weight)
    graph = Graph([x, weight], [ops.Reduce("sum", (0, 1))(y), weight - y * 0.001])
    ones = np.ones((16, 16), "float32")
    run = device.compile(graph, Roles(updated=1)).bind([], [device.upload(ones)])
    for _ in range(10):
        run([device.upload(ones)])
    made, queue = Counter(), device.session().queue
    monkeypatch.setattr(launcher, "_bind_group", lambda *_: made.update(["bind group"]))
    monkeypatch.setattr(gpu.Gpu, "buffer", lambda *_, **__: made.update(["buffer"]))
    before = queue.submitted
    for _ in range(50):
        run([device.upload(ones)])
    assert (queue.submitted - before, made) == (50, {})


def test_bytes_are_read_written_and_moved_at_any_offset(device):
    random, spec = np.random.default_rng(0), Spec((41,), "uint8")
    mirrors = [random.integers(0, 256, 41, "uint8") for _ in range(2)]
    buffers = [device.upload(each) for each in mirrors]
    for start, end, size in random.integers(0, 20, (60, 3)).tolist():
        fresh = random.integers(0, 256, size, "uint8")
        device.write(buffers[0], start, fresh)
        mirrors[0][start:][:size] = fresh
        device.move((buffers[0], end), (buffers[1], start), size)
        mirrors[1][start:][:size] = mirrors[0][end:][:size]
        found = device.read(buffers[1], end, Spec((size,), "uint8"))
        np.testing.assert_array_equal(found, mirrors[1][end:][:size])
    for buffer, mirror in zip(buffers, mirrors, strict=True):
        np.testing.assert_array_equal(device.download(device.copy(buffer, spec), spec), mirror)


def test_large_arrays_pass_through_a_few_blocks(monkeypatch):
    device = opened()
    monkeypatch.setattr("gingham_webgpu.queue._BLOCK_BYTES", 1024)
    array = np.random.default_rng(0).integers(0, 256, 100_003, "uint8")
    buffer = device.upload(array)
    np.testing.assert_array_equal(device.read(buffer, 3, Spec((100_000,), "uint8")), array[3:])
    assert len(device.session().queue._fetched) <= 16


def test_memory_is_reused_after_a_garbage_cycle_and_freed_when_idle():
    device, values = opened(), np.arange(5, dtype="float32")
    cycle = [device.upload(values)]
    cycle.append(cycle)
    del cycle
    gc.collect()
    for _ in range(2):
        device.synchronize()
        found = device.download(device.upload(values), Spec((5,), "float32"))
        np.testing.assert_array_equal(found, values)
        with pytest.raises(OutOfMemoryError):  # It frees all that is idle before it gives up.
            device.allocate(int(device.traits.allocation_bytes) + 1)


def test_groups_fold_into_a_second_axis():
    def long_map(inputs):
        return [inputs.normal((64 * 23 + 1,)) + 1]

    check(opened({"group_size": 64}, limits=limits(groups=5)), long_map)


def test_a_long_loop_outlasts_the_table_of_turns(monkeypatch):
    device = opened({"most_buffers": 8})
    monkeypatch.setattr("gingham_webgpu.launcher._MOST_TURNS", 4)
    monkeypatch.setattr("gingham.gpu.passes.merging.as_one_launch", lambda *_: None)
    x = np.arange(33, dtype="float32").reshape(11, 3)
    with using(device):
        sums = gingham.jit(lambda x: keras.ops.scan(lambda a, b: (a + b, a + b), x[0] * 0, x)[1])
        for _ in range(2):
            np.testing.assert_array_equal(sums(x), x.cumsum(0))


def test_many_operands_fit_eight_bindings():
    def wide_sum(inputs):
        a, b, c, *rest = [inputs.normal((50,)) for _ in range(30)]
        return [ops.Select()(a + b < c, sum(rest[1:14], rest[0]), sum(rest[15:], rest[14]))]

    check(plainest(), wide_sum)


def test_temporaries_spread_over_small_bindings():
    def layers(inputs):
        x, weight = inputs.normal((64, 64)), inputs.normal((64, 64), scale=0.1)
        for _ in range(4):
            x = ops.Tanh()(ops.Dot("mk", "kn", "mn")(x, weight))
        return inputs.with_gradients(x)

    check(opened(limits=limits(binding_bytes=2**15)), layers)


def test_too_large_an_array_names_the_limit_and_leaves_the_weights_whole():
    with using(opened(limits=limits(binding_bytes=2**20))):
        model, x, y = small_model()
        model.train_on_batch(x, y)
        before = model.get_weights()
        with pytest.raises(OutOfMemoryError, match="allows 1 MB in one piece"):
            model.train_on_batch(np.tile(x, (600, 1)), np.tile(y, (600, 1)))
        np.testing.assert_equal(model.get_weights(), before)
        assert np.isfinite(model.train_on_batch(x, y))


def test_a_failed_build_gives_the_cause_and_leaves_the_weights_whole(monkeypatch):
    with using(opened()):
        model, x, y = small_model()
        before = model.get_weights()
        with monkeypatch.context() as patch:
            patch.setattr("gingham_webgpu.wgsl.renderer.Wgsl.preamble", "")
            with pytest.raises(DeviceError, match=r"(?s)could not build.*`zero`") as caught:
                model.train_on_batch(x, y)
        assert len(str(caught.value)) < 800
        np.testing.assert_equal(model.get_weights(), before)
        assert np.isfinite(model.train_on_batch(x, y))


def test_a_lost_device_says_so_at_every_use():
    device, spec = opened(), Spec((4,), "float32")
    from gingham_webgpu.native import lib

    x = parameter(spec)
    run = device.compile(Graph([x], [x + 1]), Roles()).bind([], [])
    buffer = device.upload(np.ones(4, "float32"))
    run([buffer])
    lib.wgpuDeviceDestroy(device.session().gpu.device)
    for use in (
        lambda: run([buffer]),
        lambda: device.download(buffer, spec),
        lambda: device.upload(np.ones(4, "float32")),
        lambda: device.compile(Graph([x], [x * x]), Roles()),
    ):
        with pytest.raises(DeviceError, match="webgpu:0 was lost"):
            use()


def test_a_missing_dtype_is_refused_with_its_layer(device):
    with using(device):
        exact = keras.layers.Lambda(lambda x: keras.ops.cast(x, "float64"), name="exact")
        layers = [keras.Input((3,)), keras.layers.Dense(2), exact]
        with pytest.raises(DeviceError, match=r"has no float64, which .*exact"):
            keras.Sequential(layers).predict(np.ones((2, 3)), verbose=0)
    assert {"int64", "uint64"}.isdisjoint(plainest().traits.dtypes)


@pytest.mark.parametrize("features", [frozenset(), None])
def test_kernels_are_timed_with_timestamps_or_without(device, features):
    device = device if features is None else plainest()
    x = parameter(Spec((1000,), "float32"))
    executable = device.compile(Graph([x], [x + 1]), Roles())
    (step,) = executable.profile([device.upload(np.ones(1000, "float32"))], [], [])
    assert 0 < step.seconds < 60


def test_a_software_adapter_is_never_automatic():
    assert not opened(kind="software").traits.automatic
    assert opened(kind="integrated").traits.automatic


def listed(**variables):
    command = [sys.executable, "-m", "gingham", "devices", "--json"]
    environment = os.environ | {"GINGHAM_DEVICE": "llvm_cpu"} | variables
    done = subprocess.run(command, env=environment, capture_output=True, text=True, check=True)
    assert not done.stderr
    return json.loads(done.stdout)


def test_the_list_of_devices_says_what_differs(device):
    (own,) = [each for each in listed()["devices"] if each["name"] == device.name]
    assert "float64" in own["caveats"][0]


@pytest.mark.skipif(sys.platform != "linux", reason="Only Vulkan's drivers can be hidden")
def test_without_a_driver_it_says_what_to_install(device, tmp_path):
    left_out = listed(VK_DRIVER_FILES=str(tmp_path / "none.json"))["unavailable"]
    (own,) = [each for each in left_out if each["name"] == "webgpu"]
    assert "mesa-vulkan-drivers" in own["fix"]
