"""The quick kit and a small fit, on other systems, drivers and launchers."""

import functools
import sys

import numpy as np
import pytest

from gingham.support.processors import allowed_processors
from platforms import hosts


@functools.cache
def native_losses():
    (report,) = hosts.Host([sys.executable]).fit("llvm_cpu")
    assert all(losses[-1] < losses[0] for losses in report["losses"].values())
    return report["losses"]


def trained(host, device):
    reports = host.fit(device)
    assert reports
    for report in reports:
        for name, losses in native_losses().items():
            np.testing.assert_allclose(report["losses"][name], losses, rtol=1e-4, err_msg=name)
    return reports


def check(host, device, *options):
    report = host.report("check", "--device", device, *options or ["--quick"])
    assert report["passed"] and report["cases"]
    return report


def test_windows(tmp_path):
    windows = hosts.windows(tmp_path)
    report = windows.devices()
    assert report["default"] == "llvm_cpu"
    assert "no OpenCL driver is installed" in [each["reason"] for each in report["unavailable"]]
    check(windows, "llvm_cpu")
    trained(windows, "llvm_cpu")


def test_vulkan_on_windows(tmp_path):
    windows = hosts.windows(tmp_path, has_vulkan=True)
    (report,) = trained(windows, "vulkan")
    assert "through Vulkan" in report["device"]


@pytest.mark.parametrize(("core", "units"), [("n1", "NEON, SDOT"), ("v1", "NEON, BFMMLA, I8MM")])
def test_arm(tmp_path, core, units):
    arm = hosts.arm(tmp_path, f"neoverse-{core}")
    assert units in check(arm, "llvm_cpu")["description"]
    for cases in ("contract/bfloat16", "int8_exact"):
        check(arm, "llvm_cpu", "--only", cases)
    trained(arm, "llvm_cpu")


def test_rusticl():
    rusticl = hosts.rusticl()
    device = rusticl.device_called("llvmpipe")
    check(rusticl, device)
    trained(rusticl, device)


@pytest.mark.parametrize("case", ["elementwise/int8", "cast/uint8", "index_dtypes", "signed_zeros"])
def test_what_rusticl_gets_wrong_is_worked_around(case):
    rusticl = hosts.rusticl()
    check(rusticl, rusticl.device_called("llvmpipe"), "--only", case)


def test_intels_opencl(tmp_path):
    intel = hosts.intel_opencl(tmp_path)
    device = intel.device_called("(driver 2026")
    check(intel, device)
    trained(intel, device)


def test_open_mpi_inside_an_interactive_srun(tmp_path, monkeypatch):
    monkeypatch.setenv("PMI_SIZE", "1")
    job = hosts.open_mpi(tmp_path, "--oversubscribe", "-n", "2")
    count = "import gingham.distributed as d; print(f'ranks {d.current_world().size}')"
    assert "ranks 2" in job.run("-c", count)
    assert [report["host"] for report in trained(job, "llvm_cpu")] == ["first", "first"]


def test_two_hosts(tmp_path, monkeypatch):
    monkeypatch.delenv("GINGHAM_THREADS", raising=False)
    job = hosts.open_mpi(tmp_path, "--host", "first,second", "-n", "2")
    reports = trained(job, "llvm_cpu")
    assert {report["host"] for report in reports} == {"first", "second"}
    for report in reports:  # Open MPI bound each to one core.
        assert set(report["processors"]) == allowed_processors()
