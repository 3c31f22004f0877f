"""The plugin where its bindings are missing, and what the manual says of it."""

import sys
from pathlib import Path

import pytest

import gingham_metal.metalcompute
import gingham_metal.pyobjc
from gingham.core.devices import DeviceRegistrar
from gingham.core.devices.discovery import installed

STANDING = "tested under emulation, not yet on Apple hardware"
COMMAND = "gingham check --device metal --json"


@pytest.fixture
def left_out(monkeypatch):
    def on(system, plugin=gingham_metal):
        for name in ("Metal", "metalcompute"):
            monkeypatch.setitem(sys.modules, name, None)
        for package in (gingham_metal.pyobjc, gingham_metal.metalcompute):
            monkeypatch.delitem(sys.modules, f"{package.__name__}.api", raising=False)
            monkeypatch.delattr(package, "api", raising=False)
        monkeypatch.setattr(sys, "platform", system)
        plugin.register_devices(register := DeviceRegistrar())
        assert not register.devices
        return register.left_out

    return on


def test_it_is_found_through_its_entry_point():
    assert [entry.load() for entry in installed() if entry.name == "metal"] == [gingham_metal]


@pytest.mark.parametrize("system", ["linux", "win32"])
def test_other_systems_are_told_that_it_needs_macos(left_out, system):
    [item] = left_out(system)
    assert "needs macOS" in item.reason and STANDING in item.reason and COMMAND in item.fix
    assert not left_out(system, gingham_metal.metalcompute)


def test_a_mac_without_the_binding_is_told_to_install_it(left_out):
    [item] = left_out("darwin")
    assert "PyObjC does not load" in item.reason and "pyobjc-framework-Metal" in item.fix
    [item] = left_out("darwin", gingham_metal.metalcompute)
    assert item.name == "metalcompute" and item.fix == "pip install metalcompute"


def test_the_manual_says_the_same():
    text = (Path(__file__).parents[2] / "docs" / "metal.md").read_text("utf-8")
    assert STANDING in " ".join(text.split()) and COMMAND in text
