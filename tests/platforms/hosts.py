"""Run Python as if on another machine."""

import json
import os
import shlex
import subprocess
import sys
from dataclasses import dataclass, field
from pathlib import Path

from platforms import provision

FIT = Path(__file__).with_name("fit.py")
PATIENCE_SECONDS = 1800


@dataclass(frozen=True)
class Host:
    python: list
    variables: dict = field(default_factory=dict)

    def run(self, *arguments):
        done = subprocess.run(
            [str(word) for word in (*self.python, *arguments)],
            env=os.environ | {name: str(value) for name, value in self.variables.items()},
            input="",
            capture_output=True,
            text=True,
            timeout=PATIENCE_SECONDS,
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    def report(self, *arguments):
        return json.loads(self.run("-m", "gingham", *arguments, "--json"))

    def devices(self):
        """On a busy machine, an emulator takes longer to start than a driver is usually given."""
        return self.report("devices", "--timeout", PATIENCE_SECONDS)

    def device_called(self, words, family="opencl"):
        """pyopencl lists its own PoCL whatever else is installed, so a number would not do."""
        devices = [each for each in self.devices()["devices"] if family in each["name"]]
        (name,) = [each["name"] for each in devices if words in each["description"]]
        return name

    def fit(self, device):
        """Return what each rank reports."""
        lines = self.run("-m", "gingham", "run", "--device", device, FIT).splitlines()
        return [json.loads(line) for line in lines if line.startswith("{")]


def inside(tree, *namespaces):
    """Return the start of a command that sees a tree's /usr laid over the system's, privately."""
    overlay = 'mount -t overlay overlay -o "lowerdir=$0/usr:/usr" /usr && exec "$@"'
    return ["unshare", "--map-root-user", "--mount", *namespaces, "sh", "-c", overlay, tree]


def installed_project(folder):
    """Install gingham from wheels of this checkout, for Pythons that have no other copy."""
    projects = [provision.REPOSITORY / each for each in (".", "plugins/opencl", "plugins/vulkan")]
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--no-build-isolation"]
    provision.run(*pip, "--target", folder / "project", *projects)
    return folder / "project"


def script(path, text):
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)
    return path


def windows(folder, has_vulkan=False):
    tree = provision.trixie()
    search_path = ";".join(
        f"Z:{p}" for p in (installed_project(folder), provision.windows_packages())
    )
    variables = {
        "WINEPREFIX": provision.CACHE / "wine-prefix",
        "WINEDEBUG": "-all",
        # No .NET, no browser and no OpenCL driver. Python's own C library, as on Windows.
        "WINEDLLOVERRIDES": "mscoree,mshtml,opencl=;ucrtbase=n,b",
        "PYTHONPATH": search_path,
    }
    python = provision.windows_python() / "python.exe"
    # Wine's services end with the namespace of processes.
    start = inside(tree, "--pid", "--fork", "--mount-proc")
    if has_vulkan:  # Wine lists no adapter without a display.
        variables["VK_DRIVER_FILES"] = vulkan_driver(tree, "lvp")
        screen = 'Xvfb -nolisten tcp -displayfd 3 3>"$0.number" 2>/dev/null &'
        wait = 'until [ -s "$0.number" ]; do sleep 0.1; done'
        use = 'DISPLAY=":$(cat "$0.number")" exec "$@"'
        start.append(script(folder / "display", f'rm -f "$0.number"\n{screen}\n{wait}\n{use}'))
    return Host([*start, "/usr/lib/wine/wine64", python], variables)


def vulkan_driver(tree, name):
    (manifest,) = tree.glob(f"usr/share/vulkan/icd.d/{name}_icd*.json")
    return manifest


def radv(family):
    """AMD's Vulkan driver, pretending to have a card. It builds pipelines, and runs nothing."""
    tree = provision.trixie()
    variables = {
        "VK_DRIVER_FILES": vulkan_driver(tree, "radeon"),
        "RADV_FORCE_FAMILY": family,
        "RADV_DEBUG": "shaders,shaderstats,nocache",
        "PYTHONPATH": f"{provision.REPOSITORY / 'tests'}:{os.environ.get('PYTHONPATH', '')}",
    }
    return Host([*inside(tree), sys.executable], variables)


def arm(folder, core):
    root, python = provision.arm_python(), folder / "python"
    qemu = [provision.trixie() / "usr/bin/qemu-aarch64", "-cpu", core, "-L", root, "-0", python]
    command = shlex.join(map(str, [*qemu, root / f"usr/bin/python{provision.PYTHON}"]))
    script(python, f'exec {command} "$@"')  # Python takes this for itself, so children use it too.
    search_path = f"{installed_project(folder)}:{provision.arm_packages()}"
    return Host([python], {"PYTHONHOME": root / "usr", "PYTHONPATH": search_path})


def rusticl():
    tree = provision.trixie()
    variables = {"OCL_ICD_VENDORS": tree / "etc/OpenCL/vendors", "RUSTICL_ENABLE": "llvmpipe"}
    return Host([*inside(tree), sys.executable], variables)


def intel_opencl(folder):
    libraries = provision.intel_runtime() / "lib"
    (folder / "intel.icd").write_text(f"{libraries / 'libintelocl.so'}\n")
    return Host([sys.executable], {"OCL_ICD_VENDORS": folder, "LD_LIBRARY_PATH": libraries})


def open_mpi(folder, *options):
    """Two hosts, `first` and `second`, on a network that exists only for this job."""
    # In place of ssh, which is given a host and a command.
    agent = script(
        folder / "agent",
        'shift; exec ip netns exec second unshare --uts sh -c "hostname second; $*"',
    )
    network = script(
        folder / "network",
        """set -e
        hostname first
        mount -t tmpfs tmpfs /run
        ip netns add second
        ip link add cable type veth peer name cable netns second
        ip address add 10.0.0.1/24 dev cable
        ip -n second address add 10.0.0.2/24 dev cable
        for link in lo cable; do ip link set $link up; ip -n second link set $link up; done
        exec "$@" """,
    )
    tree = provision.trixie()
    launcher = ["mpirun.openmpi", "--allow-run-as-root", "--prtemca", "plm_ssh_agent", agent]
    variables = {"MPI4PY_LIBMPI": "libmpi.so.40", "OMPI_MCA_pml": "ob1", "TMPDIR": "/run"}
    start = [*inside(tree, "--net", "--uts"), network, *launcher, *options]
    return Host([*start, sys.executable], variables)
