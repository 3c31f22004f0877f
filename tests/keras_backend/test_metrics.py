"""Metrics on large offsets, large counts and fractional weights, beside float64."""

import keras
import numpy as np
import pytest
from keras import layers, metrics, ops

import gingham

NOISE = np.random.default_rng(0).normal(size=(2, 500, 2))
WEIGHTS = np.random.default_rng(1).uniform(size=500) * (np.arange(500) > 40)
TARGETS = {
    "an offset": NOISE[0] + [1e5, -3],
    "sorted": np.sort(NOISE[0], 0) + 1e6,
    "an outlier first": np.where(np.arange(500)[:, None], NOISE[0] + 1e4, 9e3),
}


def r2(y, predicted, weights=1):
    y, predicted = np.asarray(y, "float64"), np.asarray(predicted, "float64")
    weights = np.broadcast_to(weights, len(y))
    spread = np.average((y - np.average(y, 0, weights)) ** 2, 0, weights)
    return 1 - np.average((y - predicted) ** 2, 0, weights) / spread


def evaluated(metric, y, predicted, weights=None, batch=32):
    model = keras.Sequential([keras.Input(y.shape[1:]), layers.Identity()])
    model.compile(loss="mse", weighted_metrics=[metric])
    return model.evaluate(predicted, y, batch, sample_weight=weights, verbose=0)[1]


@pytest.mark.parametrize("batch", [1, 32, 500])
@pytest.mark.parametrize("weights", [None, WEIGHTS], ids=["plain", "weighted"])
@pytest.mark.parametrize("name", TARGETS)
def test_r2(name, weights, batch):
    y, predicted = np.float32(TARGETS[name]), np.float32(TARGETS[name] + NOISE[1] / 2)
    found = evaluated(metrics.R2Score(None), y, predicted, weights, batch)
    np.testing.assert_allclose(found, r2(y, predicted, 1 if weights is None else weights), 1e-5)


def test_r2_of_float64_and_after_a_reset():
    metric = metrics.R2Score(None)
    for offset in (1e12, 0):
        y, predicted = NOISE[0] + offset, NOISE[0] + offset + NOISE[1] / 2
        metric.reset_state()
        for rows in np.s_[:100], np.s_[100:]:
            metric.update_state(*[ops.array(x[rows], "float64") for x in (y, predicted)])
        np.testing.assert_allclose(metric.result(), r2(y - offset, predicted - offset), 1e-5)


def test_r2_of_constant_targets():
    y = np.full((500, 1), 1234.567, "float32")
    assert evaluated(metrics.R2Score(), y, y + 1, WEIGHTS) == 0
    assert evaluated(metrics.R2Score(), y, y, WEIGHTS) == 1


@pytest.mark.parametrize(("regressors", "factor"), [(9, 19 / 10), (19, 1), (30, 1)])
def test_adjusted_r2_is_compiled(regressors, factor):
    y, predicted = NOISE[0, :20], NOISE[0, :20] + NOISE[1, :20] / 2
    found = evaluated(metrics.R2Score(num_regressors=regressors), y, predicted)
    assert found == pytest.approx(1 - (1 - r2(y, predicted).mean()) * factor, 1e-5)


def test_files_hold_nothing_of_r2s_state(tmp_path):
    """So they load on other backends, and those of other backends load here."""
    model = keras.Sequential([keras.Input((2,)), layers.Dense(2)])
    model.own_metric = metrics.R2Score(name="own")
    model.compile("sgd", "mse", metrics=["r2_score"])
    model.save_weights(tmp_path / "unused.weights.h5")
    model.own_metric.update_state(*NOISE)
    logs = model.evaluate(*NOISE, verbose=0, return_dict=True)
    model.load_weights(tmp_path / "unused.weights.h5")
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    assert loaded.evaluate(*NOISE, verbose=0) == [logs["loss"], logs["r2_score"]]


def iou(y, predicted, weights):
    matrix = np.bincount(2 * y + predicted, weights).reshape(2, 2)
    return np.mean(np.diag(matrix) / (matrix.sum(0) + matrix.sum(1) - np.diag(matrix)))


