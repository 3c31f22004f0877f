"""Drivers as they are found in the field. Each is a stand-in, around the real device."""

import os
import sys
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pyopencl as cl
import pytest

import gingham_opencl
from gingham.core import ops
from gingham.core.devices.hooks import DeviceRegistrar
from gingham.core.devices.isolation import isolated
from gingham.core.ops import Spec, views
from gingham.errors import DeviceError, OutOfMemoryError
from gingham.gpu import tiling
from gingham.gpu.micro_kernels.multiply_add import MULTIPLY_ADD, MultiplyAdd
from gingham.testing import Case
from gingham_opencl import building, nvidia, vendors
from opencl.graphs import (
    COOPERATIVE,
    PRODUCT,
    as_gpu,
    check,
    check_cooperative,
    launches_of,
    product,
    with_traits,
)

NVIDIA_EXTENSION = "cl_nv_device_attribute_query"


def card(name="Radeon", **changes):
    usual = {
        "type": cl.device_type.GPU,
        "vendor_id": 0x1002,
        "extensions": "cl_khr_fp64",
        "driver_version": "1.0",
        "compute_capability_minor_nv": 0,
        "opencl_c_version": "OpenCL C 1.2",
        "profile": "FULL_PROFILE",
        "available": True,
        "compiler_available": True,
        "local_mem_size": 65536,
        "max_compute_units": 32,
        "max_clock_frequency": 2000,
        "max_work_group_size": 256,
        "max_work_item_sizes": [1024] * 3,
        "max_parameter_size": 1024,
        "global_mem_size": 2**33,
        "max_mem_alloc_size": 2**31,
    }
    return SimpleNamespace(name=name, **usual | changes)


def platform(name, *cards):
    return SimpleNamespace(name=name, get_devices=lambda: list(cards))


def failing(code=cl.status_code.OUT_OF_HOST_MEMORY):
    def fail(*arguments):
        raise cl.RuntimeError(cl._cl._ErrorRecord(msg="", code=code, routine="clCall"))

    return fail


@pytest.fixture
def offered(monkeypatch):
    monkeypatch.setattr("gingham_opencl.drivers.require_compiler", lambda handle: None)

    def offer(*platforms):
        monkeypatch.setattr(cl, "get_platforms", (lambda: platforms) if platforms else failing())
        gingham_opencl.register_devices(register := DeviceRegistrar())
        return register.devices, [f"{item.reason}. {item.fix}" for item in register.left_out]

    return offer


def test_no_platform(offered):
    devices, (note,) = offered()
    assert not devices
    assert "no OpenCL driver is installed. Install" in note


def test_no_loader(offered, monkeypatch):
    monkeypatch.setitem(sys.modules, "pyopencl", None)
    (note,) = offered()[1]
    assert "pyopencl does not load" in note and "pip install" in note


def test_an_empty_or_failing_platform_costs_only_its_own_devices(offered):
    broken = SimpleNamespace(name="Broken", get_devices=failing())
    devices, notes = offered(platform("Clover"), broken, platform("ROCm", card()))
    assert [device.name for device in devices] == ["opencl:0"]
    assert "'Clover' finds no device" in notes[1]
    assert "'Broken' fails" in notes[0] and "OUT_OF_HOST_MEMORY" in notes[0]


def test_a_driver_that_builds_nothing_is_left_out_with_its_words(device, monkeypatch):
    monkeypatch.setattr(building, "_TRIAL", "#error unknown target CPU")
    gingham_opencl.register_devices(register := DeviceRegistrar())
    assert not register.devices
    (reason, *_) = [each.reason for each in register.left_out if device.handle.name in each.reason]
    assert "cannot build a kernel" in reason and "unknown target CPU" in reason


def test_a_card_is_listed_once_but_its_twin_is_kept(offered):
    both = platform("ROCm", card(), card())
    devices, (note,) = offered(both, both, platform("Mesa", card()))
    assert len(devices) == 2
    assert "'Mesa' lists Radeon a second time" in note


