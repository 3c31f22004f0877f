"""Set up .venv and run a task in it, on any system, given only Python 3.11 or later.

`python tasks.py test` is what `make test` runs. Further arguments go to pytest.
"""

import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent
VENV = ROOT / ".venv"
SCRIPTS = VENV / ("Scripts" if os.name == "nt" else "bin")
PLUGINS = sorted(path.parent for path in ROOT.glob("plugins/*/pyproject.toml"))
PYTEST = ("python", "-m", "pytest", "-q")
IN_PARALLEL = ("--numprocesses", "auto", "--dist", "worksteal")


def call(*command: object) -> None:
    if status := subprocess.call([str(word) for word in command], cwd=ROOT):
        sys.exit(status)


def run(program: str, *arguments: object) -> None:
    call(SCRIPTS / program, *arguments)


def install(extras: str, plugins: list[Path]) -> None:
    """Install the project for development, unless that has been done since it last changed."""
    if not (VENV / "pyvenv.cfg").exists():
        call(sys.executable, "-m", "venv", VENV)
    stamp = VENV / f"{extras}.done"
    recipes = [ROOT / "constraints.txt", *[each / "pyproject.toml" for each in (ROOT, *plugins)]]
    if not stamp.exists() or stamp.stat().st_mtime < max(path.stat().st_mtime for path in recipes):
        print(f"Installing the project and its {extras} extras in {VENV}", flush=True)
        # Where the newest release of something has no wheel, an older one beats a compiler.
        pip = ("-m", "pip", "install", "--quiet", "--prefer-binary", "--constraint", recipes[0])
        run("python", *pip, *[f"--editable={each}" for each in (f".[{extras}]", *plugins)])
        if "test" in extras:
            os.environ["PIP_CONSTRAINT"] = recipes[0].as_uri()  # A path may have spaces.
            run("gingham", "install", "keras-hub")
            del os.environ["PIP_CONSTRAINT"]
        stamp.touch()


def demo() -> None:
    install("demo", [])
    run("gingham", "run", "examples/digits.py")


def lint() -> None:
    install("test,dev", PLUGINS)
    run("ruff", "format", "--check")
    run("ruff", "check")
    run("mypy")
    run("lint-imports")


def run_tests(marks: str, options: tuple[str, ...]) -> None:
    """Vulkan's tests have processes of their own, since lavapipe's LLVM and PoCL's clash."""
    for chosen in [options] if options else [(), ("tests/vulkan",)]:
        run(*PYTEST, *IN_PARALLEL, "-m", marks, *chosen)


def test(*options: str) -> None:
    lint()
    run_tests("not full", options)


def test_full(*options: str) -> None:
    """The slow tests. They also need Oclgrind, and R with reticulate: see .ci/run."""
    install("test,dev", PLUGINS)
    install("peers", [])
    run_tests("full", options)


def test_platforms(*options: str) -> None:
    """Other systems, drivers and compilers, under emulation. It needs Debian on x86-64."""
    install("test,dev", PLUGINS)
    run("python", "tests/platforms/provision.py")
    run(*PYTEST, *IN_PARALLEL, "tests/platforms", *options)


TASKS = {
    "demo": demo,
    "lint": lint,
    "test": test,
    "test-full": test_full,
    "test-platforms": test_platforms,
}

if __name__ == "__main__":
    if sys.version_info < (3, 11):  # noqa: UP036 - This runs before pip can say so.
        sys.exit(f"gingham needs Python 3.11 or later, and this is {sys.version.split()[0]}.")
    if not sys.argv[1:] or sys.argv[1] not in TASKS:
        sys.exit(f"Name a task: {', '.join(TASKS)}.")
    TASKS[sys.argv[1]](*sys.argv[2:])
