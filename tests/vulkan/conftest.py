"""These tests run on the first Vulkan device: a GPU if there is one, or else Mesa's lavapipe."""

import pytest

from gingham.core.devices import find_device
from gingham.core.devices.discovery import plugins
from vulkan.adapters import as_card, require


def pytest_sessionstart():
    """Load lavapipe before any PoCL: of two LLVMs in a process, only the first works."""
    plugins().named("vulkan")


@pytest.fixture
def device():
    return find_device("vulkan")


@pytest.fixture
def with_matrices():
    has_them = "float16 matrices" in as_card().adapter.features
    require("matrices", "cooperative matrices, as in Mesa 26's lavapipe", has_them)
    assert len(as_card().effective_traits().matrix_units) >= 2
    return as_card()
