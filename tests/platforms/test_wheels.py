"""What `tasks.py demo` and `tasks.py test` install has wheels for every system that users have."""

import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement

ROOT = Path(__file__).parents[2]
MANYLINUX = [f"manylinux_2_{minor}_aarch64" for minor in range(36, 16, -1)]
SYSTEMS = {
    "windows": ("win32", "AMD64", ["win_amd64"]),
    "apple-silicon": ("darwin", "arm64", ["macosx_14_0_arm64"]),
    "intel-mac": ("darwin", "x86_64", ["macosx_14_0_x86_64"]),
    "linux-arm": ("linux", "aarch64", [*MANYLINUX, "manylinux2014_aarch64"]),
}


def requirements(system, machine):
    """pip reads markers as on this machine, whatever --platform says, so they are read here."""
    paths = [ROOT / "pyproject.toml", *ROOT.glob("plugins/*/pyproject.toml")]
    projects = [tomllib.loads(path.read_text())["project"] for path in paths]
    extras = [projects[0]["optional-dependencies"][name] for name in ("demo", "test", "dev")]
    for texts in [*[project["dependencies"] for project in projects], *extras]:
        for each in map(Requirement, texts):
            there = {"sys_platform": system, "platform_machine": machine}
            if each.name != "gingham" and (not each.marker or each.marker.evaluate(there)):
                yield f"{each.name}{each.specifier}"


@pytest.mark.parametrize("name", SYSTEMS)
def test_everything_resolves_to_wheels(name, tmp_path):
    system, machine, tags = SYSTEMS[name]
    target = ["--python-version=3.11", "--only-binary=:all:", *[f"--platform={t}" for t in tags]]
    pip = [sys.executable, "-m", "pip", "download", "--quiet", "--dest", tmp_path, *target]
    wanted = list(requirements(system, machine))
    calls = [wanted]
    if system == "win32":  # pip would also want array-record, which Grain leaves out there.
        calls = [[each for each in wanted if each != "grain"], ["--no-deps", "grain"]]
    for each in calls:
        command = [*pip, "--constraint", ROOT / "constraints.txt", *each]
        done = subprocess.run(command, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
    for wheel in tmp_path.glob("*.whl"):  # They take half a gigabyte.
        wheel.unlink()
