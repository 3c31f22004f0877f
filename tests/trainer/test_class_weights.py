"""Each label gets its class's weight. The batch is as long as the sequences, to hide no mix-up."""

import keras
import numpy as np
import pytest
from keras import layers, losses, ops

from gingham import FeedError

RANDOM = np.random.default_rng(0)
LOGITS, LABELS = RANDOM.normal(size=(6, 6, 3)).astype("float32"), RANDOM.integers(0, 3, (6, 6))
WEIGHTS = np.array([1.0, 2.0, 5.0])
SPARSE = losses.SparseCategoricalCrossentropy(from_logits=True)


class Unchanged(keras.Model):
    def __init__(self):
        super().__init__()
        self.bias = self.add_weight((), "zeros")

    def call(self, x):
        return x + self.bias


def declared(x):
    return keras.Sequential([keras.Input(x.shape[1:]), Unchanged(), layers.Identity()])


def first_loss(model, loss, x, y=None):
    model.compile(keras.optimizers.SGD(0.0), loss)
    options = {"class_weight": dict(enumerate(WEIGHTS)), "verbose": 0, "shuffle": False}
    return model.fit(x, y, **options).history["loss"][0]


@pytest.mark.parametrize("make", [declared, lambda _: Unchanged()])
@pytest.mark.parametrize(
    ("loss", "y"),
    [
        (SPARSE, LABELS),
        (SPARSE, LABELS[..., None]),
        (losses.CategoricalCrossentropy(from_logits=True), np.eye(3)[LABELS]),
    ],
)
def test_a_label_for_each_step(make, loss, y):
    picked = np.take_along_axis(LOGITS, LABELS[..., None], -1)[..., 0]
    wanted = np.mean((np.log(np.exp(LOGITS).sum(-1)) - picked) * WEIGHTS[LABELS])
    assert first_loss(make(LOGITS), loss, LOGITS, y) == pytest.approx(wanted, 1e-5)
    assert first_loss(make(LOGITS), loss, iter([(LOGITS, y)])) == pytest.approx(wanted, 1e-5)


def test_a_yes_or_no_for_each_step():
    x, y, loss = LOGITS[..., :1], LABELS % 2, losses.BinaryCrossentropy(from_logits=True)
    wanted = np.mean(np.logaddexp(0, x[..., 0] * (1 - 2 * y)) * WEIGHTS[y])
    assert first_loss(declared(x), loss, x, y) == pytest.approx(wanted, 1e-5)
    with pytest.warns(UserWarning, match=r"class_weight.*\n.*pass y\[\.\.\., None\]"):
        first_loss(Unchanged(), loss, x, y)


def test_a_loss_that_merges_the_steps_is_refused():
    def per_sequence(truth, guess):
        return ops.mean(losses.sparse_categorical_crossentropy(truth, guess, True), -1)

    with pytest.raises(FeedError, match=r"class_weight.*shape \(6,\).*shape \(\)"):
        first_loss(declared(LOGITS), per_sequence, LOGITS, LABELS)
