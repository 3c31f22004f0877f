"""One set of pipelines for every size of a plan's open extents, through each binding."""

import pytest

from metal.macs import APPLE, shared
from opencl.open_plans import OPEN, check_open, hosted

pytestmark = pytest.mark.usefixtures("faults")


@pytest.mark.parametrize(
    "build", [pytest.param(each, marks=[pytest.mark.full] * (each is not hosted)) for each in OPEN]
)
def test_one_plan_is_right_at_sizes_that_it_never_saw(family, build):
    check_open(shared(APPLE, family), build, *OPEN[build])
