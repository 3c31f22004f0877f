"""Any change to a model is seen by the next call, and nothing else compiles it again."""

import dataclasses
from functools import partial
from types import SimpleNamespace

import keras
import numpy as np
import pytest
from keras import layers

import gingham
from trainer.models import KERNEL, RATE, X, Y, assert_close, descended, fit, linear


class Scaled(keras.Model):
    def __init__(self):
        super().__init__()
        self.scale, self.traces = 1.0, 0

    def call(self, x):
        self.traces += 1
        return x * self.scale


def test_an_attribute_is_seen_and_switching_it_back_is_free():
    (model := Scaled()).build((None, 3))
    for scale in (1.0, 2.0, 1.0, 2.0):
        model.scale = scale
        assert_close(model.predict_on_batch(X), X * scale)
    assert model.traces == 2


def test_an_attribute_that_keeps_changing_is_named():
    model = Scaled()
    with pytest.warns(UserWarning, match=r"keeps happening to Scaled\.scale"):
        for scale in range(10):
            model.scale = scale
            assert_close(model.predict_on_batch(X), X * scale)


def test_layers_added_removed_and_edited():
    model = linear()
    model.predict_on_batch(X)
    model.add(layers.ReLU())
    assert_close(model.predict_on_batch(X), np.maximum(X @ KERNEL, 0))
    model.pop()
    model.layers[0].activation = keras.activations.tanh
    assert_close(model.predict_on_batch(X), np.tanh(X @ KERNEL))


@pytest.mark.parametrize("pick", [lambda model: model.layers[0], lambda model: model.weights[0]])
def test_freezing_without_compiling_again(pick):
    fit(model := linear(), X, Y)
    pick(model).trainable = False
    with pytest.warns(UserWarning, match="trainable weights"):
        fit(model, X, Y)
    assert_close(model.weights[0], descended(4))
    pick(model).trainable = True
    fit(model, X, Y)
    assert_close(model.weights[0], descended(4, kernel=descended(4)))


def test_a_callback_changes_a_layer_between_two_steps():
    def freeze(step, logs):
        model.layers[0].trainable = step < 1

    model = linear()
    with pytest.warns(UserWarning, match="trainable weights"):
        fit(model, X, Y, callbacks=[keras.callbacks.LambdaCallback(on_batch_end=freeze)])
    assert_close(model.weights[0], descended(4, rows=8))


def test_a_new_schedule_an_optimizer_setting_and_a_new_loss():
    constant = keras.optimizers.schedules.PiecewiseConstantDecay
    fit(model := linear(optimizer=keras.optimizers.SGD(constant([1], [0.0, 0.0]))), X, Y)
    model.optimizer.learning_rate = constant([1], [RATE, RATE])
    fit(model, X, Y)
    assert_close(model.weights[0], descended(4))
    model.optimizer.clipvalue = 1e-9
    fit(model, X, Y)
    assert_close(model.weights[0], descended(4))
    model.evaluate(X, Y, verbose=0)
    model.compile("sgd", "mae")
    assert_close(model.evaluate(X, Y, verbose=0), np.mean(abs(X @ descended(4) - Y)))


ONES = np.ones((4, 1), "float32")


def unit(**options):
    dense = layers.Dense(1, use_bias=False, kernel_initializer="ones", **options)
    return keras.Sequential([keras.Input((1,)), dense])


class Weighted(keras.losses.Loss):
    """Its value is what `read` makes of its attributes."""

    def __init__(self, read, **attributes):
        super().__init__()
        vars(self).update(attributes, read=read, traces=0)

    def call(self, truth, guess):
        self.traces += 1
        return guess * self.read(self)


class Annealer(keras.callbacks.Callback):
    beta, batches = 1.0, 0

    def on_test_batch_begin(self, batch, logs=None):
        self.batches += 1


@dataclasses.dataclass(slots=True)
class Options:
    scales: dict


def first_scale(scales):
    return lambda _: scales[0]