def test_mesa_is_asked_for_an_amd_card_and_comes_after_its_makers_driver(monkeypatch, tmp_path):
    def platforms():
        cards = [card(driver_version="25")] if os.environ["RUSTICL_ENABLE"] == "radeonsi" else []
        return [platform("rusticl", *cards), platform("ROCm", card())]

    monkeypatch.delenv("RUSTICL_ENABLE", raising=False)
    monkeypatch.setattr("gingham_opencl.drivers._AMD_KERNEL_DRIVER", tmp_path)
    monkeypatch.setattr("gingham_opencl.drivers.require_compiler", lambda handle: None)
    monkeypatch.setattr(cl, "get_platforms", platforms)
    gingham_opencl.register_devices(register := DeviceRegistrar())
    assert [device.description for device in register.devices] == ["Radeon (driver 1.0)"]
    assert "'rusticl' lists Radeon a second time" in register.left_out[0].reason
    assert "RUSTICL_ENABLE" not in os.environ


@pytest.mark.skipif(sys.platform != "linux", reason="pip has PoCL for Linux only")
@pytest.mark.parametrize("has_linker", [True, False])
def test_pocl_is_shown_a_linker_or_left_out(offered, monkeypatch, tmp_path, has_linker):
    (tmp_path / "ld").touch(0o755 if has_linker else 0o644)
    monkeypatch.setattr(os, "defpath", str(tmp_path))
    monkeypatch.setenv("PATH", "/nowhere")
    pocl = platform("Portable Computing Language", card())
    pocl.version = "OpenCL 3.0 PoCL 3.0-rc2"
    devices, notes = offered(pocl)
    if has_linker:
        assert devices and os.environ["PATH"] == f"/nowhere:{tmp_path}"
    else:
        assert not devices and "needs `ld`. Install binutils" in notes[0]


def test_a_card_under_two_names_is_known_by_its_slot(offered, monkeypatch):
    monkeypatch.setattr("gingham_opencl.drivers.bus_address", lambda handle: (0, 3, 0, 0))
    devices, _ = offered(platform("ROCm", card("gfx1100")), platform("Mesa", card()))
    assert [device.description for device in devices] == ["gfx1100 (driver 1.0)"]


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"opencl_c_version": "OpenCL C 1.1 "}, "has only OpenCL C 1.1"),
        ({"compiler_available": False}, "has no compiler"),
        ({"profile": "EMBEDDED_PROFILE"}, "has no 64-bit integers"),
        ({"local_mem_size": 1024}, "1024 bytes of local memory"),
    ],
)
def test_an_unusable_card_says_why(offered, changes, reason):
    devices, (note,) = offered(platform("Old", card(**changes)))
    assert not devices and reason in note


def test_the_fastest_gpu_is_first_and_a_cpu_is_never_automatic(offered):
    cpu = card("CPU", type=cl.device_type.CPU, max_compute_units=512)
    devices, _ = offered(platform("All", cpu, card("Iris", vendor_id=0x8086), card()))
    listed = [(device.handle.name, device.traits.automatic) for device in devices]
    assert listed == [("Radeon", True), ("Iris", True), ("CPU", False)]


def test_tiles_follow_the_vendor(offered):
    devices, _ = offered(platform("All", card(), card("Iris", vendor_id=0x8086)))
    amd, intel = (tiling.candidates("float32", device.traits) for device in devices)
    assert (max(each.sums for each in amd), max(each.sums for each in intel)) == (32, 16)
    assert all(each.local_bytes <= 128 * each.threads for each in amd)  # For two waves a SIMD.


@pytest.mark.parametrize(
    ("name", "maker", "lanes"),
    [
        ("gfx900:xnack-", 0x1002, 64),
        ("gfx1030", 0x1002, 128),
        ("AMD Radeon RX 6800 (radeonsi, navi21)", 0x1002, 64),
        ("Apple M1 Pro", 0x1027F00, 128),
        ("Mali-G610", 0x13B5, 8),
    ],
)
def test_lanes_follow_how_the_driver_counts_units(name, maker, lanes):
    handle = card(name, vendor_id=maker, platform=platform(name.split()[0]))
    assert vendors.traits_of(handle).units == 32 * lanes // 128
    tick = vendors.vendor_of(handle).seconds_per_tick
    assert 1 / tick == pytest.approx(24e6 if "Apple" in name else 1e9)


@pytest.mark.parametrize(
    ("generation", "driver", "units"),
    [(7, "580.1", 0), (8, "580.1", 1), (9, "550.1", 1), (9, "580.1", 2), (12, "580.1", 1)],
)
def test_matrix_units_follow_the_card_and_its_driver(offered, generation, driver, units):
    changes = {"compute_capability_major_nv": generation, "driver_version": driver}
    (device,), _ = offered(platform("CUDA", card(extensions=NVIDIA_EXTENSION, **changes)))
    generations = {each.lanes for each in device.traits.matrix_units}
    assert len(generations) == len(device.traits.tf32_units) == units
    assert (device.traits.local_bytes > device.handle.local_mem_size) == (units == 2)


