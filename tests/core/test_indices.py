"""An index out of range is an error wherever it is met, and its step changes nothing."""

import keras
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from keras import layers, ops

import gingham
from gingham.core.devices import find_device, using
from gingham.tensor import State, as_tensor, checks
from gingham.tensor.intervals import interval

TABLE = np.arange(8, dtype="float32").reshape(4, 2)
LOGITS = np.array([[1.0, 2, 3, 4]], "float32")

# Each takes one int32. With the values that it may have.
USES = {
    "take": (lambda i: ops.take(TABLE, i[None], axis=0), range(-4, 4)),
    "take_along_axis": (lambda i: ops.take_along_axis(TABLE, i[None, None], 0), range(-4, 4)),
    "subscript": (lambda i: as_tensor(TABLE)[i], range(-4, 4)),
    "element": (lambda i: as_tensor(TABLE)[i, 1], range(-4, 4)),
    "pairs": (lambda i: as_tensor(TABLE)[np.array([0]), i[None]], range(-2, 2)),
    "slice": (lambda i: ops.slice(TABLE, [i, 0], [2, 2]), [-4, -3, -2, 0, 1, 2]),
    "slice_update": (lambda i: ops.slice_update(TABLE, [i, 0], TABLE[:2]), [-4, -3, -2, 0, 1, 2]),
    "scatter": (lambda i: ops.scatter(i[None, None], [1.0], (4,)), range(-4, 4)),
    "unravel_index": (lambda i: ops.unravel_index(i, (2, 2))[0], range(-4, 4)),
    "logits": (lambda i: ops.sparse_categorical_crossentropy(i[None], LOGITS, True), range(4)),
    "chances": (lambda i: ops.sparse_categorical_crossentropy(i[None], LOGITS / 10), range(4)),
    "ctc label": (lambda i: ops.ctc_loss(i[None, None], LOGITS[None], [1], [1]), range(4)),
    "ctc length": (lambda i: ops.ctc_loss([[1]], LOGITS[None], [1], i[None]), range(2)),
}


def in_scan(use):
    return lambda i: ops.scan(lambda _, x: (None, use(x)), None, ops.stack([i * 0, i]))[1][1]


def in_while(use):
    def run(i):
        def turn(count, _):
            return count + 1, use(i * count)

        return ops.while_loop(lambda count, _: count < 2, turn, (0, use(i * 0)))[1]

    return run


def in_rows(use):
    return lambda i: gingham.vmap(use)(ops.stack([i * 0, i, i * 0]))[1]


WAYS = {
    "eager": lambda use: use,
    "argument": gingham.jit,
    "computed": lambda use: gingham.jit(lambda i: use(i * 3 - 2 * i)),
    "scan": lambda use: gingham.jit(in_scan(use)),
    "eager scan": in_scan,
    "while": lambda use: gingham.jit(in_while(use)),
    "vmap": lambda use: gingham.jit(in_rows(use)),
    "eager vmap": in_rows,
}


def check(way, name):
    use, allowed = USES[name]
    run = WAYS[way](use)
    for value in (*range(-6, 6), -(2**31), 2**31 - 1):
        index = as_tensor(np.int32(value))
        if value in allowed:
            np.testing.assert_allclose(run(index), use(index), 1e-5)
        else:
            with pytest.raises(IndexError, match=f" {value} is out of range"):
                run(index)


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("name", USES)
def test_every_use_in_every_way(way, name):
    with using(find_device("numpy", "the test")):
        check(way, name)


@pytest.mark.parametrize("device", ["llvm_cpu", "opencl:0"])
@pytest.mark.parametrize("way", ["computed", "while"])
def test_on_devices(device, way):
    with using(find_device(device, "the test")):
        check(way, "slice_update")