@pytest.mark.parametrize(
    ("held", "read", "change"),
    [
        (np.float32(1), lambda s: s.held, lambda s: setattr(s, "held", np.float32(3))),
        (1, lambda s: s.held, lambda s: setattr(s, "held", np.full(1, 3.0))),
        ([[0, 1.0]], lambda s: s.held[0][1], lambda s: s.held[0].__setitem__(1, 3.0)),
        ([1.0], lambda s: sum(s.held), lambda s: s.held.append(2.0)),
        (np.ones(1), lambda s: s.held, lambda s: s.held.fill(3)),
        (None, lambda s: getattr(s, "later", 1), lambda s: setattr(s, "later", 3)),
        (SimpleNamespace(a=1), lambda s: s.held.a, lambda s: setattr(s.held, "a", 3)),
        (Options({0: 1}), lambda s: s.held.scales[0], lambda s: s.held.scales.update({0: 3})),
        (Annealer(), lambda s: s.held.beta, lambda s: setattr(s.held, "beta", 3)),
        (partial(int, "1"), lambda s: s.held(), lambda s: setattr(s, "held", partial(int, "3"))),
        (scales := [1], first_scale(scales), lambda s: s.held.insert(0, 3)),
    ],
)
def test_a_setting_is_seen_however_it_is_held(held, read, change):
    (model := unit()).compile("sgd", loss := Weighted(read, held=held))
    assert model.test_on_batch(ONES, ONES) == 1
    change(loss)
    assert model.test_on_batch(ONES, ONES) == 3


def test_what_no_step_reads_and_equal_values_compile_nothing():
    loss = Weighted(lambda s: s.annealer.beta * s.scales[0], annealer=Annealer(), scales=[1.0])
    (model := unit()).compile("sgd", loss)
    model.evaluate(ONES, ONES, batch_size=1, verbose=0, callbacks=[loss.annealer])
    traces, loss.scales, loss.note = loss.traces, [np.float64(1)], "unread"
    model.evaluate(ONES, ONES, batch_size=1, verbose=0, callbacks=[loss.annealer])
    assert loss.traces == traces
    assert "__getattribute__" not in vars(Annealer) | vars(keras.losses.Loss)


def test_metrics_regularizers_constraints_and_wrapped_optimizers():
    schedule = keras.optimizers.schedules.PiecewiseConstantDecay([100], [0.0, 0.0])
    limit, metric = keras.constraints.MaxNorm(9), keras.metrics.Recall(thresholds=[0.5])
    model = unit(kernel_regularizer=keras.regularizers.L2(1.0), kernel_constraint=limit)
    optimizer = keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(schedule))
    model.compile(optimizer, "mse", metrics=[metric])
    assert_close(model.train_on_batch(ONES, ONES), [1, 1])
    model.weights[0].regularizer.l2, metric.thresholds[0], schedule.values[0] = 2.0, 1.0, 0.1
    assert_close(model.train_on_batch(ONES, ONES), [2, 0])
    assert_close(model.weights[0], [[0.6]])
    model.weights[0].regularizer, limit.max_value = None, 0.25
    assert_close(model.train_on_batch(ONES, ONES)[0], 0.16)
    assert_close(model.weights[0], [[0.25]])


def test_a_setting_is_seen_by_the_next_step_and_named_if_it_keeps_changing():
    (model := unit()).compile(keras.optimizers.SGD(0.0), loss := Weighted(lambda s: s.by, by=0))
    raising = keras.callbacks.LambdaCallback(on_batch_begin=lambda n, logs: setattr(loss, "by", n))
    with pytest.warns(UserWarning, match=r"keeps happening to Weighted\.by"):
        history = model.fit(np.ones((9, 1)), np.ones(9), 1, verbose=0, callbacks=[raising]).history
    assert history["loss"] == [4]


def test_a_step_of_ones_own_sees_its_optimizer_change():
    weight, optimizer = keras.Variable(1.0), keras.optimizers.SGD(1.0, clipvalue=0.5)
    step = gingham.jit(lambda: optimizer.apply([keras.ops.ones(())], [weight]))
    step()
    optimizer.clipvalue = 0.25
    step()
    assert weight.numpy() == 0.25


class Reading(layers.Layer):
    def __init__(self, read, held):
        super().__init__()
        self.read, self._held = read, held

    def call(self, x):
        return x * self.read(self._held)


CALLS = {
    "predict": lambda model: model.predict_on_batch(ONES)[0, 0],
    "evaluate": lambda model: model.evaluate(ONES, 0 * ONES, verbose=0),
    "fit": lambda model: model.fit(ONES, 0 * ONES, verbose=0).history["loss"][0],
}


@pytest.mark.parametrize("way", CALLS)
@pytest.mark.parametrize(
    ("make", "read", "change"),
    [
        (lambda: [1.0], sum, lambda held: held.append(2.0)),
        (lambda: {"by": 1}, lambda held: held["by"], lambda held: held.update({"by": 3})),
        (lambda: np.ones(1), lambda held: held, lambda held: held.fill(3)),
        (Annealer, lambda held: held.beta, lambda held: setattr(held, "beta", 3)),
    ],
)
def test_what_a_layer_holds_is_changed_in_place(way, make, read, change):
    (model := unit()).add(layer := Reading(read, make()))
    model.compile(keras.optimizers.SGD(0.0), "mae")
    assert CALLS[way](model) == 1
    change(layer._held)
    assert CALLS[way](model) == 3


