"""Every test runs Keras on gingham, away from the user's own settings."""

import atexit
import os
import re
import shutil
import signal
import tempfile
from pathlib import Path

import pytest

_HOME = Path(tempfile.mkdtemp(prefix="gingham-tests-"))
atexit.register(shutil.rmtree, _HOME, ignore_errors=True)

os.environ.update(
    KERAS_BACKEND="gingham",
    KERAS_ALLOW_UNOFFICIAL_BACKEND="1",
    KERAS_HOME=str(_HOME / "keras"),
    GINGHAM_CONFIG=str(_HOME / "settings.toml"),
)

_REQUIRED = os.environ.get("GINGHAM_TEST_DRIVERS", "").split()  # .ci/run names what it installs.
_NO_DRIVER = re.compile(r"asks for the device '(opencl|vulkan)[:'].*\n\1 was left out: (.*)")


@pytest.fixture
def ctrl_c():
    """Let SIGINT raise KeyboardInterrupt. A shell turns that off for a job in the background."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    """Skip a test that asks for a GPU with no driver. A required driver is not excused."""
    report = yield
    found = report.failed and _NO_DRIVER.search(str(call.excinfo and call.excinfo.value))
    if found and found[1] not in _REQUIRED:
        report.outcome = "skipped"
        report.longrepr = str(item.path), item.location[1], f"No {found[1]} device: {found[2]}"
    return report
