"""`gingham.profile` accounts for a live program without changing it, and `fit` points out NaN."""

import json
import time
import warnings

import keras
import numpy as np
import pytest
from keras import ops

import gingham
from trainer.models import X, Y, assert_close, descended, fit, linear


def test_a_fit_is_accounted_for_and_trains_as_before(tmp_path):
    def slow_batches():
        for start in range(0, 12, 4):
            time.sleep(0.05)
            yield X[start : start + 4], Y[start : start + 4]

    model = linear()
    with gingham.profile() as report:
        model.fit(slow_batches(), steps_per_epoch=3, shuffle=False, verbose=0)
    assert_close(model.weights[0], descended(4))
    (step,) = [row for row in report.functions if "train step" in row["name"]]
    assert step["calls"] == 3
    assert min(report.seconds.values()) > 0
    assert model.layers[0].path in [name for row in report.kernels for name in row["layers"]]
    for rows in (report.functions, report.layers, report.kernels):
        assert sum(row["seconds"] for row in rows) == pytest.approx(report.seconds["running"])
    assert "waiting for data" in str(report) and "train step" in str(report)

    report.write_trace(tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    total = sum(report.seconds.values())
    assert sum(event["dur"] for event in events) == pytest.approx(total * 1e6)
    with pytest.raises(ValueError, match="must end in"):
        report.write_trace(tmp_path / "model.keras")


def test_a_function_that_was_compiled_before_and_its_loop():
    seen, count = [], keras.Variable(0.0)

    @gingham.jit
    def power(x):
        count.assign_add(1.0)
        gingham.callback(seen.append, count)
        return ops.fori_loop(0, 7, lambda _, y: ops.tanh(y @ x), x)

    power(x := np.eye(40, dtype="float32"))
    with gingham.profile() as report:
        for _ in range(5):
            power(x)
    assert seen == [1, 2, 3, 4, 5, 6]
    assert report.seconds["compiling"] == 0
    assert [row["runs"] for row in report.kernels if "40x40x40" in row["name"]] == [35]


def test_eager_ops_and_a_block_that_fails():
    with pytest.raises(ZeroDivisionError), gingham.profile() as report:
        np.asarray(ops.tanh(ops.ones((1100, 1100)) * 2))
        raise ZeroDivisionError
    assert [row["name"] for row in report.functions] == ["Eager ops"]


def test_the_first_loss_of_nan_gets_one_line():
    model = linear(lambda y, prediction: ops.sqrt(prediction - 1e9))
    with warnings.catch_warnings(record=True, action="always") as caught:
        fit(linear(), X, Y)
        fit(model, X, Y, epochs=2)
        fit(model, X, Y)
    (line,) = [str(each.message) for each in caught]
    assert "--debug-nans" in line and "\n" not in line