@pytest.mark.parametrize("dtype", ["int8", "uint8", "uint32", "int64"])
def test_other_dtypes_report_their_value(dtype):
    take = gingham.jit(lambda i: ops.take(TABLE, ops.flip(ops.concatenate([i, i])), axis=0))
    largest = np.iinfo(dtype).max
    assert take(as_tensor([3], dtype)).tolist() == [[6, 7]] * 2
    with pytest.raises(IndexError, match=f"index {largest} .* 4 entries"):
        take(as_tensor([largest], dtype))


def test_a_window_at_a_number_must_fit_too():
    with pytest.raises(IndexError, match=r"start 3 .* window of 2 .* from 0 to 2"):
        ops.slice(TABLE, [3, 0], [2, 2])
    with pytest.raises(IndexError, match="start 3"):
        gingham.jit(lambda x: ops.slice_update(x, [3, 0], x[:2]))(TABLE)


def test_a_branch_that_is_not_taken_checks_nothing():
    def guarded(i):
        return ops.cond(i < 4, lambda: as_tensor(TABLE)[i, 0], lambda: ops.ones(()))

    assert gingham.jit(guarded)(np.int32(9)) == 1
    assert gingham.jit(gingham.vmap(guarded))(np.array([9, 2])).tolist() == [1, 4]
    with pytest.raises(IndexError, match="-9"):
        gingham.jit(guarded)(np.int32(-9))


def test_a_search_that_runs_off_the_end_stops():
    search = gingham.jit(lambda x: ops.while_loop(lambda i: x[i] > 0, lambda i: i + 1, 0))
    assert search(np.array([1, 1, 0])) == 2
    with pytest.raises(IndexError, match="index 3"):
        search(np.array([1, 1, 1]))


def table(rows):
    (layer := layers.Embedding(rows, 1, name="table")).build()
    layer.set_weights([np.arange(rows, dtype="float32")[:, None]])
    return layer


def test_more_positions_than_a_table_has_name_the_layer():
    class Positions(layers.Layer):
        def __init__(self):
            super().__init__()
            self.table = table(4)

        def call(self, x):
            return x + self.table(ops.arange(x.shape[1]))

    model = keras.Sequential([keras.Input((None, 1)), Positions()])
    assert model.predict_on_batch(np.zeros((1, 4, 1))).ravel().tolist() == [0, 1, 2, 3]
    for call in (model, model.predict_on_batch):
        with pytest.raises(IndexError, match=r"table': the index 6 .* 4 entries"):
            call(np.zeros((1, 7, 1)))


@pytest.mark.parametrize("eagerly", [False, True])
def test_a_step_that_fails_and_those_after_it_change_nothing(eagerly):
    doubled = layers.Lambda(lambda x: x * 2)
    model = keras.Sequential([keras.Input((1,), dtype="int32"), doubled, table(4)])
    model.compile(keras.optimizers.SGD(0.25), "mse", run_eagerly=eagerly)
    with pytest.raises(IndexError, match="index 18"):
        model.fit(np.array([[1], [9], [1]]), np.zeros((3, 1, 1)), 1, shuffle=False, verbose=0)
    assert model.get_weights()[0].ravel().tolist() == [0, 1, 1, 3]
    assert model.optimizer.iterations.numpy() == 1
    model.train_on_batch(np.array([[1]]), np.zeros((1, 1, 1)))
    assert model.get_weights()[0].ravel().tolist() == [0, 1, 0.5, 3]


def test_what_keras_defines_stays():
    labels, logits = np.array([1, 255]), np.repeat(LOGITS, 2, 0)
    loss = keras.losses.SparseCategoricalCrossentropy(True, ignore_class=255, reduction=None)
    for run in (lambda f: f, gingham.jit):
        assert run(lambda y: loss(y, logits))(labels)[1] == 0
        assert run(lambda y: ops.one_hot(y, 2))(labels).tolist() == [[0, 1], [0, 0]]
        assert run(lambda y: ops.in_top_k(y, logits, 4))(labels).tolist() == [True, False]
        assert run(lambda y: ops.segment_sum(ops.ones(2), y, 2))(labels).tolist() == [0, 1]