@pytest.mark.parametrize(
    ("name", "has_cores"),
    [("Tesla T4", True), ("GeForce RTX 2060", True), ("GeForce GTX 1660", False), ("T400", False)],
)
def test_turing_gets_shuffles_and_float16_tensor_cores_if_it_has_them(offered, name, has_cores):
    changes = {"compute_capability_major_nv": 7, "compute_capability_minor_nv": 5}
    (device,), _ = offered(platform("CUDA", card(name, extensions=NVIDIA_EXTENSION, **changes)))
    assert [each.takes for each in device.traits.matrix_units] == [("float16",)] * has_cores
    assert device.traits.subgroup_size == 32 and not device.traits.tf32_units
    assert "shfl" in device.renderer.preamble
    assert not any(later in device.renderer.preamble for later in ("bf16", "max.NaN"))
    assert nvidia.plainer(device.handle, device.traits)[0].subgroup_size == 1


def test_a_driver_that_refuses_ptx_gets_plainer_kernels(device, monkeypatch, caplog):
    class Refused(MultiplyAdd):
        def publish(self, code):
            code.intrinsic("no_such_instruction;")

    refused = Refused(MULTIPLY_ADD.takes, MULTIPLY_ADD.pace, MULTIPLY_ADD.tiles)
    ampere = with_traits(device, matrix_units=(refused,))
    hopper = with_traits(ampere, local_bytes=device.handle.local_mem_size + 1)
    with_ptx = replace(device.renderer, preamble="#error no such instruction\n")
    monkeypatch.setattr(nvidia, "drives", lambda handle: True)
    monkeypatch.setattr(nvidia, "documented_traits", lambda handle, traits: ampere.traits)
    monkeypatch.setattr(nvidia, "renderer", lambda handle: with_ptx)
    monkeypatch.setattr(nvidia, "NVIDIA_C", device.renderer)
    check(hopper, product)
    assert not hopper.traits.matrix_units and hopper.renderer is device.renderer
    assert caplog.text.count("Slower kernels") == 2


@pytest.mark.skipif(sys.platform != "linux", reason="ICD files are Linux's")
@pytest.mark.parametrize("is_registered", [False, True])
def test_an_nvidia_driver_with_no_icd_file_is_shown(tmp_path, monkeypatch, is_registered):
    monkeypatch.delenv("OCL_ICD_VENDORS", raising=False)
    monkeypatch.setattr(nvidia, "LIBRARY", "libm.so.6")  # Any library that loads.
    monkeypatch.setattr(nvidia, "VENDORS", tmp_path)
    (tmp_path / "other.icd").write_text("libm.so.6\n" if is_registered else "libother.so\n")
    with nvidia.driver_registered():
        folder = Path(os.environ.get("OCL_ICD_VENDORS", tmp_path))
        named = sorted(file.read_text().strip() for file in folder.glob("*.icd"))
    assert named == ["libm.so.6"] + ["libother.so"] * (not is_registered)
    assert "OCL_ICD_VENDORS" not in os.environ


def test_float64_without_the_extension_is_refused(offered, device):
    (plain,), _ = offered(platform("Intel", card(extensions="")))
    with pytest.raises(DeviceError, match=r"has no float64.*Use float32"):
        check(with_traits(device, dtypes=plain.traits.dtypes), doubles)


def doubles(inputs):
    return [inputs.normal((3,), "float64") + 1]


def test_half_floats_need_no_extension(device):
    def halves(inputs):
        return [inputs.awkward((50,), dtype) * 3 for dtype in ("float16", "bfloat16")]

    assert "cl_khr_fp16" not in device.renderer.preamble
    check(device, halves)


@pytest.fixture
def dispatched(monkeypatch):
    """The kernels that get built."""
    kernels, build = [], building.Builder.build_program
    monkeypatch.setattr(
        building.Builder, "build_program", lambda self, k: kernels.extend(k) or build(self, k)
    )
    return kernels


