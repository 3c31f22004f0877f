"""What only the second binding needs: rehearsals, a count of launches, and a limit on them."""

from dataclasses import replace

import keras
import numpy as np
import pytest

from gingham.core.devices import using
from gingham.errors import DeviceError
from metal.macs import APPLE, UNRULY, bound, cooperative, opened, trial_of
from metal.standin import machine
from metal.test_plugin_device import DOUBLING, SPEC

pytestmark = pytest.mark.usefixtures("faults")
FAMILY = "metalcompute"


def test_a_launch_that_silently_does_not_run_is_an_error_from_then_on():
    device = opened(APPLE, FAMILY)
    run, arguments = bound(device, DOUBLING)
    machine.launches_to_lose = 1
    for _ in range(2):
        with pytest.raises(DeviceError, match="did not run 1 of its kernels"):
            device.download(run(arguments)[0], SPEC)


def test_a_rehearsal_that_silently_does_not_run_is_an_error():
    device = opened(APPLE, FAMILY)
    machine.launches_to_lose = 1
    with pytest.raises(DeviceError, match="did not run 1 of its kernels"):
        bound(device, DOUBLING)
    DOUBLING.check(device)


def test_groups_that_change_after_the_rehearsal_do_no_work_and_are_an_error(monkeypatch):
    from metal.standin.metalcompute import Function

    device = opened(APPLE, FAMILY)
    run, arguments = bound(device, DOUBLING)
    monkeypatch.setattr(Function, "_group_size", property(lambda _: 128), raising=False)
    with pytest.raises(DeviceError, match="did not run 1 of its kernels"):
        device.download(run(arguments)[0], SPEC)


@pytest.mark.parametrize("sizes", [UNRULY.group_sizes, (128,), (32,)])
def test_groups_of_another_size_are_done_without(sizes, caplog):
    device = opened(replace(UNRULY, group_sizes=sizes), FAMILY)
    trial_of(cooperative).check(device)
    if sizes != (128,):  # Which the templates can be written for.
        assert device.traits.group_size == 1
        [message] = caplog.messages
        assert "metalcompute:0" in message and "without groups" in message


def test_it_stops_between_steps_and_the_weights_can_be_saved(monkeypatch, tmp_path):
    device, other = opened(APPLE, FAMILY), opened(APPLE, FAMILY)
    from gingham_metal.metalcompute import session

    x = np.random.default_rng(0).normal(size=(8, 5)).astype("float32")

    def new_model():
        keras.utils.set_random_seed(0)
        layers = [keras.Input((5,)), keras.layers.Dense(7, "tanh"), keras.layers.Dense(5)]
        model = keras.Sequential(layers)
        model.compile(keras.optimizers.Adam(0.01), "mse")
        return model

    with using(device):
        model = new_model()
        monkeypatch.setattr(session, "MOST_LAUNCHES", session.Queue.leaked + 101)
        with pytest.raises(DeviceError, match=r"stops after [\d,]+ launches.*weights are whole"):
            model.fit(x, x, epochs=200, shuffle=False, verbose=0)
        model.save(tmp_path / "stopped.keras")
    with pytest.raises(DeviceError, match="stops after"):
        DOUBLING.check(other)  # The leak is the process's.

    with using("llvm_cpu"):
        saved, expected = keras.saving.load_model(tmp_path / "stopped.keras"), new_model()
        steps = int(saved.optimizer.iterations.numpy())
        expected.fit(x, x, epochs=steps, shuffle=False, verbose=0)
        assert 1 < steps < 200
        for found, weight in zip(saved.get_weights(), expected.get_weights(), strict=True):
            np.testing.assert_allclose(found, weight, atol=1e-5)
