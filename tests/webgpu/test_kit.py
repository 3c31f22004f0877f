"""The conformance kit, with all that the adapter has and with the least that WebGPU promises."""

import pytest

from gingham.testing import DeviceConformance
from gingham.testing.cases import all_cases
from opencl.graphs import COOPERATIVE, check
from webgpu.adapters import as_gpu, plainest

CASES = {case.name: case for case in all_cases()}
# Where WGSL is unlike C. `gingham check --device webgpu` runs the whole kit.
PARTICULAR = ("elementwise/", "cast/", "accuracy/", "scatter/", "contract/int8", "while/", "case/")


@pytest.mark.full
class TestWithEveryFeature(DeviceConformance):
    quick, seeds = True, range(8)


@pytest.mark.full
class TestWithDefaultLimits(DeviceConformance):
    quick, seeds = True, range(8, 16)

    @pytest.fixture
    def device(self):
        return plainest()


@pytest.mark.full
@pytest.mark.parametrize(
    "name",
    [
        name
        for name, case in CASES.items()
        if name.startswith(PARTICULAR) and case.dtype != "float64" and not case.quick
    ],
)
def test_what_wgsl_does_in_its_own_way(device, name):
    CASES[name].check(device)


@pytest.mark.parametrize(
    "name", ["accuracy/float32", "cast/float16", "elementwise/int8", "scatter/uint8", "scan/nested"]
)
def test_functions_bytes_and_half_floats_need_no_feature(name):
    CASES[name].check(plainest())


@pytest.mark.parametrize("build", COOPERATIVE)
def test_each_template_in_groups_as_large_as_a_gpus(build):
    check(as_gpu(), build)
