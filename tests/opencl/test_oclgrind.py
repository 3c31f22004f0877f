"""The cooperative kernels, under Oclgrind's checks for races and stray accesses."""

import os
from pathlib import Path

import pytest

from gingham.core.devices.isolation import isolated
from opencl.graphs import COOPERATIVE
from opencl.simulation import CASES, simulate

pytestmark = pytest.mark.full


def under_oclgrind(folder, *removed):
    """Return the graphs that gave the right answers, and Oclgrind's complaints."""
    libraries = [*Path("/usr/lib").glob("oclgrind/liboclgrind-rt-icd.so")]
    assert libraries, "These tests need Oclgrind: sudo apt install oclgrind"
    (folder / "oclgrind.icd").write_text(f"{libraries[0]}\n")
    environment = {
        "OCL_ICD_VENDORS": f"{folder}{os.sep}",
        "OCLGRIND_BUILD_OPTIONS": "-cl-opt-disable",
        "OCLGRIND_DATA_RACES": "1",
        "OCLGRIND_UNIFORM_WRITES": "1",
        "OCLGRIND_MAX_ERRORS": "3",
        "OCLGRIND_QUICK": "1" if removed else "0",  # Only two groups: races are slow to record.
        "OCLGRIND_LOG": str(folder / "log"),
        "GINGHAM_CACHE_DIR": str(folder),
    }
    account = isolated(simulate, removed, environment=environment)
    assert account.failure is None
    return account.items, (folder / "log").read_text()


def test_no_race_and_no_stray_access(tmp_path):
    passed, log = under_oclgrind(tmp_path)
    assert len(passed) == len(COOPERATIVE) + len(CASES)
    assert not log


@pytest.mark.parametrize("barrier", ["local_barrier", "full_barrier"])
def test_a_removed_barrier_is_reported(tmp_path, barrier):
    assert "data race" in under_oclgrind(tmp_path, barrier)[1]
