"""Measured costs: how they are found, kept and used."""

import json
import math
from dataclasses import replace

import keras
import pytest
from typer.testing import CliRunner

from gingham.cli import app
from gingham.core.devices import self_check
from gingham.gpu import tiling
from gingham.gpu.costs import CLOCK, Pace
from gingham.gpu.micro_kernels.multiply_add import LIGHT_MULTIPLY_ADD, MULTIPLY_ADD
from gingham.gpu.traits import GpuTraits
from gingham.gpu.tuning import calibration, record
from gingham.gpu.tuning.bench import Bench, Candidate, matrix_product
from gingham.gpu.tuning.record import Record
from opencl.graphs import check, launches_of, product, with_traits

SMALL = MULTIPLY_ADD.tiles[-2:]


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("GINGHAM_CONFIG", str(tmp_path / "settings.toml"))


def tile_for(device, build):
    (launch,) = launches_of(device, build)
    problem = tiling.Problem.of(launch.kernel)
    return problem, tiling.choose_tilings((problem,), device.effective_traits())[1][0]


def test_a_saved_record_changes_this_device_alone(device):
    problem, usual = tile_for(replace(device), product)
    options = [each for _, each, _ in tiling.options(problem, device.traits)]
    other = next(each for each in options if each != usual)
    measured = Record(
        7, SMALL, {"wait_cycles": 9}, {"launch_cycles": 8}, (other.as_choice(problem),)
    )
    record.save(device, measured)

    again = replace(device, name="opencl:5")
    traits = again.effective_traits()
    assert (traits.units, traits.multiply_add.pace.wait_cycles, traits.costs.launch_cycles) == (
        7,
        9,
        8,
    )
    assert tile_for(again, product)[1].tile == other.tile
    check(again, product)
    assert replace(device, description="A newer driver").effective_traits() == device.traits


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (b"", "damaged"),
        (b'{"version": 1, "dev', "damaged"),
        (b"\xff\xfe\x00", "damaged"),
        (b"[" * 100_000, "damaged"),
        (b"[1, 2]", "damaged"),
        ({"version": 2}, "it has version 2"),
        ({"device": "opencl: gfx1100"}, "it was measured on 'opencl: gfx1100'"),
        ({"units": 10**9}, "damaged"),
        ({"tiles": [[3, 3, 3, 3, 3]]}, "damaged"),
        ({"pace": {"products_per_cycle": 0}}, "damaged"),
        ({"costs": {"launch_cycles": math.nan}}, "damaged"),
        ({"costs": {"most_cycles": 1}}, "damaged"),
        ({"choices": [[[1, 2, 3, 4], "float32", "MultiplyAdd", [8] * 7, 0]]}, "damaged"),
    ],
    ids=lambda each: str(each)[:24],
)
def test_a_damaged_or_foreign_file_is_ignored_with_a_notice(device, caplog, change, cause):
    path = record.save(device, Record(units=7))
    is_raw = isinstance(change, bytes)
    path.write_bytes(
        change if is_raw else json.dumps(json.loads(path.read_text()) | change).encode()
    )
    fresh = replace(device)
    assert fresh.effective_traits() == fresh.effective_traits() == device.traits
    (notice,) = caplog.messages
    assert str(path) in notice and cause in notice and "gingham setup" in notice


def test_a_kernel_that_leaves_results_unwritten_is_found_wrong(device):
    plain = with_traits(device, matrix_units=())
    table = Bench(plain)
    candidate = Candidate(matrix_product(63, 64, 64), tiling.candidates("float32", plain.traits)[0])
    (executable,) = table.build([candidate.job(plain.traits)])
    assert table.is_right(candidate, executable)
    executable._main._launcher.launch = lambda dispatches, turns: None
    assert not table.is_right(candidate, executable)


class ImaginedBench:
    """A GPU that follows the cost model with numbers of its own, and spills past 64 sums."""

    PACE = Pace(40, 9, 2, 2000, 900, busy_threads=300)

    def __init__(self, device):
        self.device = device
        self._traits = replace(device.traits, units=37)

    def build(self, jobs):
        """It refuses recurrent loops, whose first input is a matrix."""
        return [job if len(job.graph.inputs[0].shape) == 1 else None for job in jobs]

    def wall_seconds(self, job):
        return 64 * 1e-5

    def is_right(self, candidate, job):
        return candidate.tiling.tile != MULTIPLY_ADD.tiles[2]

    def kernel_seconds(self, job):
        if not job.traits.choices:
            return 2 * job.graph.inputs[0].spec.nbytes / 1e11
        (choice,) = job.traits.choices
        used = tiling.Tiling(replace(MULTIPLY_ADD, pace=self.PACE), choice.tile, "float32")
        cycles = tiling.cycles([(used, tiling.Problem(*choice.sizes, 1, "float32"))], self._traits)
        return (3000 + cycles * (3 if used.sums > 64 else 1)) / CLOCK


