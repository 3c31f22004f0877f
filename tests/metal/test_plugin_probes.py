"""What a GPU might do differently: each gets a safe variant, or a refusal with the reason."""

from dataclasses import replace

import numpy as np
import pytest

from gingham.errors import DeviceError
from gingham_metal import language
from gingham_metal.matrices import DEALT_MATRICES, SIMDGROUP_MATRICES
from metal.macs import AMD, APPLE, UNRULY, cooperative, offered, opened, trial_of
from metal.standin import machine

pytestmark = pytest.mark.usefixtures("faults")


def test_a_device_is_probed_when_it_is_first_used_and_only_then(caplog):
    before = machine.launches
    with offered(APPLE) as register:
        [device] = register.devices
        assert machine.launches == before and not device.traits.matrix_units
        device.upload(np.zeros(3, "float32"))
    assert device.traits.matrix_units == (SIMDGROUP_MATRICES, DEALT_MATRICES)
    assert device.traits.group_size == 256 and not caplog.messages
    before = machine.launches
    device.upload(np.zeros(3, "float32"))
    assert machine.launches == before


@pytest.mark.parametrize(
    ("flaw", "reason"),
    [
        ("honours_safe_math", "fast math, which loses NaN.*macOS 15"),
        ("honours_precise", "precise math functions are not precise.*tanh"),
    ],
)
def test_wrong_arithmetic_is_refused_every_time(flaw, reason):
    with offered(replace(APPLE, **{flaw: False})) as register:
        [device] = register.devices
        for _ in range(2):
            with pytest.raises(DeviceError, match=f"will not use metal:0 .*{reason}"):
                device.upload(np.zeros(3, "float32"))


@pytest.mark.parametrize("sizes", [UNRULY.group_sizes, (128,), (32,)])
def test_groups_of_another_size_are_done_without(sizes, caplog):
    device = opened(replace(UNRULY, group_sizes=sizes))
    trial_of(cooperative).check(device)
    if sizes != (128,):  # Which the templates can be written for.
        assert device.traits.group_size == 1
        [message] = caplog.messages
        assert "metal:0" in message and "without groups" in message


@pytest.mark.parametrize(("size", "keeps_groups"), [(64, True), (32, False)])
def test_a_kernel_may_get_smaller_groups_than_the_probes_did(size, keeps_groups):
    device = opened(replace(AMD, simd_width=32, heavy_group_size=size))
    assert device.traits.group_size == 256
    trial_of(cooperative).check(device)
    assert (device.traits.group_size > 1) == keeps_groups


def test_matrices_are_not_even_tried_on_other_makers_gpus(caplog):
    device = opened(AMD)
    assert not device.traits.matrix_units and not caplog.messages
    trial_of(cooperative).check(device)


def test_matrices_that_do_not_launch_are_done_without(caplog):
    device = opened(replace(APPLE, simdgroup_matrices=False))
    assert not device.traits.matrix_units and "without SIMD-group matrices" in caplog.text
    trial_of(cooperative).check(device)


@pytest.mark.parametrize(
    ("macro", "found"),
    [
        ("simdgroup_load(m, at, pitch, origin, flip) simdgroup_load(m, at, pitch)", "is wrong"),
        ("simdgroup_load unheard_of", "could not build"),
    ],
)
def test_matrices_that_do_not_work_are_done_without(macro, found, monkeypatch, caplog):
    preamble = f"{language.MSL.preamble}\n#define {macro}\n"
    monkeypatch.setattr(language, "MSL", replace(language.MSL, preamble=preamble))
    assert not opened(APPLE).traits.matrix_units
    assert found in caplog.text
