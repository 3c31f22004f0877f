"""fit, evaluate, predict and the single-batch methods."""

import copy
import itertools
import pickle
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import keras
import numpy as np
import pytest
from keras import layers, ops

import gingham
from trainer.models import KERNEL, LABELS, RATE, X, Y, assert_close, descended, fit, linear


@pytest.mark.parametrize("options", [{}, {"run_eagerly": True}, {"steps_per_execution": 2}])
def test_fit_descends_through_a_short_last_batch(options):
    fit(model := linear(**options), X, Y, batch_size=5)
    kernel = descended(5)
    assert_close(model.weights[0], kernel)
    assert_close(model.predict(X, batch_size=5, verbose=0), X @ kernel)
    assert_close(model.evaluate(X, Y, batch_size=5, verbose=0), np.mean((X @ kernel - Y) ** 2))


def test_single_batches_report_that_batch_alone():
    model = linear(metrics=["mae"])
    for _ in range(2):
        error = X @ model.get_weights()[0] - Y
        expected = [np.mean(error**2), np.mean(abs(error))]
        assert_close(model.test_on_batch(X, Y), expected)
        assert_close(model.train_on_batch(X, Y), expected)
    assert_close(model.predict_on_batch(X), X @ descended(12, kernel=descended(12)))


def test_sample_and_class_weights():
    weights = np.where(Y.argmax(axis=1), 0.5, 1.0)
    for options in ({"sample_weight": weights}, {"class_weight": {1: 0.5}}):
        fit(model := linear(), X, Y, **options)
        assert_close(model.weights[0], descended(4, weights=weights))


def test_validation_split_holds_out_the_last_rows_unweighted():
    history = fit(model := linear(), X, Y, validation_split=0.25, class_weight={0: 0.5, 1: 0.5})
    kernel = descended(4, rows=9, weights=np.full(12, 0.5))
    assert_close(model.weights[0], kernel)
    assert_close(history["val_loss"], [np.mean((X[9:] @ kernel - Y[9:]) ** 2)])


def test_each_epoch_is_validated_on_the_same_batches():
    model = linear(optimizer=keras.optimizers.SGD(0.0))
    history = fit(model, X, Y, epochs=2, validation_data=(X, Y), validation_steps=1)
    assert_close(history["val_loss"], [np.mean((X[:4] @ KERNEL - Y[:4]) ** 2)] * 2)


def test_shuffling_follows_the_seed_and_visits_every_row():
    class Recorder(keras.Model):
        def train_step(self, data):
            return {"row": data[0, 0]}

    def order(seed):
        keras.utils.set_random_seed(seed)
        (model := Recorder()).compile()
        seen = []
        watcher = keras.callbacks.LambdaCallback(
            on_batch_end=lambda _, logs: seen.append(logs["row"])
        )
        fit(
            model,
            np.arange(12.0)[:, None],
            batch_size=1,
            shuffle=True,
            epochs=2,
            callbacks=[watcher],
        )
        return seen[:12], seen[12:]

    first, second = order(1)
    assert sorted(first) == sorted(second) == list(range(12)) and first != second
    assert order(1) == (first, second) != order(2)


def test_logs_are_read_only_for_those_who_listen(monkeypatch):
    reads, numpy = [], gingham.Tensor.numpy
    monkeypatch.setattr(gingham.Tensor, "numpy", lambda self: reads.append(1) or numpy(self))
    model, counts = linear(), []
    for rows in (2, 2, 12):
        reads.clear()
        fit(model, X[:rows], Y[:rows], batch_size=1)
        counts.append(len(reads))
    assert counts[1] == counts[2]


def test_the_progress_bar_ends_on_the_last_step_of_a_stream(capsys):
    keras.config.enable_interactive_logging()
    history = fit(linear(), ((X, Y) for _ in range(7)), verbose=1)
    last = capsys.readouterr().out.split("\r")[-1]
    assert "7/7" in last and f"{history['loss'][0]:.4f}" in last


