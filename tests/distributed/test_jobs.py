"""Jobs under a real mpiexec. Each launch costs seconds, so it runs many scenarios."""

import os
import pickle
import shutil
import subprocess
import sys
import sysconfig
from dataclasses import dataclass
from pathlib import Path

import keras
import numpy as np
import pytest

from distributed import failing, scenarios
from gingham.core.devices import find_device

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="MPICH has no wheel for Windows")

HERE = Path(__file__).parent
SEARCH_PATH = os.pathsep.join([str(HERE.parent), str(HERE / "lean")])
PATIENCE = 600  # Seconds, after which a job is taken to hang.
DEPEND_ON_RANKS = ["dropout", "batch_norm", "writing", "surroundings"]


@dataclass(frozen=True)
class Job:
    status: int
    output: str
    results: list


def launch(folder, devices, script, *arguments):
    """Run a script with one rank on each device."""
    command = [shutil.which("mpiexec", path=sysconfig.get_path("scripts")) or "mpiexec"]
    for device in devices:
        gingham_run = [sys.executable, "-m", "gingham", "run", "--device", device]
        command += ["-n", "1", *gingham_run, HERE / script, folder, *arguments, ":"]
    process = subprocess.run(
        command[:-1],
        env={**os.environ, "PYTHONPATH": SEARCH_PATH, "MPIEXEC_TIMEOUT": str(PATIENCE)},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    assert "TIMED OUT" not in process.stdout
    results = [pickle.loads(path.read_bytes()) for path in sorted(folder.glob("*.pickle"))]
    return Job(process.returncode, process.stdout, results)


def finished(folder, devices, script, *arguments):
    job = launch(folder, devices, script, *arguments)
    assert job.status == 0, job.output
    assert len(job.results) == len(devices)
    return job


def assert_alike(found, expected, tolerance):
    pairs = keras.tree.flatten_with_path(found), keras.tree.flatten(expected)
    for (path, mine), theirs in zip(*pairs, strict=True):
        np.testing.assert_allclose(mine, theirs, tolerance, tolerance, err_msg=str(path))


def assert_same_as_alone(job, name, folder):
    assert_alike(job.results[0][name], scenarios.run(name, folder), 1e-5)
    for others in job.results[1:]:
        assert_alike(others[name], job.results[0][name], 0)


def test_two_ranks_reach_the_weights_of_one_process(tmp_path):
    job = finished(tmp_path, ["llvm_cpu"] * 2, "scenarios.py", "shuffled_arrays", "dropout")
    assert_same_as_alone(job, "shuffled_arrays", tmp_path)
    assert job.results[0]["dropout"] == [0, 1, 2]


@pytest.mark.full
class TestThreeRanks:
    @pytest.fixture(scope="class")
    @classmethod
    def job(cls, tmp_path_factory):
        names = [*scenarios.SAME_AS_ALONE, *DEPEND_ON_RANKS]
        return finished(tmp_path_factory.mktemp("job"), ["llvm_cpu"] * 3, "scenarios.py", *names)

    @pytest.mark.parametrize("name", scenarios.SAME_AS_ALONE)
    def test_results_are_those_of_one_process(self, job, name, tmp_path):
        assert_same_as_alone(job, name, tmp_path)

    def test_each_draws_its_own_dropout_mask(self, job):
        assert job.results[0]["dropout"] == [0, 1, 2, 3]

    def test_batch_norm_averages_the_statistics_of_the_shares(self, job):
        for results in job.results:
            x, mean, variance = results["batch_norm"]
            shares = sum(len(part) * part.var(0) for part in np.array_split(x, 3)) / len(x)
            assert_alike([mean, variance], [x.mean(0), shares], 1e-5)

    def test_only_rank_0_prints_and_writes(self, job):
        files = [results["writing"] for results in job.results]
        assert files == [["alone.weights.h5", "best.keras", "log.csv"], [], []]
        assert job.output.count("1/1 - ") == job.output.count("Trainable params") == 1

    def test_keras_lists_a_device_for_each(self, job):
        assert job.results[2]["surroundings"]["devices"] == ["cpu:0", "cpu:1", "cpu:2"]


@pytest.mark.full
def test_ranks_on_different_devices_reach_the_weights_of_one_process(tmp_path):
    find_device("opencl")  # Without a driver, this skips the test.
    names, devices = ["shuffled_arrays", "convolutions"], ["llvm_cpu", "opencl:0"]
    job = finished(tmp_path, devices, "scenarios.py", "surroundings", *names)
    assert [results["surroundings"]["mine"] for results in job.results] == devices
    for name in names:
        assert_same_as_alone(job, name, tmp_path)


def test_a_rank_that_fails_before_importing_keras_ends_the_job(tmp_path):
    script = tmp_path / "early.py"
    script.write_text("import gingham.core.devices; gingham.core.devices.current_device()")
    job = launch(tmp_path, ["numpy", "abacus:9"], script)
    assert job.status != 0
    assert "Rank 1 of 2" in job.output
    assert "'abacus:9', which is not here" in job.output


def failed(folder, fault):
    job = launch(folder, ["llvm_cpu"] * 2, "failing.py", fault)
    assert job.status != 0
    assert not job.results
    return job.output


@pytest.mark.full
def test_bad_data_on_one_rank_ends_the_job_with_its_message(tmp_path):
    output = failed(tmp_path, "label")
    assert "Rank 1 of 2" in output
    assert "IdError" in output
    assert "The model has 3 outputs" in output


@pytest.mark.full
def test_a_rank_that_leaves_early_ends_the_job(tmp_path):
    assert "rank 1 is at the end of the script" in failed(tmp_path, "exit")


@pytest.mark.full
def test_a_killed_job_resumes_from_the_backup_of_rank_0(tmp_path):
    assert "signal 9" in failed(tmp_path, "kill")
    assert [path.name for path in tmp_path.iterdir()] == ["backup_of_rank_0"]
    job = finished(tmp_path, ["llvm_cpu"] * 2, "failing.py", "none")
    undisturbed = failing.train(tmp_path / "alone", "none")
    for resumed in job.results:
        assert_alike(resumed["weights"], undisturbed["weights"], 1e-5)
        assert_alike(resumed["history"]["loss"], undisturbed["history"]["loss"][2:], 1e-5)
