"""The manual's way to a compiled device: its example passes the kit, and its names are listed."""

import importlib
import pkgutil
import re
from pathlib import Path

import pytest

from gingham import plugin
from gingham.plugin.testing import DeviceConformance

ROOT = Path(__file__).parents[2]


@pytest.fixture
def device(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples" / "compiled_device" / "src")
    importlib.import_module("gingham_loom").register_devices(found := plugin.DeviceRegistrar())
    return found.devices[0]


class TestLoom(DeviceConformance):
    quick, seeds = True, range(10)


def test_the_manual_lists_every_public_name_of_the_plugin_api():
    manual = (ROOT / "docs" / "plugins.md").read_text("utf-8")
    listed, module = {}, None
    for first, names in re.findall(
        r"^\| (`gingham\.plugin\S*`|) ?\| (.*) \|$", manual, re.MULTILINE
    ):
        module = first.strip("`") or module
        listed.setdefault(module, set()).update(re.findall(r"`(\w+)`", names))
    submodules = [each.name for each in pkgutil.iter_modules(plugin.__path__, "gingham.plugin.")]
    modules = map(importlib.import_module, ["gingham.plugin", *submodules])
    assert listed == {module.__name__: set(module.__all__) for module in modules}