@pytest.mark.parametrize("kind", [lambda: metrics.MeanIoU(2), metrics.BinaryIoU])
def test_iou_with_fractional_weights_on_a_large_batch(kind):
    y, predicted = (np.random.default_rng(0).uniform(size=(2, 2 * 10**6)) < 0.1).astype("int32")
    metric, weights = kind(), np.where(y, 0.9, 0.1)
    metric.update_state(y, predicted, weights)
    assert float(metric.result()) == pytest.approx(iou(y, predicted, weights), 1e-5)


def test_iou_counts_past_the_largest_int32():
    metric, y, predicted = metrics.MeanIoU(2), np.array([0, 0, 1, 1]), np.array([0, 1, 0, 1])
    weights = np.array([9, 1, 2, 3]) * 10**8
    for _ in range(5):
        metric.update_state(y, predicted, weights)
    assert float(metric.result()) == pytest.approx(iou(y, predicted, weights), 1e-6)


def test_scores_of_nan_are_never_among_the_top():
    scores = np.array([[np.nan, np.nan, np.nan], [np.nan, 1, 0], [np.nan, 1, 0]])
    found = metrics.sparse_top_k_categorical_accuracy(np.array([0, 0, 1]), scores, k=2)
    assert found.tolist() == [0, 0, 1]


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int16", "uint16"])
def test_errors_of_pixels_and_samples_do_not_wrap_around(dtype):
    limits = np.iinfo(dtype)
    y = np.array([[limits.min, limits.max]], dtype)
    gap = limits.max - limits.min
    assert keras.losses.mean_absolute_error(y, y[:, ::-1]) == gap
    assert float(metrics.MeanSquaredError()(y, y[:, ::-1])) == pytest.approx(gap**2, 1e-6)


@pytest.mark.parametrize("run", [lambda f: f, gingham.jit], ids=["eager", "compiled"])
def test_totals_keep_small_additions(run):
    total, mean = metrics.Sum(), metrics.Mean()
    counts = metrics.TruePositives(), metrics.AUC(3), metrics.MeanIoU(2, dtype="float32")

    @run
    def update(weight, value):
        total.update_state(weight)
        mean.update_state(value, weight)
        for each in counts:
            each.update_state(np.ones(1), np.ones(1), weight)

    update(np.float32([2**25]), np.float32([0]))
    for _ in range(400):
        update(np.float32([1]), np.float32([1]))
    assert total.result() == mean.count.value == counts[0].result() == 2**25 + 400
    assert counts[1].true_positives[0] == counts[2].total_cm[1, 1] == 2**25 + 400
    update(np.float32([1]), np.float32([1]))
    total.reset_state()
    assert total([0.25]) == 0.25
    assert total([np.inf]) == total([1]) == np.inf
    assert len(total.variables) == 1


def test_the_mean_of_a_long_evaluation():
    y = np.full((20_000, 1), 0.1, "float32")
    found = evaluated(metrics.MeanAbsoluteError(), y, 0 * y, batch=1)
    assert found == pytest.approx(0.1, 2e-7)


@pytest.mark.parametrize(("start", "addend"), [(2**30 + 1, 2.0), (5, -1.5), (-5, 1.5), (1, -2.5)])
def test_an_integer_total_takes_floats(start, addend):
    count = metrics.Metric().add_variable((), "zeros", "int32")
    count.assign(start)
    count.assign_add(addend)
    assert count.numpy() == int(start + addend)


def test_iou_from_another_backends_file_keeps_fractions():
    metric = metrics.MeanIoU.from_config({"num_classes": 2, "dtype": "int32"})
    y, predicted, weights = np.array([0, 1, 1]), np.array([0, 1, 0]), np.array([0.2, 0.3, 0.4])
    with pytest.warns(UserWarning, match="other backends"):
        assert float(metric(y, predicted, weights)) == pytest.approx(
            iou(y, predicted, weights), 1e-5
        )


def test_a_sum_that_is_assigned_later_keeps_its_value():
    total = metrics.Sum().total
    total.assign(5)
    later = total + 1.0
    total.assign(0)
    total.assign(later)
    assert total.numpy() == 6