def finished(generator):
    try:
        while True:
            next(generator)
    except StopIteration as stop:
        return stop.value


class BusyBench(ImaginedBench):
    """Another program has that GPU whenever the largest tile is first timed at some size."""

    def __init__(self, device):
        super().__init__(device)
        self._seen = set()

    def kernel_seconds(self, job):
        new = {each for each in job.traits.choices if each.tile == MULTIPLY_ADD.tiles[0]}
        new = {each for each in new - self._seen if min(each.sizes[1:]) > 500}
        self._seen |= new
        return super().kernel_seconds(job) * (3 if new else 1)


@pytest.mark.parametrize("bench", [ImaginedBench, BusyBench])
def test_calibration_recovers_a_gpu_from_the_wrong_traits(device, monkeypatch, bench):
    monkeypatch.setattr(calibration, "Bench", bench)
    wrong = {"units": 4, "accumulators": 16, "multiply_add": LIGHT_MULTIPLY_ADD}
    guessed = with_traits(device, group_size=256, local_bytes=32768, **wrong)
    found = finished(calibration.calibrate(guessed, 3600))
    assert (found.launch_seconds, found.bytes_per_second) == pytest.approx((1e-5, 1e11))
    traits = record.applied(found.record, guessed.traits)
    assert (traits.units, traits.accumulators) == (37, 64)
    assert traits.multiply_add.pace == pytest.approx(ImaginedBench.PACE, rel=0.25)
    assert MULTIPLY_ADD.tiles[0] in traits.multiply_add.tiles
    assert MULTIPLY_ADD.tiles[2] not in traits.multiply_add.tiles


@pytest.mark.parametrize("name", ["half precision", "scatter", "loop"])
def test_the_self_check_reaches_more_than_products(device, name):
    self_check.verify(device, self_check.CHECKS[name]())


def report(*arguments):
    return json.loads(CliRunner().invoke(app, [*map(str, arguments), "--json"]).stdout)


@pytest.mark.full
def test_tune_searches_and_setup_measures(device, tmp_path, monkeypatch):
    """In this order, since how many tiles setup leaves to search depends on its timings."""
    monkeypatch.setenv("POCL_EXTRA_BUILD_FLAGS", "")  # Unoptimised, the timed step takes a minute.
    stack = [keras.Input((12, 12, 8)), keras.layers.Conv2D(32, 3, strides=2)]
    keras.Sequential(stack).save(model := tmp_path / "small.keras")
    tuned = report("tune", model, "--device", "opencl", "--batch-size", 8, "--seconds", 30)
    (searched,) = tuned["products"]
    assert searched["tried"] > 1 and not searched["wrong"]
    assert searched["seconds"] <= searched["seconds_before"]
    choices = record.load(device).choices
    assert bool(choices) == (searched["seconds"] < searched["seconds_before"])

    measured = report("setup", "--device", "opencl", "--yes")["measured"]
    assert measured["flops"] > 0 and not measured["tiles_wrong"]
    assert (record.load(device).units, record.load(device).choices) == (measured["units"], choices)


@pytest.mark.parametrize("seconds", [0.0, -1.0, 1e6])
def test_timestamps_that_cannot_be_true_give_way_to_the_hosts_clock(device, seconds):
    table = Bench(plain := with_traits(device, matrix_units=()))
    candidate = Candidate(matrix_product(63, 64, 64), tiling.candidates("float32", plain.traits)[0])
    (executable,) = table.build([candidate.job(plain.traits)])
    executable._main._launcher.time = lambda dispatch, turns: seconds
    table.wall_seconds = lambda executable: 0.25
    assert table.kernel_seconds(executable) == 0.25


def test_float64_is_costed_as_a_desktop_card_runs_it():
    traits = GpuTraits(kind="gpu")
    single, double = (
        tiling.choose_tilings((tiling.Problem(1, 4096, 4096, 4096, 1, dtype),), traits)[0]
        for dtype in ("float32", "float64")
    )
    assert double > 32 * single
