"""A plugin that is broken is reported and skipped, and costs no other plugin anything."""

import pytest

from gingham import plugin
from gingham.core import ops
from gingham.core.devices.discovery import Plugins

PREAMBLE = "from fakes import *\n"
BROKEN = {
    "absent": ("import no_such_driver", "No module named 'no_such_driver'"),
    "exiting": ("raise SystemExit('no driver')", "SystemExit: no driver"),
    "future": ("GINGHAM_API = 2", "GINGHAM_API is 2, and this gingham has version 1"),
    "unversioned": ("", "GINGHAM_API is None"),
    "misspelt": (PREAMBLE + "@plugin.hookimpl\ndef register_device(register): ...", "unknown hook"),
    "raising": (
        PREAMBLE + "@plugin.hookimpl\ndef register_devices(register): raise OSError('no ICD')",
        "OSError: no ICD",
    ),
    "careless": (
        PREAMBLE + "@plugin.hookimpl\ndef register_devices(register): register('gpu')",
        "not a Device",
    ),
    "squatter": (PREAMBLE + "register_devices = offering('sound')", "must be named 'squatter'"),
    "numpy": (PREAMBLE, "already has this name"),
}


def reasons(report):
    return {item["name"]: item["reason"] for item in report["unavailable"]}


def test_broken_plugins_are_reported_and_skipped(sandbox):
    sandbox.add_plugin("sound")
    sandbox.add_plugin("sound", PREAMBLE + "register_devices = offering('wrong')", module="a_twin")
    for name, (source, _) in BROKEN.items():
        sandbox.add_plugin(name, source)
    report = sandbox.report("devices")
    assert [device["name"] for device in report["devices"]] == ["sound:0", "numpy"]
    for name, (_, words) in BROKEN.items():
        assert words in reasons(report)[name]
    assert "a_twin was skipped" in reasons(report)["sound"]
    assert sandbox.default_device().stdout.endswith("sound:0\n")
    asked = sandbox.default_device(GINGHAM_DEVICE="absent:0", status=1)
    assert "no_such_driver" in asked.stderr.split("DeviceError")[-1]


def test_a_driver_that_crashes_costs_only_its_own_row(sandbox):
    sandbox.add_plugin("sound")
    sandbox.add_plugin("early", PREAMBLE + "crash()")
    sandbox.add_plugin(
        "late", PREAMBLE + "@plugin.hookimpl\ndef register_devices(register): crash()"
    )
    report = sandbox.report("setup", "--device", "sound", "--yes")
    assert report["saved"] == "sound:0"
    assert "crashed" in reasons(report)["early"] and "crashed" in reasons(report)["late"]
    assert sandbox.report("check", "--only", "state/training")["passed"]
    refused = sandbox.report("check", "--device", "late", status=1)["error"]
    assert "late was left out" in refused and "Segmentation fault" in refused


def test_a_program_survives_a_driver_that_crashes_while_it_lists_devices(sandbox):
    sandbox.add_plugin("sound")
    sandbox.add_plugin("early", PREAMBLE + "crash()")
    listing = "@plugin.hookimpl\ndef register_devices(register): os.path.exists('bad') and crash()"
    sandbox.add_plugin("fickle", f"{PREAMBLE}import os\n{listing}")
    result = sandbox.default_device()
    assert result.stdout.endswith("sound:0\n") and "early was left out" in result.stderr
    (sandbox.root / "bad").touch()  # A driver goes bad with no sign of it, and is caught once.
    sandbox.default_device(status=-11)
    assert "fickle was left out" in sandbox.default_device().stderr


def test_the_kit_names_a_case_that_crashes_and_goes_on(sandbox):
    sandbox.add_plugin("crashing")
    report = sandbox.report("check", "--only", "state/", status=1)
    assert "Segmentation fault" in report["failures"]["state/training"]
    assert len(report["failures"]) < report["cases"]


@pytest.mark.full
def test_a_driver_that_hangs_costs_only_its_own_row(sandbox):
    source = "import time\n@plugin.hookimpl\ndef register_devices(register): time.sleep(3600)"
    sandbox.add_plugin("stuck", PREAMBLE + source)
    report = sandbox.report("setup", "--yes", "--timeout", 15)
    assert report["saved"] == "numpy"
    assert "no answer in 15 seconds" in reasons(report)["stuck"]


def test_a_plugin_that_repeats_an_ops_name_leaves_nothing_behind():
    class Fresh(plugin.Op):
        pass

    class Add(plugin.Op):
        pass

    class Repeating:
        @plugin.hookimpl
        def register_ops(self, register):
            register(Fresh)
            register(Add)

    loaded = Plugins()
    with pytest.raises(ValueError, match="'add' is already registered"):
        loaded.add("repeating", Repeating())
    assert loaded.names == ["numpy"]
    assert "fresh" not in ops.REGISTRY and ops.REGISTRY["add"] is ops.Add
