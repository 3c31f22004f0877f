"""The default binding: its command buffers, its errors, and what it keeps."""

import gc
import threading
from dataclasses import replace

import numpy as np
import pytest

from gingham.core import ops
from gingham.core.ops import Spec
from gingham.errors import DeviceError
from metal.macs import AMD, APPLE, UNRULY, bound, cooperative, opened, shared, trial_of
from metal.standin import Metal, machine, objc
from metal.test_plugin_device import DOUBLING, SPEC

pytestmark = pytest.mark.usefixtures("faults")
LINKS = 20


@trial_of
def CHAIN(inputs):
    last = x = inputs.normal(SPEC.shape)
    for _ in range(LINKS):
        (last,) = ops.Barrier()(last + x).results()
    return [last]


def counts_in_runs(device, runs):
    """Yield the launches and the command buffers of each run of `CHAIN`."""
    run, arguments = bound(device, CHAIN)
    device.synchronize()
    for _ in range(runs):
        launches, buffers = machine.launches, machine.command_buffers
        [result] = run(arguments)
        counts = machine.launches - launches, machine.command_buffers - buffers
        expected = CHAIN.arrays[0] * (LINKS + 1)
        np.testing.assert_allclose(device.download(result, SPEC), expected, rtol=1e-5)
        yield counts


def test_launches_share_a_command_buffer_once_they_have_been_timed():
    first, second = counts_in_runs(opened(APPLE), 2)
    assert first[0] == first[1] >= LINKS and second == (first[0], 1)


@pytest.mark.parametrize(("seconds", "sharing"), [(0.5, 1), (0.007, 2)])
def test_a_step_that_is_longer_than_the_watchdog_allows_is_cut(seconds, sharing):
    device = opened(replace(APPLE, watchdog_seconds=seconds * LINKS / 2))
    machine.launch_seconds = seconds
    *_, (launches, buffers) = counts_in_runs(device, 3)
    assert buffers == -(-launches // sharing)


def test_launches_that_have_grown_slow_are_timed_again():
    counts = counts_in_runs(opened(APPLE), 4)
    next(counts), next(counts)
    machine.launch_seconds = 0.02
    (_, before), (launches, after) = counts
    assert (before, after) == (1, launches)


def test_pipelines_are_made_once():
    device = opened(APPLE)
    run, arguments = bound(device, CHAIN)
    before = machine.pipelines
    run(arguments)
    CHAIN.check(device)
    assert machine.pipelines == before


@pytest.mark.parametrize("has_timers", [True, False])
def test_a_profile_has_the_gpus_own_times_or_else_the_hosts(has_timers):
    device = opened(replace(APPLE, has_timers=has_timers))
    machine.launch_seconds = 1.5
    executable = device.compile(DOUBLING.graph, DOUBLING.roles)
    [step] = executable.profile([device.upload(DOUBLING.arrays[0])], [], [])
    assert step.seconds > 0 and (step.seconds == 1.5) == has_timers


def test_groups_are_exact_and_maths_is_safe_whatever_the_source_can_ask_for(caplog):
    device = opened(replace(UNRULY, honours_safe_math=False))
    trial_of(cooperative).check(device)
    assert device.traits.group_size == 256 and device.traits.matrix_units and not caplog.messages


@pytest.mark.parametrize(("gpu", "is_private"), [(APPLE, False), (AMD, True)])
def test_only_a_discrete_card_has_private_memory(gpu, is_private):
    buffer = shared(gpu).upload(np.zeros(3, "float32"))
    assert (buffer.memory.handle.contents() is None) == is_private


def test_a_long_copy_is_cut_for_the_watchdog():
    device = opened(replace(AMD, detects_races=False))
    array, before = np.arange(2**22 + 3, dtype="int32"), machine.command_buffers
    np.testing.assert_array_equal(
        device.download(device.upload(array), Spec(array.shape, "int32")), array
    )
    assert machine.command_buffers - before >= 3


def test_more_arguments_than_metal_takes_inline_go_in_a_buffer(monkeypatch):
    device = shared(APPLE)
    from gingham_metal.pyobjc.session import api

    monkeypatch.setattr(api, "_MOST_INLINE_BYTES", 8)
    monkeypatch.delattr(Metal.MTLComputeCommandEncoder, "setBytes_length_atIndex_")
    DOUBLING.check(device)


@pytest.mark.parametrize("gpu", [APPLE, AMD], ids=["shared", "private"])
def test_a_fault_is_an_error_from_then_on(gpu):
    device = opened(gpu)
    run, arguments = bound(device, CHAIN)
    [earlier] = run(arguments)
    device.synchronize()
    machine.failures = ["Caused GPU Address Fault Error", "Ignored (for causing prior errors)"]
    for use in (
        lambda: device.download(run(arguments)[0], SPEC),
        lambda: device.download(earlier, SPEC),
        lambda: run(arguments),
        device.synchronize,
    ):
        with pytest.raises(DeviceError, match=r"metal:0 did not finish.*Address Fault.*trusted"):
            use()


def test_a_timeout_stops_a_loop_that_reads_nothing():
    device = opened(APPLE)
    run, arguments = bound(device, DOUBLING)
    machine.launch_seconds = 3
    with pytest.raises(DeviceError, match=r"GPU Timeout.*smaller batch_size"):
        for _ in range(5):
            run(arguments)


def test_a_command_buffer_that_cannot_be_made_is_an_error_from_then_on(monkeypatch):
    device = opened(APPLE)
    run, arguments = bound(device, DOUBLING)
    with monkeypatch.context() as patch:
        patch.setattr(Metal.MTLCommandQueue, "commandBuffer", lambda self: None)
        with pytest.raises(DeviceError, match="could not make a command buffer"):
            run(arguments)
    with pytest.raises(DeviceError, match="could not make a command buffer"):
        device.synchronize()


def test_a_thread_uploads_while_another_waits(monkeypatch):
    device, wait = opened(APPLE), Metal.MTLCommandBuffer.waitUntilCompleted
    run, arguments = bound(device, DOUBLING)
    device.upload(DOUBLING.arrays[0])
    uploader = threading.Thread(target=device.upload, args=[DOUBLING.arrays[0]])

    def waiting(commands):
        uploader.start()
        uploader.join(60)
        assert not uploader.is_alive()
        wait(commands)

    [result] = run(arguments)
    monkeypatch.setattr(Metal.MTLCommandBuffer, "waitUntilCompleted", waiting)
    device.download(result, SPEC)
    assert uploader.ident


@pytest.mark.parametrize("steps", [300, pytest.param(20_000, marks=pytest.mark.full)])
@pytest.mark.parametrize("gpu", [APPLE, AMD], ids=["shared", "private"])
def test_nothing_is_kept_from_step_to_step(gpu, steps):
    def descent(inputs):
        x, weights = inputs.normal((64,)), inputs.normal((64,))
        loss = ops.Reduce("sum", (0,))(x * weights)
        inputs.update(weights, weights - x * loss * 1e-3)
        return [loss]

    device, trial = opened(gpu), trial_of(descent)
    run = device.compile(trial.graph, trial.roles).bind([], [device.upload(trial.arrays[1])])

    def objects_after(count):
        for step in range(count):
            [loss] = run([device.upload(trial.arrays[0])])
            if step % 10 == 9:
                device.download(loss, Spec((), "float32"))
        gc.collect()
        return len(objc.live), len(gc.get_objects())

    (metal, python), (later_metal, later_python) = objects_after(100), objects_after(steps)
    assert later_metal <= metal and later_python - python < 100
    assert not machine.never_released