def test_16_kb_of_local_memory(device, dispatched):
    small = as_gpu(device, local_bytes=16384, matrix_units=())
    for dtype in ("float32", "float64"):
        assert max(each.local_bytes for each in tiling.candidates(dtype, small.traits)) <= 16384
    for build in COOPERATIVE:
        check(small, build)
    sizes = [k.text.partition("scratch[")[2].partition("]")[0] for k in dispatched]
    assert 0 < max(16 * int(size or 0) for size in sizes) <= 16384


def test_cooperative_kernels_survive_the_drivers_optimiser(device):
    account = isolated(check_cooperative, environment={"POCL_EXTRA_BUILD_FLAGS": ""})
    assert (account.failure, len(account.items)) == (None, len(COOPERATIVE))


@pytest.mark.parametrize("build", COOPERATIVE)
def test_a_work_group_limit_of_one(device, dispatched, monkeypatch, build):
    built = building.Built
    monkeypatch.setattr(building, "Built", lambda program, limit: built(program, 1))
    check(replace(device), build)
    assert dispatched[0].threads > 1 and dispatched[-1].threads == 1


def test_a_failed_build_quotes_the_driver(device):
    broken = replace(device, renderer=replace(device.renderer, preamble="#error no such thing\n"))
    with pytest.raises(DeviceError, match=r"(?s)could not build.*gingham setup.*no such thing"):
        check(broken, product)


def test_a_failed_launch_names_the_device(device, monkeypatch):
    monkeypatch.setattr("gingham_opencl.launcher._enqueue", lambda *arguments: -5)
    with pytest.raises(DeviceError, match=r"opencl:0 failed.*OUT_OF_RESOURCES"):
        check(device, doubles)


def test_a_limit_on_one_allocation_is_named(device, monkeypatch):
    fresh = replace(device)
    fresh.session()._largest_bytes = 2**20
    monkeypatch.setattr(cl, "Buffer", failing(cl.status_code.INVALID_BUFFER_SIZE))
    with pytest.raises(OutOfMemoryError, match=r"allocate 2 MB.*allows 1 MB in one piece"):
        fresh.allocate(2**21)


def test_temporaries_spread_over_the_allocations_that_a_driver_gives(device, monkeypatch):
    def layers(inputs):
        x, weights = inputs.normal((96, 32)), inputs.normal((32, 32), scale=0.2)
        for _ in range(4):
            x = ops.Tanh()(PRODUCT(x, weights))
        return inputs.with_gradients(x)

    small = with_traits(device, allocation_bytes=2**15, arenas=8)
    reserve = small.session().reserve
    monkeypatch.setattr(small.session(), "reserve", lambda n: reserve(n) if n <= 2**15 else None)
    check(small, layers)
    small.traits = replace(small.traits, allocation_bytes=2**30)
    with pytest.raises(OutOfMemoryError):
        check(small, layers)


def test_a_long_product_is_launched_in_instalments(device):
    def tall(inputs):
        return [PRODUCT(inputs.normal((700, 70)), inputs.normal((70, 20)))]

    hurried = with_traits(device, units=2, costs=replace(device.traits.costs, most_cycles=4000))
    assert len(launches_of(hurried, tall)) > len(launches_of(device, tall)) == 1
    check(hurried, tall)


def test_running_out_of_memory_changes_no_variable(device):
    def huge(inputs):
        weight = inputs.of([1, 2])
        inputs.update(weight, weight + 1)
        return [views.broadcast(weight, (2**37, 2))]

    trial = Case("huge", huge).trial()
    weight = device.upload(trial.arrays[0])
    run = device.compile(trial.graph, trial.roles).bind([], [weight])
    with pytest.raises(OutOfMemoryError, match="smaller batch_size"):
        run([])
    assert device.download(weight, Spec((2,), "float32")).tolist() == [1, 2]


@pytest.mark.parametrize("size", [0, 1, 2**20 + 1, 37 * 2**20 + 5])
def test_uploads_of_any_size_come_back(device, size):
    array = np.random.default_rng(0).integers(0, 256, size, "uint8")
    np.testing.assert_array_equal(
        device.download(device.upload(array), Spec((size,), "uint8")), array
    )


def test_an_array_may_change_as_soon_as_it_is_uploaded(device):
    array, buffers = np.empty(2**19, "int32"), []
    for value in range(8):
        array[:] = value
        buffers.append(device.upload(array))
    for value, buffer in enumerate(buffers):
        assert (device.download(buffer, Spec(array.shape, "int32")) == value).all()
