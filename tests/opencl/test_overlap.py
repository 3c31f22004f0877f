"""A run that is held back, to be launched while the next batch is copied."""

import math
import signal

import numpy as np
import pytest

from gingham.core import ops
from gingham.core.devices import Roles
from gingham.core.ops import Graph, Spec
from gingham.core.ops.node import parameter
from gingham.gpu.runtime import copying, session
from gingham_opencl.launcher import OpenCLLauncher

BATCH, TOTAL = Spec((64,), "int32"), Spec((), "int32")


class Summing:
    """Adds batches to a total that is updated in place."""

    def __init__(self, device):
        batch, total = parameter(BATCH), parameter(TOTAL)
        graph = Graph([batch, total], [total * 2 + ops.Reduce("max", (0,))(batch)])
        self.device, self.total = device, device.upload(np.zeros((), "int32"))
        self.run = device.compile(graph, Roles(0, 1)).bind([], [self.total])

    def upload(self, value):
        return self.device.upload(np.full(BATCH.shape, value, "int32"))

    def read(self):
        return self.device.download(self.total, TOTAL)


@pytest.fixture
def summing(device, monkeypatch):
    """Has taken the batches 1, 2 and 3, and holds the last run back. That will make 11."""
    monkeypatch.setattr(session, "_SOON_SECONDS", math.inf)
    monkeypatch.setattr(copying, "_SHARE_BYTES", 64)
    monkeypatch.setattr(copying.Helpers, "most", 2)
    summing = Summing(device)
    for value in (1, 2, 3):
        summing.run([summing.upload(value)])
    assert device.session()._held
    yield summing
    device.synchronize()


def test_a_read_comes_after_it(summing):
    assert summing.read() == 11


def test_a_copy_comes_after_it(summing, device):
    assert device.download(device.copy(summing.total, TOTAL), TOTAL) == 11


def test_a_write_comes_after_it(summing, device):
    device.write(summing.total, 0, np.array([5], "int32"))
    assert summing.read() == 5


def test_waiting_starts_it(summing, device):
    device.synchronize()
    assert not device.session()._held


def test_runs_with_no_copy_between_them_keep_their_order_and_start_at_once(summing, device):
    for batch in [summing.upload(value) for value in (4, 5)]:
        summing.run([batch])
    assert not device.session()._held
    assert summing.read() == 57


def test_ctrl_c_waits_for_all_its_launches(summing, monkeypatch, ctrl_c):
    launch = OpenCLLauncher.launch

    def interrupted(*arguments):
        signal.raise_signal(signal.SIGINT)
        launch(*arguments)

    monkeypatch.setattr(OpenCLLauncher, "launch", interrupted)
    with pytest.raises(KeyboardInterrupt):
        summing.upload(4)
    assert summing.read() == 11
