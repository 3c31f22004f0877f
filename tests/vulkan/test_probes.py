"""Drivers that claim what they do not do."""

import re

import pytest

from opencl.graphs import PRODUCT, check
from vulkan.adapters import opened


@pytest.fixture
def faulty(device, monkeypatch, tmp_path):
    """Return what opens a device with some features, whose driver miscompiles a pattern."""
    from gingham_vulkan.spirv.assembler import assemble

    def open(pattern, wrong, *features, **traits):
        if not device.adapter.features >= set(features):
            pytest.skip(f"needs {' and '.join(features)}")
        monkeypatch.setenv("GINGHAM_CACHE_DIR", str(tmp_path))
        monkeypatch.setattr(
            "gingham_vulkan.building.assemble", lambda text: assemble(re.sub(pattern, wrong, text))
        )
        return opened(traits, features=frozenset(features))

    return open


def half_product(inputs):
    return [PRODUCT(inputs.normal((20, 30), "float16"), inputs.normal((30, 20), "float16"))]


def test_subgroups_that_shuffle_wrongly_are_left_alone(faulty):
    device = faulty(r"(ShuffleXor .*=)\d+", r"\g<1>1", "subgroups")
    assert device.traits.subgroup_size > 1 == device.effective_traits().subgroup_size


def test_float16_that_converts_wrongly_is_done_with_integers(faulty):
    device = faulty(r"(CompositeExtract @f16 \S+) 0", r"\1 1", "float16")
    assert "float16" not in device.renderer_for(device.traits).features
    check(device, half_product)


@pytest.mark.full
def test_matrices_that_multiply_wrongly_are_left_alone(faulty):
    device = faulty(r"(MatrixLoadKHR \S+ \S+) @u32=1", r"\1 @u32=0", "float16 matrices")
    assert not device.effective_traits().matrix_units
    check(device, half_product)


@pytest.mark.full
def test_matrices_that_are_slower_than_multiply_adds_are_left_alone(faulty, monkeypatch):
    device = faulty("^", "", "float16 matrices", kind="gpu")
    monkeypatch.setattr(
        "gingham_vulkan.probes.product_seconds", lambda on, half: 1 + len(on.traits.matrix_units)
    )
    assert not device.effective_traits().matrix_units


def test_bfloat16_never_goes_to_a_unit_for_float16(device):
    def beyond_float16(inputs):
        return [PRODUCT(*[inputs.normal((32, 32), "bfloat16", scale) for scale in (1e12, 1e-20)])]

    check(opened(features=device.adapter.features - {"bfloat16 matrices"}), beyond_float16)


def test_the_probes_tell_a_driver_that_loses_nan(device, faulty):
    assert not any("NaN" in each for each in device.caveats())
    lossy = faulty(r"FSub @f32 .*", "FSub @f32 @f32=0 @f32=0")
    assert "Its arithmetic can lose NaN and infinity" in lossy.caveats()