@pytest.mark.parametrize("from_logits", [False, True])
@pytest.mark.parametrize("way", [lambda f: f, gingham.grad], ids=["value", "gradient"])
def test_a_label_whose_loss_a_step_masks_is_its_own_affair(way, from_logits):
    def loss(scores, y):
        return (ops.sparse_categorical_crossentropy(y, scores, from_logits) * (y != -1)).sum()

    masked = gingham.jit(way(loss))
    assert not masked(LOGITS, np.array([-1])).any()
    with pytest.raises(IndexError, match="label -2"):
        masked(LOGITS, np.array([-2]))


@pytest.mark.parametrize("label", [-1, 2])
def test_a_label_that_only_a_metric_leaves_out_is_refused(label):
    model = keras.Sequential([keras.Input((2,)), layers.Dense(2, "softmax")])
    overlap = keras.metrics.MeanIoU(2, ignore_class=2, sparse_y_pred=False)
    model.compile("sgd", "sparse_categorical_crossentropy", metrics=[overlap])
    with pytest.raises(IndexError, match=f"label {label} is out of range"):
        model.train_on_batch(TABLE, np.array([0, 1, label, 1]))
    assert model.optimizer.iterations.numpy() == 0


def test_an_end_token_past_the_table_is_refused_though_the_model_looks_for_it():
    ids = keras.Input((2,), dtype="int32")
    model = keras.Model(ids, table(4)(ids)[..., 0] * ops.equal(ids, 4))
    with pytest.raises(IndexError, match="index 4 is out of range"):
        model.predict_on_batch(np.array([[1, 4]]))


def test_usual_indices_cost_the_device_nothing():
    def step(ids, scores):
        rows = [ids.astype("int32").T, ops.arange(4), scores.argmax(), ops.clip(ids * 2, 0, 3)]
        return [ops.take(TABLE, each, axis=0) for each in rows]

    traced = gingham.jit(step).compiled_for(np.zeros((2, 2), "int32"), LOGITS).traced
    assert not traced.alarm and len(traced.checks.before) == 1


def test_any_condition_can_be_required():
    total = State(as_tensor(0.0))

    @gingham.jit
    def add(x):
        total.write(total.read() + x.sum())
        checks.require(x == x, lambda: ValueError("NaN"))

    add(np.ones(2))
    with pytest.raises(ValueError, match="NaN"):
        add(np.array([1, np.nan]))
    assert total.numpy() == 2


STEPS = [
    lambda x, n: x + n,
    lambda x, n: n - x,
    lambda x, n: x * n,
    lambda x, n: x * x,
    lambda x, n: ops.minimum(x, n),
    lambda x, n: ops.maximum(x, n),
    lambda x, n: ops.where(x > 0, n, x),
    lambda x, n: x.astype("int8").astype("int32"),
    lambda x, n: ops.concatenate([x, ops.argsort(x)])[::2],
]


@settings(max_examples=100, derandomize=True, deadline=None)
@given(st.lists(st.tuples(st.sampled_from(STEPS), st.integers(-70_000, 70_000)), max_size=5))
def test_an_interval_holds_every_value(steps):
    def computed(x):
        x = ops.clip(x, -5, 9)
        for step, number in steps:
            x = step(x, number)
        found.append(interval(x.node))
        return x

    found = []
    with using(find_device("numpy", "the test")):
        values = gingham.jit(computed)(np.arange(-8, 12)).numpy()
    assert found[0][0] <= values.min() and values.max() <= found[0][1]


def embedding(mode=None):
    layer = layers.Embedding(4, 2)
    layer.build()
    if mode:
        layer.quantize(mode)
    return layer


FLOAT_USES = {
    "embedding": embedding,
    "int8": lambda: embedding("int8"),
    "int4": lambda: embedding("int4"),
    "label": lambda: lambda y: ops.sparse_categorical_crossentropy(y, LOGITS[[0] * 3], True),
}


