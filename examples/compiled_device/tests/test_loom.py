"""Run `pytest` in this folder once the plugin is installed."""

import pytest

from gingham.plugin import find_device
from gingham.plugin.testing import DeviceConformance


@pytest.fixture
def device():
    return find_device("loom")


class TestLoom(DeviceConformance):
    quick = True
    seeds = range(3)
