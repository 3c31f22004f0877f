"""NaN in the data never reaches a weight, and tables with nothing in them are refused."""

import io

import keras
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from keras import layers, ops

import gingham
from gingham.core.devices import using
from trainer.models import X, Y, assert_close, descended, fit, linear, refused, spoiled

WEIGHTS = np.ones(len(X), "float32")
WAYS = {
    "arrays": lambda m, x, y, w: fit(m, x, y, sample_weight=w, batch_size=12),
    "tables": lambda m, *data: WAYS["arrays"](m, *map(pd.DataFrame, data)),
    "sparse": lambda m, x, y, w: WAYS["arrays"](m, scipy.sparse.csr_array(x), y, w),
    "stream": lambda m, *data: fit(m, iter([data])),
    "train_on_batch": lambda m, *data: m.train_on_batch(*data),
}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("part", ["x", "y", "sample_weight"])
def test_a_gap_is_located_and_changes_nothing(way, part):
    data, model = {"x": X, "y": Y, "sample_weight": WEIGHTS}, linear()
    data[part] = spoiled(data[part], np.nan, "float32")
    with refused(model, f"In {part},.* row 9.*: found NaN.*not taken"):
        WAYS[way](model, *data.values())
    assert model.optimizer.iterations.numpy() == 0
    WAYS[way](model, X, Y, WEIGHTS)
    assert_close(model.get_weights()[0], descended(12))


@pytest.mark.parametrize(
    ("device", "eagerly", "options"),
    [
        ("llvm_cpu", False, {"gradient_accumulation_steps": 4}),
        ("llvm_cpu", True, {}),
        pytest.param("opencl", False, {}, marks=pytest.mark.full),
    ],
)
def test_earlier_steps_stand_and_no_state_is_spoiled(device, eagerly, options):
    model = keras.Sequential([keras.Input((3,)), layers.BatchNormalization(), layers.Dense(2)])
    model.compile(keras.optimizers.Adam(**options), "mae", run_eagerly=eagerly)
    with using(device), pytest.raises(gingham.FeedError, match="row 9, column 1: found infinity"):
        fit(model, spoiled(X, np.inf, "float32"), Y, batch_size=4)
    assert model.optimizer._iterations.numpy() == 2
    assert all(np.isfinite(each).all() for each in [*model.variables, *model.optimizer.variables])


def test_optimizers_in_a_dict_are_not_spoiled_by_an_eager_step():
    class Pair(keras.Sequential):
        def train_step(self, data):
            gradients = gingham.grad(lambda: (self(data[0]) ** 2).sum(), self.weights)()
            self.optimizers["critic"].apply(gradients, self.weights)
            return {}

    model = Pair([keras.Input((3,)), layers.Dense(2)])
    model.optimizers = {"critic": keras.optimizers.Adam()}
    model.compile(run_eagerly=True)
    with pytest.raises(gingham.FeedError, match="row 9, column 1: found NaN"):
        fit(model, spoiled(X, np.nan, "float32"), Y, batch_size=4)
    assert all(np.isfinite(each).all() for each in model.optimizers["critic"].variables)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("way", ["arrays", "tables", "stream", "train_on_batch"])
def test_a_model_that_masks_gaps_trains(way):
    def filled(x):
        return ops.where(ops.isnan(x), 0, x)

    x, y, kernels = X.copy(), Y.copy(), []
    x[3], y[5] = np.nan, np.nan
    for data in ((x, y), (np.nan_to_num(x), np.nan_to_num(y))):
        dense = layers.Dense(2, kernel_initializer="ones")
        model = keras.Sequential([keras.Input((3,)), layers.Lambda(filled), dense])
        model.compile("sgd", lambda y, p: keras.losses.huber(filled(y), p), metrics=["mae"])
        WAYS[way](model, *data, WEIGHTS)
        kernels.append(dense.kernel.numpy())
    assert (kernels[0] != 1).all()
    assert_close(*kernels)


@pytest.mark.filterwarnings("error")
def test_numbers_whose_sum_overflows_are_no_gap():
    data = gingham.core.feeds.check(np.full((4, 4), 3e38, "float32"), gingham.core.feeds.Source())
    assert data.first_gap(range(4)) is None


def test_large_data_is_searched_to_its_end():
    x, model = np.zeros((1_500_000, 3), "float32"), linear()
    x[-1, 2] = np.nan
    with refused(model, "In x, row 1499999, column 2: found NaN"):
        fit(model, x, np.zeros((len(x), 2), "float32"), batch_size=len(x))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("age;rent;price\n31;850,5;1200,25\n45;900,5;2100,5\n", "sep=';'.*decimal=','"),
        ("age\trent\n31\t850,5\n45\t900,5\n", r"sep='\\t'"),
        ("age;rent\n31,5;850\n45,5;900\n", "sep"),
        ("age;rent, EUR\n31;850,5\n45;900,5\n", "sep=';'"),
        ("age,rent,price\n31,850,1200\n45,900,2100\n,,\n", "row 2: the whole row is empty"),
        ("age,price\n31,1200\n,\n45,2100\n", "row 1: the whole row is empty"),
    ],
)
def test_a_misread_table_is_refused_with_the_cause(text, cause):
    table, model = pd.read_csv(io.StringIO(text)), keras.Sequential([layers.Dense(1)])
    model.compile("sgd", "mae")
    with pytest.raises(gingham.FeedError, match=f"(?s){cause}"):
        fit(model, table.iloc[:, :-1], table.iloc[:, -1])


def test_the_decimals_of_a_misread_table_are_not_taken_for_data():
    table = pd.read_csv(io.StringIO("age;rent\n31;850,5\n45;900,5\n"))
    with pytest.raises(gingham.FeedError, match="sep=';'"):
        keras.Sequential([layers.Dense(1)]).predict(table)


def test_targets_that_come_from_a_trailing_separator_are_explained():
    table, model = pd.read_csv(io.StringIO("a,b,c,\n1,2,3,\n4,5,6,\n")), linear()
    warned = pytest.warns(gingham.core.feeds.FeedWarning, match="separator at the end of each line")
    with warned, refused(model, "In y, row 0, column 'Unnamed: 3': found NaN"):
        fit(model, table.iloc[:, :-1], table.iloc[:, -1])