@pytest.mark.parametrize("way", ["eager", "argument", "computed", "vmap", "eager scan"])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("name", FLOAT_USES)
def test_nan_is_no_id(name, dtype, way):
    use = FLOAT_USES[name]()
    run = WAYS[way](use)
    np.testing.assert_allclose(run(as_tensor([0, 3.5, 1], dtype)), use(np.array([0, 3, 1])), 1e-5)
    for value in (np.nan, 4):
        with pytest.raises(IndexError, match=f" {value} is out of range"):
            run(as_tensor([0, value, 1], dtype))


@pytest.mark.parametrize("way", ["eager", "argument"])
@pytest.mark.parametrize(
    ("name", "dtype", "value"),
    [
        ("embedding", "uint32", 2**32 - 1),
        ("embedding", "uint64", 2**32 + 1),
        ("label", "int64", 2**32 + 1),
    ],
)
def test_a_wide_id_does_not_wrap_into_range(name, dtype, value, way):
    with pytest.raises(IndexError, match=f" {value} is out of range"):
        WAYS[way](FLOAT_USES[name]())(as_tensor([0, value, 1], dtype))


def test_float_ids_that_are_an_argument_are_checked_on_the_host():
    assert not gingham.jit(embedding()).compiled_for(np.ones(3, "float32")).traced.alarm


def test_nan_and_wide_ids_match_nothing_in_multi_hot():
    for ids in as_tensor([np.nan, 2.0]), as_tensor([2**32 + 1, 2], "int64"):
        assert ops.multi_hot(ids, 3).tolist() == [0, 0, 1]


def looking_up(index_of):
    """The identity, whose backward function reads its slope from a table."""

    @ops.custom_gradient
    def identity(x):
        return x, lambda upstream: upstream * ops.take(TABLE[:, 1], index_of(x, upstream))

    return lambda x: identity(x) * ops.stop_gradient(x)  # So that upstream is x too.


BACKWARD = {
    "saved": looking_up(lambda x, upstream: x.astype("int32")),
    "upstream": looking_up(lambda x, upstream: upstream.astype("int32")),
}
AROUND = {
    "nothing": lambda f: f,
    "scan": in_scan,
    "vmap": in_rows,
    "remat": keras.remat,
    "branch": lambda f: lambda x: ops.cond(x > 0, lambda: f(x), lambda: f(x + 9)),
}
DERIVATIVES = {
    "grad": gingham.grad,
    "vjp": lambda f: lambda x: gingham.vjp(f, x)[1](1.0)[0],
    "jacobian": gingham.jacobian,
}


@pytest.mark.parametrize("way", ["eager", "argument", "scan", "eager vmap"])
@pytest.mark.parametrize(
    ("derivative", "around"),
    [*[("grad", each) for each in AROUND], ("vjp", "scan"), ("jacobian", "nothing")],
)
@pytest.mark.parametrize("index", BACKWARD)
def test_an_index_in_a_backward_function(index, derivative, around, way):
    slope = DERIVATIVES[derivative](AROUND[around](BACKWARD[index]))
    run = WAYS[way](lambda i: slope(ops.maximum(i, 1).astype("float32")))
    assert run(as_tensor(3)) == 3 * TABLE[3, 1]
    with pytest.raises(IndexError, match="index 6 is out of range: the axis has 4 entries"):
        run(as_tensor(6))


@pytest.mark.parametrize("index", BACKWARD)
def test_a_backward_function_that_fails_twice_changes_no_variable(index):
    weight = keras.Variable(1.0)

    @gingham.jit
    def step(x):
        weight.assign_add(gingham.grad(lambda x: ops.map(BACKWARD[index], x))(x).sum())

    with pytest.raises(IndexError, match="out of range"):
        step(np.array([5, 1, 7], "float32"))
    assert weight.numpy() == 1
    step(np.array([0, 1, 2], "float32"))
    assert weight.numpy() == 1 + 1 * 3 + 2 * 5
