"""Fetch other platforms into a cache folder, and change nothing else on the system.

Debian's packages are unpacked, not installed, so this needs no root. Run it as a script to fetch
everything, as must be done before tests run in parallel.
"""

import compileall
import hashlib
import os
import re
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import platformdirs

REPOSITORY = Path(__file__).parents[2]
CACHE = Path(
    os.environ.get("GINGHAM_PLATFORMS_DIR") or platformdirs.user_cache_path("gingham-platforms")
)
PYTHON = "3.11"  # The oldest that gingham supports, and the one that Debian 12 has for Arm.
PIP_INSTALL = [sys.executable, "-m", "pip", "install", "-q", "--no-compile", "--no-warn-conflicts"]


def run(*command, **options):
    return subprocess.run([str(word) for word in command], check=True, **options)


def cached(name, recipe, make):
    """Return a folder that `make` has filled, and fill it again only if the recipe has changed."""
    folder, stamp = CACHE / name, CACHE / f"{name}.done"
    digest = hashlib.sha256(repr(recipe).encode()).hexdigest()
    if not (stamp.exists() and stamp.read_text() == digest):
        print(f"Fetching {name} into {folder}", file=sys.stderr, flush=True)
        stamp.unlink(missing_ok=True)
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
        make(folder)
        stamp.write_text(digest)
    return folder


def debian_mirror():
    targets = ["apt-get", "indextargets", "--format", "$(REPO_URI)", "Label: Debian"]
    mirrors = run(*targets, capture_output=True, text=True).stdout.split()
    if not mirrors:
        raise SystemExit("apt knows no Debian mirror. This needs Debian, after `apt-get update`.")
    return mirrors[0]


def debian_tree(name, suite, packages, architecture="amd64"):
    """Unpack packages of any suite, with all that they depend on, by way of a private apt state."""

    def make(tree):
        state = CACHE / f"{name}.apt"
        for folder in ("lists/partial", "archives/partial", "empty"):
            (state / folder).mkdir(parents=True, exist_ok=True)
        (state / "status").touch()
        keyring = "/usr/share/keyrings/debian-archive-keyring.gpg"
        source = f"deb [signed-by={keyring}] {debian_mirror()} {suite} main\n"
        (state / "sources.list").write_text(source)
        settings = {
            "Dir::Etc::SourceList": state / "sources.list",
            "Dir::Etc::SourceParts": state / "empty",
            "Dir::State::Lists": state / "lists",
            "Dir::State::status": state / "status",
            "Dir::Cache": state,
            "APT::Architecture": architecture,
            "APT::Architectures": architecture,
            "APT::Install-Recommends": "false",
            "Acquire::Languages": "none",
            "Debug::NoLocking": "true",  # The system's own database is not touched.
        }
        apt = ["apt-get", "-qq", *[f"-o{key}={value}" for key, value in settings.items()]]
        run(*apt, "update")
        run(*apt, "install", "--download-only", *packages)
        for package in sorted((state / "archives").glob("*.deb")):
            run("dpkg-deb", "--extract", package, tree)
        shutil.rmtree(state)

    return cached(name, (suite, packages, architecture), make)


def wheels(name, platforms, requirements):
    """Install wheels for any platform into a folder, at the versions that development uses."""
    constraints = REPOSITORY / "constraints.txt"

    def make(folder):
        tags = [f"--platform={tag}" for tag in platforms]
        target = [f"--python-version={PYTHON}", "--only-binary=:all:", *tags]
        run(*PIP_INSTALL, "--target", folder, *target, "--constraint", constraints, *requirements)
        if "aarch64" in platforms[0]:  # An emulator would take minutes over this.
            compileall.compile_dir(folder, quiet=2, rx=re.compile("/tests/"))

    # A new pin of something that is not installed here is no reason to fetch it all again.
    names = {re.match(r"[\w-]+", each)[0].replace("_", "-") for each in requirements}
    pins = [pin for pin in constraints.read_text().split() if re.split("[=>]", pin)[0] in names]
    return cached(name, (platforms, sorted(names), pins), make)


def dependencies():
    return tomllib.loads((REPOSITORY / "pyproject.toml").read_text())["project"]["dependencies"]


def trixie():
    """Debian 13: Wine 10, Mesa 25.0, qemu, Open MPI 5, and clang with AMD's device libraries."""
    emulators = ["wine64", "wine", "xvfb", "qemu-user"]
    drivers = ["mesa-opencl-icd", "mesa-vulkan-drivers", "clang-19", "rocm-device-libs-17"]
    tree = debian_tree("trixie", "trixie", [*emulators, *drivers, "openmpi-bin", "iproute2"])
    # Installing Wine would have made this: MinGW's zlib, marked as one of Wine's own libraries.
    zlib = tree / "usr/lib/x86_64-linux-gnu/wine/x86_64-windows/zlib1.dll"
    if not zlib.exists():
        library = bytearray((tree / "usr/x86_64-w64-mingw32/lib/zlib1.dll").read_bytes())
        library[64:96] = b"Wine builtin DLL".ljust(32, b"\0")
        zlib.write_bytes(library)
    return tree


def intel_compiler():
    """Intel's offline compiler for its GPUs, which is in no stable release of Debian."""
    return debian_tree("ocloc", "sid", ["intel-ocloc", "libigc2", "libigdfcl2"])


def intel_runtime():
    """Intel's OpenCL driver for CPUs. Its libraries are data files, which --target would drop."""
    requirements = ["intel-opencl-rt==2026.2.0", "intel-cmplr-lib-rt==2026.2.0"]

    def make(folder):
        run(*PIP_INSTALL, "--ignore-installed", "--prefix", folder, *requirements)

    return cached("intel-runtime", requirements, make)


def arm_python():
    return debian_tree("arm", "bookworm", [f"python{PYTHON}", "libstdc++6"], "arm64")


def arm_packages():
    tags = [f"manylinux_2_{minor}_aarch64" for minor in range(36, 16, -1)]  # Debian 12's glibc.
    return wheels("arm-packages", [*tags, "manylinux2014_aarch64"], dependencies())


def windows_python():
    def make(folder):
        if not shutil.which("micromamba"):
            raise SystemExit("Python for Windows comes from conda-forge: install micromamba.")
        where = ["--prefix", folder / "python", "--root-prefix", folder / "packages"]
        what = ["--channel=conda-forge", "--platform=win-64", f"python={PYTHON}"]
        run("micromamba", "create", "--yes", "--quiet", "--no-pyc", "--always-copy", *where, *what)
        shutil.rmtree(folder / "packages")
        for stray in ("lib", "bin"):  # Laid out as for Linux, and Wine would take `lib` for `Lib`.
            shutil.rmtree(folder / "python" / stray, ignore_errors=True)

    return cached("windows", PYTHON, make) / "python"


def windows_packages():
    # pip reads markers as on this machine, so what only Windows needs is named here.
    plugins = ["pyopencl", "cffi", "vulkan-object"]
    return wheels("windows-packages", ["win_amd64"], [*dependencies(), *plugins, "colorama"])


if __name__ == "__main__":
    trixie()
    windows_python(), windows_packages()
    intel_compiler(), intel_runtime()
    arm_python(), arm_packages()
