"""These tests run on the first OpenCL device: a GPU if there is one, or else PoCL's CPU."""

import os

import pytest

from gingham.core.devices import find_device

# PoCL spends over a second optimising each kernel, which then runs for a millisecond.
os.environ.setdefault("POCL_EXTRA_BUILD_FLAGS", "-cl-opt-disable")


@pytest.fixture
def device():
    return find_device("opencl")
