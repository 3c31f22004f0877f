"""The path to Accelerate. Off macOS, the OpenBLAS that comes with SciPy takes its place."""

import ctypes
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import scipy

import gingham
import gingham_llvm_cpu
from gingham.compiler.program import walk
from gingham.core import ops
from gingham.core.devices import DeviceRegistrar, using
from gingham.errors import DeviceError
from gingham.testing import DeviceConformance, Inputs
from gingham_llvm_cpu import codegen, system
from gingham_llvm_cpu.accelerate import device as accelerated
from gingham_llvm_cpu.accelerate import kernel, trial
from gingham_llvm_cpu.accelerate.device import AcceleratedDevice
from gingham_llvm_cpu.accelerate.kernel import BlasContract
from gingham_llvm_cpu.accelerate.trial import Findings
from gingham_llvm_cpu.device import CpuDevice
from llvm_cpu.guard_pages import guarded
from llvm_cpu.test_platforms import MACHINES

_INT, _FLOAT, _POINTER = ctypes.c_int, ctypes.c_float, ctypes.c_void_p
SGEMM = ctypes.CFUNCTYPE(
    None, *[_INT] * 6, _FLOAT, _POINTER, _INT, _POINTER, _INT, _FLOAT, _POINTER, _INT
)
MATMUL = ops.Dot("mk", "kn", "mn")


def mac(threads=3):
    device = AcceleratedDevice(system.host_machine(), threads)
    if sys.platform != "darwin":
        folder = Path(scipy.__file__).parents[1] / "scipy.libs"
        if not (found := list(folder.glob("libscipy_openblas*"))):
            pytest.skip("This SciPy brings no OpenBLAS.")
        device.library, device.function = str(found[0]), "scipy_cblas_sgemm"
    return device


def spied(device, after=lambda *arguments: None):
    """Return the list to which each call of the library adds its sizes."""
    real, calls = SGEMM(device.sgemm), []

    def spy(*arguments):
        calls.append(arguments[3:6])
        real(*arguments)
        after(*arguments)

    device.spy = SGEMM(spy)
    device.sgemm = ctypes.cast(device.spy, _POINTER).value
    return calls


def given_away(device, case):
    steps = walk(device.compile(case.graph, case.roles).plan.main.steps)
    kernels = [getattr(step, "kernel", None) for step in steps]
    return [each.op for each in kernels if isinstance(getattr(each, "op", None), BlasContract)]


def trial_of(build):
    inputs = Inputs(0)
    return inputs.trial(build(inputs))


def product_of(rows, columns, depth, dtype="float32"):
    return trial_of(
        lambda i: [MATMUL(*(i.normal(s, dtype) for s in [(rows, depth), (depth, columns)]))]
    )


@pytest.fixture(autouse=True)
def _no_findings_kept(monkeypatch):
    kept = {}
    monkeypatch.setattr(
        accelerated, "cached", lambda key, build: kept.get(key) or kept.setdefault(key, build())
    )


@pytest.fixture(scope="module")
def _winner():
    return mac()


@pytest.fixture
def eager(_winner, monkeypatch):
    """A device that gives away every product that BLAS can read, however small."""
    monkeypatch.setattr(accelerated, "THICKNESSES", (1,))
    monkeypatch.setattr(trial, "THICKNESSES", (1,))
    monkeypatch.setattr(accelerated, "SIDE", 0)
    _winner.findings = Findings(True, [2.0])
    return _winner


class TestQuickly(DeviceConformance):
    quick, seeds = True, range(10)

    @pytest.fixture
    def device(self, eager):
        return eager


@pytest.mark.full
class TestTheWholeKit(TestQuickly):
    quick, seeds = False, range(10, 100)


@pytest.mark.parametrize(
    ("labels", "sizes"),
    [
        ("mk,kn,mn", {"m": 1030, "n": 1100, "k": 33}),
        ("km,kn,mn", {"m": 300, "n": 257, "k": 40}),
        ("mk,nk,mn", {"m": 35, "n": 704, "k": 41}),
        ("km,nk,mn", {"m": 7, "n": 9, "k": 4001}),
        ("amck,cnak,acmn", {"a": 2, "c": 3, "m": 40, "n": 50, "k": 60}),
    ],
)
def test_each_layout_with_an_epilogue(eager, labels, sizes):
    def build(inputs):
        left, right, result = labels.split(",")
        x, y = (inputs.normal(tuple(sizes[label] for label in side)) for side in (left, right))
        product = ops.Dot(left, right, result)(x, y)
        return [ops.Tanh()(product * 0.1 + inputs.normal(product.shape))]

    case = trial_of(build)
    [product] = given_away(eager, case)
    assert (product.parts > 1) == (sizes["k"] > 4000)
    if sys.platform == "win32":
        case.check(eager)
    else:
        with guarded():
            case.check(eager)


