"""Training scripts as a user would write them for one device. The tests run them under mpiexec.

Usage: scenarios.py FOLDER NAME... Each rank leaves what each scenario returned in FOLDER.
"""

import pickle
import random
import sys
from pathlib import Path

import keras
import numpy as np
from keras import layers, ops

import gingham
from gingham.core.devices import current_device

RANK = keras.distribution.DataParallel().data_shard_id
RANKS = keras.distribution.DataParallel().num_processes
SAME_AS_ALONE = []
"""The scenarios whose results do not depend on the number of ranks."""


def same_as_alone(scenario):
    SAME_AS_ALONE.append(scenario.__name__)
    return scenario


def table(rows=33):
    """In batches of 16, the last has one row, so other ranks get none."""
    rng = np.random.default_rng(0)
    return rng.normal(size=(rows, 5)).astype("float32"), rng.integers(0, 3, rows)


def network(*middle, kind=keras.Model, **options):
    x = inputs = keras.Input((5,))
    for layer in (layers.Dense(8, "tanh", **options), *middle, layers.Dense(3, "softmax")):
        x = layer(x)
    return kind(inputs, x)


def classifier(*middle, optimizer=None, **options):
    model = network(*middle)
    optimizer = optimizer or keras.optimizers.SGD(0.1, momentum=0.9)
    model.compile(optimizer, "sparse_categorical_crossentropy", metrics=["accuracy"], **options)
    return model


def outcome(model, history, **more):
    return {"weights": model.get_weights(), "history": history.history, **more}


def fitted(model, *data, **options):
    return outcome(model, model.fit(*data, **{"epochs": 2, "verbose": 0, **options}))


@same_as_alone
def shuffled_arrays(folder):
    model = network(kernel_regularizer="l2", activity_regularizer="l2")
    if RANK:
        model.set_weights([weight + RANK for weight in model.get_weights()])
    optimizer = keras.optimizers.SGD(0.1, momentum=0.9, global_clipnorm=0.3)
    model.compile(optimizer, "sparse_categorical_crossentropy", weighted_metrics=["accuracy"])
    np.random.seed(RANK)
    weights = np.linspace(0, 2, 49)
    return fitted(model, *table(49), batch_size=16, sample_weight=weights, validation_split=0.32)


class Batches(keras.utils.PyDataset):
    def __init__(self):
        super().__init__()
        self.x, self.y = table()
        self.order = np.arange(33)

    def __len__(self):
        return 3

    def __getitem__(self, index):
        rows = self.order[16 * index : 16 * index + 16]
        return self.x[rows], self.y[rows]

    def on_epoch_end(self):
        np.random.shuffle(self.order)


@same_as_alone
def py_dataset_with_data_parallel(folder):
    with keras.distribution.DataParallel().scope():
        return fitted(classifier(), Batches(), validation_data=Batches())


@same_as_alone
def generator(folder):
    x, y = table()
    batches = ((x[start : start + 16], y[start : start + 16]) for start in (0, 16, 32) * 2)
    model = classifier(steps_per_execution=3)
    return fitted(model, batches, steps_per_epoch=3, shuffle=False, class_weight={0: 3.0})


@same_as_alone
def shuffled_apart(folder):
    """As by a loader with a generator of its own, and no seed."""
    (x, y), model = table(), classifier()
    parts = np.split(np.random.default_rng(RANK).permutation(33), [16, 32])
    history = model.fit(((x[rows], y[rows]) for rows in parts), shuffle=False, verbose=0)
    order = np.concatenate(parts)[:20]
    return outcome(model, history, logs=model.evaluate(x[order], y[order], verbose=0))


@same_as_alone
def a_loss_that_reduces_itself(folder):
    model = network()
    model.compile("sgd", keras.losses.SparseCategoricalFocalCrossentropy(reduction="sum"))
    return fitted(model, *table(), batch_size=16, shuffle=False)


@same_as_alone
def masks_and_reductions(folder):
    rng = np.random.default_rng(0)
    ids = rng.integers(1, 9, (17, 6)) * (np.arange(6) < rng.integers(1, 7, (17, 1)))
    inputs = keras.Input((6,), dtype="int32")
    embedded = layers.Embedding(9, 4, mask_zero=True)(inputs)
    names = ["sum_over_batch_size", "sum", "mean_with_sample_weight"]
    model = keras.Model(inputs, [layers.Dense(1, name=name)(embedded) for name in names])
    losses = [keras.losses.MeanSquaredError(reduction=name) for name in names]
    model.compile(keras.optimizers.SGD(0.01), losses, metrics=[["mae"], [], []])
    y, weights = rng.normal(size=(17, 6, 1)), rng.uniform(size=(17, 6))
    return fitted(model, ids, [y] * 3, sample_weight=[weights] * 3, batch_size=8)


@same_as_alone
def unreduced_loss_and_counting_metrics(folder):
    x, y = table()
    model = keras.Sequential([keras.Input((5,)), layers.Dense(1, "sigmoid")])
    loss = keras.losses.BinaryCrossentropy(reduction=None)
    model.compile(keras.optimizers.SGD(0.01), loss, metrics=["auc", "precision", "r2_score"])
    return fitted(model, x, y[:, None] > 0, batch_size=16)


@same_as_alone
def r2_of_targets_with_an_offset(folder):
    x = np.sort(np.random.default_rng(0).normal(size=(33, 1)), 0) + 1e5
    model = keras.Sequential([keras.Input((1,)), layers.Identity()])
    model.compile(loss="mse", metrics=[keras.metrics.R2Score(num_regressors=2)])
    return {"logs": model.evaluate(x + 0.5, x, batch_size=16, verbose=0, return_dict=True)}


