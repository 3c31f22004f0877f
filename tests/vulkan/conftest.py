"""These tests run on the first Vulkan device: a GPU if there is one, or else Mesa's lavapipe."""

import pytest

from gingham.core.devices import find_device
from gingham.core.devices.discovery import plugins


def pytest_sessionstart():
    """Load lavapipe before any PoCL: of two LLVMs in a process, only the first works."""
    plugins().named("vulkan")


@pytest.fixture
def device():
    return find_device("vulkan")