@pytest.mark.full
def test_a_function_that_meets_many_shapes_gives_away_only_the_large():
    device, random = mac(1), np.random.default_rng(0)
    device.findings, calls = Findings(True, [3.0, 2.0, 1.0]), spied(device)
    weights = random.normal(size=(768, 800)).astype("float32")
    function = gingham.jit(lambda x, w: abs(x @ w))
    for rows in (200, 210, 220, 127, 100, 128, 90, 600):
        x = random.normal(size=(rows, 768)).astype("float32")
        calls.clear()
        with using(device):
            found = np.asarray(function(x, weights))
        np.testing.assert_allclose(found, abs(x.astype(float) @ weights), atol=1e-3)
        assert sum(call[0] for call in calls) == (rows if rows >= 128 else 0)


def test_small_products_and_float64_do_not_start_the_trial(monkeypatch):
    monkeypatch.setattr(trial, "examine", None)
    for case in (product_of(128, 128, 128), product_of(31, 2000, 2000)):
        assert not given_away(mac(), case)
    assert not given_away(mac(), product_of(400, 400, 400, "float64"))


def _with_a_clock(monkeypatch, seconds_of):
    """Return a device on which our GEMM takes a second, and a call of the library `seconds_of`."""
    device, now = mac(1), [0.0]

    def clock():
        now[0] += 1
        return now[0]

    def spend(*arguments):
        now[0] += seconds_of(min(arguments[3:6]))

    spied(device, spend)
    monkeypatch.setattr(trial, "time", type(time)("time"))
    trial.time.perf_counter = clock
    monkeypatch.setattr(trial, "_REPEATS", 1)
    return device


def test_a_slower_library_is_declined(monkeypatch):
    device = _with_a_clock(monkeypatch, lambda thickness: 0.1)
    assert not given_away(device, product_of(800, 800, 800))
    assert device.findings.is_right and "is not used" in device.caveats()[0]


def test_a_library_gets_the_sizes_that_it_wins_and_is_timed_once(monkeypatch):
    device = _with_a_clock(monkeypatch, lambda thickness: -0.3 if thickness > 32 else 0)
    assert given_away(device, product_of(800, 128, 800))
    monkeypatch.setattr(trial, "examine", None)
    assert not given_away(mac(1), product_of(800, 127, 800))
    assert "no extent under 128" in mac(1).caveats()[0]


@pytest.mark.parametrize(
    "flaw", [np.nan_to_num, lambda x: x.astype("float16")], ids=["loses NaN", "rounds"]
)
def test_a_library_that_is_wrong_is_declined(flaw):
    def spoil(*arguments):
        sums = ctypes.cast(arguments[12], ctypes.POINTER(_FLOAT))
        block = np.ctypeslib.as_array(sums, arguments[3:5])
        with np.errstate(over="ignore"):
            block[:] = flaw(block)

    spied(device := mac(1), spoil)
    assert not given_away(device, product_of(800, 800, 800))
    assert "wrong" in device.caveats()[0]


@pytest.mark.parametrize(
    ("platform", "setting", "kind"),
    [("darwin", "", AcceleratedDevice), ("darwin", "0", CpuDevice), ("linux", "1", CpuDevice)],
)
def test_only_a_mac_has_it(monkeypatch, platform, setting, kind):
    monkeypatch.setattr(gingham_llvm_cpu, "sys", type(sys)("sys"))
    gingham_llvm_cpu.sys.platform = platform
    monkeypatch.setenv("GINGHAM_ACCELERATE", setting)
    gingham_llvm_cpu.register_devices(register := DeviceRegistrar())
    assert [type(device) for device in register.devices] == [kind]


@pytest.mark.parametrize("name", ["macos-arm", "macos-intel"])
def test_the_kernel_compiles_for_macs_and_links_to_nothing(name):
    machine = MACHINES[name]
    assert not system.undefined_symbols(codegen.build_object(machine, kernel._source()))


def test_a_mistyped_setting_is_refused(monkeypatch):
    monkeypatch.setenv("GINGHAM_ACCELERATE", "off")
    with pytest.raises(DeviceError, match="must be 0 or 1, but is 'off'"):
        AcceleratedDevice.for_host()
