import keras
import numpy as np
import pytest
from keras import random
from scipy import stats

import gingham
from keras_gingham.src.random import keys

COUNT = 20_000
UNLIKELY = 1e-3  # The seeds are fixed, so a test that passes once always does.


@pytest.mark.parametrize(
    ("draw", "arguments", "distribution"),
    [
        (random.uniform, (-1, 3), stats.uniform(-1, 4)),
        (random.normal, (2, 3), stats.norm(2, 3)),
        (random.truncated_normal, (2, 3), stats.truncnorm(-2, 2, 2, 3)),
        (random.gamma, (0.3,), stats.gamma(0.3)),
        (random.gamma, (4.0,), stats.gamma(4)),
        (random.beta, (0.5, 2.0), stats.beta(0.5, 2)),
    ],
)
def test_continuous_distributions(draw, arguments, distribution):
    values = draw((COUNT,), *arguments, seed=1).numpy()
    assert stats.kstest(values, distribution.cdf).pvalue > UNLIKELY


@pytest.mark.parametrize(
    ("draw", "chances"),
    [
        (lambda: random.randint((COUNT,), -2, 5, seed=1) + 2, np.full(7, 1 / 7)),
        (
            lambda: random.categorical(np.log([[1, 2, 5]]), COUNT, seed=1)[0],
            np.array([1, 2, 5]) / 8,
        ),
        (
            lambda: random.binomial((COUNT,), 6, 0.4, "int32", seed=1),
            stats.binom.pmf(range(7), 6, 0.4),
        ),
    ],
)
def test_discrete_distributions(draw, chances):
    counts = np.bincount(draw().numpy())
    assert stats.chisquare(counts, chances * COUNT).pvalue > UNLIKELY


def test_binomial_at_the_extremes():
    assert random.binomial((3,), [9, 9, 0], [0.0, 1.0, 0.5], seed=1).tolist() == [0, 9, 0]


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64"])
def test_uniform_stays_below_its_upper_end(dtype):
    values = random.uniform((COUNT,), 1, 2, dtype, seed=1)
    assert values.dtype == dtype
    assert 1 <= values.numpy().min() < values.numpy().max() < 2


def test_dropout_scales_what_it_keeps_and_its_gradient_has_the_same_mask():
    dropped, gradient = gingham.value_and_grad(
        lambda x: random.dropout(x, 0.75, (None, 1), seed=1)
    )(np.ones((COUNT, 2), "float32"))
    assert set(map(tuple, dropped.tolist())) == {(0, 0), (4, 4)}
    assert stats.binomtest(int((dropped[:, 0] > 0).sum()), COUNT, 0.25).pvalue > UNLIKELY
    np.testing.assert_array_equal(gradient, dropped)


def test_shuffle_moves_rows_whole():
    rows = np.arange(40).reshape(20, 2).tolist()
    shuffled = random.shuffle(np.array(rows), seed=1).tolist()
    assert shuffled != rows
    assert sorted(shuffled) == rows


def test_compiled_draws_are_the_eager_ones():
    eager, compiled = random.SeedGenerator(5), random.SeedGenerator(5)
    draw = gingham.jit(lambda: random.randint((50,), 0, 2**31 - 1, seed=compiled))
    draws = [draw().tolist() for _ in range(2)]
    assert draws == [random.randint((50,), 0, 2**31 - 1, seed=eager).tolist() for _ in range(2)]
    assert draws[0] != draws[1]


def test_an_unseeded_draw_is_new_on_every_compiled_call():
    keras.utils.set_random_seed(0)
    draw = gingham.jit(lambda: random.uniform(()))
    assert len({float(draw()) for _ in range(4)}) == 4


@pytest.mark.parametrize("shape", [(3, 5, 7), (100,)])
def test_more_values_than_one_range_holds_go_on_with_the_same_stream(monkeypatch, shape):
    expected = keras.random.uniform(shape, seed=1)
    monkeypatch.setattr(keys, "_LONGEST_RANGE", 16)
    monkeypatch.setattr(keys, "_ROW", 8)
    np.testing.assert_array_equal(keras.random.uniform(shape, seed=1), expected)


def test_a_weight_that_cannot_fit_is_out_of_memory():
    with pytest.raises(gingham.OutOfMemoryError):
        keras.layers.Layer().add_weight(shape=(2**24, 2**24)).numpy()