def test_a_generator_may_refill_one_buffer():
    def batches():
        x, y = np.empty((4, 3), "float32"), np.empty((4, 2), "float32")
        for start in range(0, 12, 4):
            x[:], y[:] = X[start : start + 4], Y[start : start + 4]
            yield x, y

    fit(model := linear(), batches())
    assert_close(model.weights[0], descended(4))


def test_an_endless_stream_goes_on_where_the_last_epoch_stopped():
    batches = itertools.cycle(zip(np.split(X, 3), np.split(Y, 3), strict=True))
    fit(model := linear(), batches, steps_per_epoch=2, epochs=3)
    assert_close(model.weights[0], descended(4, kernel=descended(4)))
    assert "gingham-feed" not in [thread.name for thread in threading.enumerate()]


def test_an_error_in_a_callback_leaves_whole_steps():
    def fail(step, logs):
        if step == 1:
            raise KeyError("stop")

    with pytest.raises(KeyError):
        fit(model := linear(), X, Y, callbacks=[keras.callbacks.LambdaCallback(on_batch_end=fail)])
    assert int(model.optimizer.iterations.numpy()) == 2
    assert_close(model.weights[0], descended(4, rows=8))


def test_the_model_runs_in_python_once_for_each_step_and_shape():
    calls = []
    inputs = keras.Input((3,))
    hidden = layers.Lambda(lambda x: calls.append(1) or x, output_shape=(3,))(inputs)
    model = keras.Model(inputs, layers.Dense(2, "softmax")(hidden))
    model.compile("adam", "sparse_categorical_crossentropy", metrics=["accuracy"])
    for _ in range(2):
        fit(model, X, LABELS, epochs=2)
        model.train_on_batch(X[:4], LABELS[:4])
    assert len(calls) == 1


def test_layers_that_xla_cannot_take_are_compiled():
    class Traced(layers.RandomRotation):
        def call(self, images, training=True):
            shown.append(repr(images))
            return super().call(images, training=training)

    shown = []
    model = keras.Sequential(
        [keras.Input((4, 4, 1)), Traced(0.2), layers.Flatten(), layers.Dense(2)]
    )
    model.compile("sgd", "mse")
    fit(model, np.ones((12, 4, 4, 1)), Y)
    assert len(shown) == 1 and "traced" in shown[0]


def test_threads_predict_at_once_from_the_first_call():
    model = linear()
    with ThreadPoolExecutor(4) as pool:
        results = pool.map(lambda rows: model.predict(X[:rows], 5, verbose=0), [3, 12] * 8)
    for result in results:
        assert_close(result, X[: len(result)] @ KERNEL)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_trained_model_can_be_copied(clone):
    fit(model := linear(), X, Y)
    fit(twin := clone(model), X, Y)
    assert_close(twin.weights[0], descended(4, kernel=descended(4)))
    assert_close(model.predict_on_batch(X), X @ descended(4))


def test_predicting_no_rows_gives_no_rows():
    assert linear().predict(X[:0], verbose=0).shape == (0, 2)


def test_a_generate_step_is_compiled_and_follows_the_weights():
    class Generator(keras.Model):
        def generate_step(self, inputs, stop_token_ids=None):
            calls.append(stop_token_ids)
            return {"ids": ops.matmul(inputs["ids"], inner.weights[0])}

    calls, inner, model = [], linear(), Generator()
    model.generate_function = model.generate_step
    for scale in (1, 2):
        inner.set_weights([KERNEL * scale])
        assert_close(
            model.generate_function({"ids": X}, stop_token_ids=(1,))["ids"], X @ KERNEL * scale
        )
    assert calls == [(1,)]
    model.generate_function = None
    assert model.generate_function is None


def test_ctrl_c_leaves_no_optimizer_half_built(ctrl_c):
    class Interrupted(keras.optimizers.SGD):
        def add_optimizer_variables(self, *args, **kwargs):
            signal.raise_signal(signal.SIGINT)
            return super().add_optimizer_variables(*args, **kwargs)

    model = linear(optimizer=Interrupted(RATE, momentum=1e-9))
    with pytest.raises(KeyboardInterrupt):
        fit(model, X, Y)
    fit(model, X, Y)
    assert_close(model.weights[0], descended(4))
