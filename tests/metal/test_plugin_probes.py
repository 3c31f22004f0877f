"""What a GPU might do differently: each gets a safe variant, or a refusal with the reason."""

from dataclasses import replace

import numpy as np
import pytest

from gingham.errors import DeviceError
from gingham_metal import language
from gingham_metal.matrices import ON_HALVES, ON_SINGLES
from metal.macs import AMD, APPLE, cooperative, offered, opened, trial_of
from metal.standin import machine

pytestmark = pytest.mark.usefixtures("faults")


def test_a_device_is_probed_when_it_is_first_used_and_only_then(caplog, family):
    before = machine.launches
    with offered(APPLE, family=family) as register:
        [device] = register.devices
        assert machine.launches == before and not device.traits.matrix_units
        device.upload(np.zeros(3, "float32"))
    assert device.traits.matrix_units == ON_HALVES and device.traits.subgroup_size == 32
    assert device.traits.group_size == 256 and not caplog.messages
    before = machine.launches
    device.upload(np.zeros(3, "float32"))
    assert machine.launches == before


@pytest.mark.parametrize(
    ("family", "flaw", "reason"),
    [
        ("metalcompute", "honours_safe_math", "fast math, which loses NaN.*macOS 15"),
        ("metal", "honours_precise", "precise math functions are not precise.*tanh"),
    ],
)
def test_wrong_arithmetic_is_refused_every_time(family, flaw, reason):
    with offered(replace(APPLE, **{flaw: False}), family=family) as register:
        [device] = register.devices
        for _ in range(2):
            with pytest.raises(DeviceError, match=f"will not use {family}:0 .*{reason}"):
                device.upload(np.zeros(3, "float32"))


@pytest.mark.parametrize(("size", "keeps_groups"), [(64, True), (32, False)])
def test_a_kernel_may_get_smaller_groups_than_the_probes_did(size, keeps_groups, family):
    device = opened(replace(AMD, simd_width=32, heavy_group_size=size), family)
    assert device.traits.group_size == 256
    trial_of(cooperative).check(device)
    assert (device.traits.group_size > 1) == (keeps_groups or family == "metal")


def test_simd_groups_are_not_even_tried_on_other_makers_gpus(caplog, family):
    device = opened(AMD, family)
    assert not device.traits.matrix_units and device.traits.subgroup_size == 1
    assert not caplog.messages and "without SIMD-group matrices" in device.caveats()[0]
    trial_of(cooperative).check(device)


def test_matrices_that_do_not_launch_are_done_without(caplog, family):
    device = opened(replace(APPLE, simdgroup_matrices=False), family)
    assert not device.traits.matrix_units and "without SIMD-group matrices" in caplog.text
    trial_of(cooperative).check(device)


@pytest.mark.parametrize(
    ("macro", "found", "left"),
    [
        ("simdgroup_load(m, at, pitch, origin, flip) simdgroup_load(m, at, pitch)", "is wrong", ()),
        ("simdgroup_load unheard_of", "could not build", ()),
        ("simdgroup_half8x8 unheard_of", "matrices of halves", ON_SINGLES),
        ("simd_shuffle_xor(value, flip) (value)", "shuffles", ON_HALVES),
    ],
)
def test_what_does_not_work_is_done_without(macro, found, left, monkeypatch, caplog):
    preamble = f"{language.MSL.preamble}\n#define {macro}\n"
    monkeypatch.setattr(language, "MSL", replace(language.MSL, preamble=preamble))
    traits = opened(APPLE).traits
    assert traits.matrix_units == left and (traits.subgroup_size == 1) == (found == "shuffles")
    assert found in caplog.text