def test_a_global_in_a_loss_a_lambda_and_a_step_of_ones_own(monkeypatch):
    class Own(keras.Sequential):
        def test_step(self, data):
            return {"own": super().test_step(data)["loss"] * RATE}

    model = Own([keras.Input((1,)), layers.Lambda(lambda x: x * RATE)])
    model.compile("sgd", lambda truth, guess: guess * RATE)
    for rate in (2.0, 3.0):
        monkeypatch.setitem(globals(), "RATE", rate)
        assert model.test_on_batch(ONES, ONES, return_dict=True)["own"] == rate**3


def test_a_stock_layers_list_and_an_array_in_a_graph_on_every_call():
    x, mask, scaling = keras.Input((1,)), np.ones(1, "float32"), layers.Rescaling([1.0])
    model = keras.Model(x, scaling(x) * mask)
    for value in range(24):
        if value % 12 == 10:
            scaling.scale[0] += 1
        if value % 12 == 11:
            mask += 1
        assert model(ONES)[0, 0] == model.predict_on_batch(ONES)[0, 0] == scaling.scale[0] * mask[0]


def test_numpys_random_numbers_differ_from_batch_to_batch():
    model = keras.Sequential([keras.Input((1,)), layers.Lambda(lambda x: x + np.random.rand())])
    with pytest.warns(UserWarning, match="predict step .* not compiled.*keras.random"):
        assert len(set(model.predict(ONES, batch_size=1, verbose=0).ravel())) == 4


def test_scratch_attributes_and_eager_calls_compile_nothing():
    class Noting(Scaled):
        def call(self, x):
            self.rows, self.last = x.shape[0], x
            self.add_loss(x.sum())
            return super().call(self.last) * self.rows

    (model := Noting()).build((None, 3))
    for _ in range(3):
        for rows in (2, 4):
            assert_close(model.predict_on_batch(X[:rows]), X[:rows] * rows)
            model(X[:1])
    assert not model.predict_function.programs.changes
    assert not model.predict_function.programs.current()._compiled.versions.changes


def assert_sums_its_batches(layer, warning):
    model = keras.Sequential([keras.Input((1,)), layer])
    with pytest.warns(UserWarning, match=warning):
        found = model.predict(np.ones((3, 1)), batch_size=1, verbose=0)
    assert found.ravel().tolist() == [1, 2, 3]


def test_a_layer_that_keeps_a_tensor_from_batch_to_batch():
    class Total(keras.layers.Layer):
        total = 0.0

        def call(self, x):
            self.total = self.total + keras.ops.sum(x)
            return x * self.total

        def compute_output_shape(self, shape):
            return shape

    assert_sums_its_batches(Total(), "reads and changes Total.total")


def test_a_layer_that_keeps_its_batches_in_a_list():
    class Bank(keras.layers.Layer):
        def build(self, shape):
            self.seen = []

        def call(self, x):
            self.seen.append(x)
            return sum(self.seen)

        def compute_output_shape(self, shape):
            return shape

    assert_sums_its_batches(Bank(), "reads and changes Bank.seen")


@pytest.mark.filterwarnings("ignore:.*not compiled")
def test_a_cell_draws_numpys_numbers_at_each_time():
    class Noisy(keras.layers.Layer):
        state_size, rng = 1, np.random.default_rng(0)

        def call(self, x, states):
            return x * self.rng.random(), states

    model = keras.Sequential([keras.Input((5, 1)), keras.layers.RNN(Noisy(), True)])
    with pytest.warns(UserWarning, match="turn by turn"):
        assert len(np.unique(model.predict(np.ones((1, 5, 1)), verbose=0))) == 5


def test_a_draw_inside_the_optimizers_update():
    class Redrawn(keras.constraints.Constraint):
        def __call__(self, weight):
            return weight * 0 + np.random.rand()

    model = keras.Sequential(
        [keras.Input((1,)), keras.layers.Dense(1, kernel_constraint=Redrawn())]
    )
    model.compile("sgd", "mse")
    found = set()
    with pytest.warns(UserWarning, match="random numbers"):
        for _ in range(3):
            model.train_on_batch(np.ones((1, 1)), np.ones((1, 1)))
            found.add(model.get_weights()[0].item())
    assert len(found) == 3
