"""These tests run on the first Vulkan device: a GPU if there is one, or else Mesa's lavapipe."""

import pytest

from gingham.core.devices import find_device


@pytest.fixture
def device():
    return find_device("vulkan")
