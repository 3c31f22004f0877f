"""What a Mac's owner sees, and the command with which they check the plugin."""

import json
import os
import re
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

import gingham_metal
from gingham.cli.commands import wizard
from gingham.core.devices.survey import Listing
from gingham.core.devices.verdicts import Verdict
from gingham_metal import report
from metal.macs import AMD, APPLE, offered
from metal.standin import Gpu, machine
from metal.test_elsewhere import STANDING

# Put in place of each binding, this makes a process a Mac.
MAC = """
import sys
from metal.standin import MODULES, Gpu, machine

machine.gpus = (Gpu("Apple M1 (stand-in)", detects_races=False),)
sys.modules.update(MODULES)
"""


def test_a_device_says_how_it_was_tested_and_only_the_default_binding_is_automatic(family):
    with offered(APPLE, family=family) as register:
        [device] = register.devices
    assert APPLE.name in device.description and STANDING in device.description
    assert device.traits.automatic == (family == "metal")


def test_the_wizard_recommends_the_second_binding_only_if_no_other_device_passes():
    def row(name, automatic, seconds):
        return Listing(name, "", "gpu", 1.0, automatic, "", False), Verdict([], None, seconds)

    rows = [row("numpy", True, 1), row("metalcompute:0", False, 2), row("metal:0", True, 3)]
    assert wizard._recommended(dict(rows)) == "metal:0"
    assert wizard._recommended(dict(rows[:2])) == "metalcompute:0"


def test_larger_gpus_count_as_faster():
    names = "Intel(R) Iris(TM) Pro Graphics", "Apple M3", "Apple M1 Pro", "Apple M2 Ultra"
    with offered(*map(Gpu, names), AMD) as register:
        speeds = [device.traits.gflops for device in register.devices]
    assert 0 < speeds[0] < speeds[1] < speeds[2] < speeds[3] and speeds[4] > speeds[0]


def test_a_mac_with_no_gpu_says_so():
    with offered(APPLE) as register:
        machine.gpus = ()
        gingham_metal.register_devices(register)
    assert "no GPU with Metal" in register.left_out[0].reason


@pytest.fixture
def mac(tmp_path, monkeypatch):
    """Return what runs `gingham` on a new Mac that has this plugin alone."""
    for name in ("Metal", "metalcompute"):
        (tmp_path / f"{name}.py").write_text(MAC)
    recipe = Path(gingham_metal.__file__).parents[1] / "pyproject.toml"
    entries = tomllib.loads(recipe.read_text())["project"]["entry-points"]["gingham"]
    (tmp_path / "sitecustomize.py").write_text(
        "from importlib.metadata import EntryPoint\n"
        "from gingham.core.devices import discovery\n"
        f"own = [EntryPoint(*each, 'gingham') for each in {[*entries.items()]}]\n"
        "discovery.entry_points = lambda group: own\n"
    )
    folders = tmp_path, Path(__file__).parents[1], *sys.path
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(map(str, folders)))
    monkeypatch.setenv("GINGHAM_CONFIG", str(tmp_path / "settings.toml"))
    monkeypatch.setenv("GINGHAM_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("COLUMNS", "250")
    monkeypatch.delenv("GINGHAM_DEVICE", raising=False)
    return lambda *arguments: subprocess.check_output(
        [sys.executable, "-m", "gingham", *arguments], text=True
    )


@pytest.mark.full
def test_metal_is_chosen_unasked_and_the_listed_commands_check_both_bindings(mac):
    listing = mac("devices")
    assert "Programs run on metal:0. It was chosen automatically." in listing
    commands = re.findall(rf"{STANDING}.*: gingham (.*)", listing)
    found = [json.loads(mac(*each.split(), "--only", "state/")) for each in commands]
    assert [each["device"] for each in found] == ["metal:0", "metalcompute:0"]
    assert all(each["passed"] and each["cases"] for each in found)


@pytest.mark.full
@pytest.mark.parametrize("name", ["metal", "metal:0", "metalcompute"])
def test_a_settings_file_names_either_binding(mac, name):
    Path(os.environ["GINGHAM_CONFIG"]).write_text(f'version = 1\ndevice = "{name}"\n')
    found = json.loads(mac("check", "--only", "state/swaps", "--json"))
    assert found["passed"] and found["device"] == f"{name.removesuffix(':0')}:0"


@pytest.mark.full
def test_the_report_has_each_commands_answer_or_else_its_last_words(mac, monkeypatch, capsys):
    commands = ["check --device metal --only state/swaps", "check --device absent", "absent"]
    monkeypatch.setattr(report, "commands", lambda devices: commands)
    assert report.main() == 1
    found = json.loads(capsys.readouterr().out)
    assert "on SIMD-group matrices" in found["devices"]["devices"][0]["caveats"][0]
    passing, refused, unknown = (found[each] for each in commands)
    assert passing["passed"] and "not here" in refused["error"] and "No such" in unknown["error"]
    assert found["python"]


def test_the_report_checks_every_binding_and_times_the_cpu_too():
    commands = report.commands(["llvm_cpu", "metal:0", "metalcompute:0", "numpy"])
    checked = [each.split()[-1] for each in commands if each.startswith("check")]
    assert checked == ["llvm_cpu", "metal:0", "metalcompute:0"]
    timed = {re.search(r"--device (\S+)", each)[1] for each in commands if each.startswith("bench")}
    assert timed == {"llvm_cpu", "metal:0"}