class OwnLoss(keras.Model):
    def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None, training=True):
        errors = ops.square(y_pred - ops.one_hot(y, 3))
        return ops.mean(errors) + 0.1 * ops.sum(ops.square(self.trainable_weights[0]))


@same_as_alone
def own_loss_with_scaling_and_accumulation(folder):
    model = network(kind=OwnLoss)
    inner = keras.optimizers.SGD(0.1, gradient_accumulation_steps=2)
    model.compile(keras.optimizers.LossScaleOptimizer(inner))
    return fitted(model, *table(), batch_size=16)


class OwnStep(keras.Model):
    """Two optimizers, one weight updated by hand, a tracker, and a log that is no metric."""

    def __init__(self, *args):
        super().__init__(*args)
        self.second = keras.optimizers.SGD(0.05, clipnorm=0.1)
        self.tracker = keras.metrics.Mean(name="tracked")

    def train_step(self, data):
        x, y = data
        variables = self.trainable_weights
        objective = gingham.value_and_grad(lambda: self.compute_loss(x, y, self(x)), variables)
        loss, gradients = objective()
        self.optimizer.apply(gradients[:2], variables[:2])
        self.second.apply_gradients([(gradients[2], variables[2])])
        variables[3].assign_sub(0.1 * gradients[3])
        self.tracker.update_state(loss)
        return {"running": self.tracker.result(), "last": loss}


def with_own_step(**options):
    model = network(kind=OwnStep)
    model.compile(keras.optimizers.SGD(0.1), "sparse_categorical_crossentropy", **options)
    return fitted(model, *table(), batch_size=16)


@same_as_alone
def own_step(folder):
    return with_own_step()


@same_as_alone
def own_step_run_eagerly(folder):
    return with_own_step(run_eagerly=True)


@same_as_alone
def single_batches(folder):
    model, (x, y) = classifier(), table(16)
    losses = [model.train_on_batch(x, y) for _ in range(2)]
    return [model.get_weights(), losses, model.test_on_batch(x, y), model.predict(x, verbose=0)]


@same_as_alone
def stopping(folder):
    class Impatient(keras.callbacks.Callback):
        def on_train_batch_end(self, batch, logs):
            if RANK == RANKS - 1:
                self.model.stop_training = batch == 1

    model, (x, y) = classifier(), table(32)
    early = keras.callbacks.EarlyStopping(patience=1, restore_best_weights=True)
    options = {"batch_size": 16, "epochs": 20}
    first = fitted(model, x, y, validation_data=(x, (y + 1) % 3), callbacks=[early], **options)
    assert len(first["history"]["loss"]) < 20
    return [first, fitted(model, *table(48), callbacks=[Impatient()], **options)]


@same_as_alone
def data_of_its_own(folder):
    distribution, (x, y) = keras.distribution.DataParallel(auto_shard_dataset=False), table(16)
    mine = np.array_split(np.arange(16), RANKS)[RANK]
    with distribution.scope():
        return fitted(classifier(), x[mine], y[mine], batch_size=16)


@same_as_alone
def convolutions(folder):
    rng = np.random.default_rng(0)
    stack = [layers.Conv2D(4, 3, activation="tanh"), layers.Flatten(), layers.Dense(2)]
    model = keras.Sequential(stack)
    model.compile(keras.optimizers.Adam(0.01, epsilon=1e-3), "mse")
    return fitted(model, rng.normal(size=(12, 6, 6, 2)), rng.normal(size=(12, 2)), batch_size=6)


def dropout(folder):
    """With inputs of ones and one row for each rank, each weight moves by its count of masks."""
    dense = layers.Dense(1, use_bias=False, kernel_initializer="zeros")
    model = keras.Sequential([keras.Input((256,)), layers.Dropout(0.5), dense])
    model.compile(keras.optimizers.SGD(RANKS / 2), lambda y, y_pred: -y_pred)
    model.train_on_batch(np.ones((RANKS, 256)), np.zeros(RANKS))
    return sorted(set(model.get_weights()[0].round().ravel().tolist()))


def batch_norm(folder):
    model = keras.Sequential([keras.Input((5,)), layers.BatchNormalization(momentum=0.0)])
    model.compile("sgd", "mse")
    x = table(7)[0]
    model.train_on_batch(x, x)
    return x, *model.get_weights()[2:]


def writing(folder):
    model, mine = classifier(), folder / f"of_rank_{RANK}"
    mine.mkdir()
    writers = [
        keras.callbacks.ModelCheckpoint(mine / "best.keras"),
        keras.callbacks.CSVLogger(mine / "log.csv"),
    ]
    model.summary()
    model.fit(*table(16), batch_size=16, epochs=1, callbacks=writers, verbose=2)
    if RANK == 0:
        model.save_weights(mine / "alone.weights.h5")
    model.save(folder / "final.keras")
    loaded = keras.models.load_model(folder / "final.keras")
    np.testing.assert_array_equal(loaded.get_weights()[0], model.get_weights()[0])
    return sorted(path.name for path in mine.iterdir())


def surroundings(folder):
    keras.distribution.initialize()
    return {"devices": keras.distribution.list_devices(), "mine": current_device().name}


def seed():
    """Keras's own way imports TensorFlow, if it is installed, which takes seconds."""
    random.seed(0)
    np.random.seed(0)


def run(name, folder):
    seed()
    return globals()[name](folder)


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    results = {name: run(name, folder) for name in sys.argv[2:]}
    (folder / f"{RANK}.pickle").write_bytes(pickle.dumps(results))
