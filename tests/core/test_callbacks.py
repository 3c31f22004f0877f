"""`gingham.callback` runs once for each time that its line does, in order, on every device."""

import keras
import numpy as np
import pytest
from keras import layers, ops

import gingham
from gingham.errors import GradientError, NanError
from gingham.transforms import cond, custom_gradient, remat, scan, while_loop

X = np.arange(3, dtype="float32")


@pytest.fixture(
    autouse=True, params=["llvm_cpu", "numpy", pytest.param("opencl:0", marks=pytest.mark.full)]
)
def device(request):
    gingham.use(request.param)
    yield
    gingham.use(None)


@pytest.fixture
def seen():
    return []


@pytest.fixture
def note(seen):
    def record(tag, value=None):
        seen.append(tag if value is None else (tag, value.tolist()))

    return lambda *values: gingham.callback(record, *values)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("run", [gingham.jit, lambda function: function])
def test_order_in_loops_and_branches(run, seen, note):
    def turn(total, x):
        note("turn")  # It reads nothing that changes.
        cond(x > 0, lambda: note("taken", x), lambda: None)
        return total + x, None

    def halve(total):
        note("halve", total)
        return total / 2

    def function(x):
        note("late value", ops.sum(x * 2))
        note("no value")
        total, _ = scan(turn, 0.0, x)
        while_loop(lambda total: total > 1, halve, total)  # Its result is not used.
        note("end")

    function = run(function)
    for _ in range(2):
        function(ops.array(X))
    turns = ["turn", "turn", ("taken", 1), "turn", ("taken", 2)]
    assert seen == [("late value", 6), "no value", *turns, ("halve", 3), ("halve", 1.5), "end"] * 2


@pytest.mark.parametrize("run", [gingham.jit, lambda function: function])
def test_a_gradient_does_not_repeat_them(run, seen, note):
    def turn(total, x):
        note("turn", x)
        return total * x + x, None

    @remat
    def loss(x):
        note("start")
        return scan(turn, 1.0, x)[0]

    assert run(gingham.grad(loss))(ops.array(X)).tolist() == [4, 2, 2]
    assert seen == ["start", ("turn", 0), ("turn", 1), ("turn", 2)]


def test_each_row_of_a_vmap(seen, note):
    gingham.jit(gingham.vmap(lambda x: note("row", x) or x))(X)
    assert seen == [("row", 0), ("row", 1), ("row", 2)]


def test_arguments_keep_their_nests_and_are_copies(seen):
    weight = keras.Variable([1.0])

    def keep(nest, *, name):
        seen.append((name, nest["x"], nest["weight"]))

    step = gingham.jit(lambda x: gingham.callback(keep, {"x": x + 1, "weight": weight}, name="a"))
    step(X)
    weight.assign([2.0])
    step(X + 1)
    assert [(name, x.tolist(), w.tolist()) for name, x, w in seen] == [
        ("a", [1, 2, 3], [1]),
        ("a", [2, 3, 4], [2]),
    ]


def test_an_exception_comes_out_and_no_variable_changes(seen, note):
    count = keras.Variable(0.0)

    @gingham.jit
    def step(x):
        count.assign_add(1.0)
        gingham.callback(lambda x, count: 1 / int(x), x, count)
        note("after")

    with pytest.raises(ZeroDivisionError):
        step(X[0])
    assert (float(count.value), seen) == (0, [])
    step(X[1])
    assert (float(count.value), seen) == (1, ["after"])


def test_a_layer_prints_on_every_step_and_not_while_it_is_built(capsys):
    class Shown(keras.Layer):
        def call(self, x):
            gingham.print("sum", ops.sum(x), sep="=")
            return x

    model = keras.Sequential([keras.Input((1,)), Shown(), layers.Dense(1)])
    model.compile("sgd", "mse")
    model.fit(X[:, None], X, batch_size=2, epochs=2, shuffle=False, verbose=0)
    model(X[:, None])
    assert capsys.readouterr().out.split() == ["sum=1.0", "sum=2.0"] * 2 + ["sum=3.0"]


def test_debugging_nans_does_not_repeat_them(monkeypatch, seen, note):
    monkeypatch.setenv("GINGHAM_DEBUG_NANS", "1")
    total = keras.Variable(0.0)
    step = gingham.jit(lambda x: (note("x", x), total.assign_add(ops.sqrt(x))))
    step(X[1])
    with pytest.raises(NanError):
        step(-X[1])
    assert seen == [("x", 1), ("x", -1)]


@pytest.mark.full
def test_an_export_leaves_them_out(tmp_path):
    model = keras.Sequential([keras.Input((3,)), layers.Lambda(lambda x: gingham.print(x) or -x)])
    model.export(tmp_path / "m.onnx", format="onnx", verbose=False)
    assert b"Neg" in (tmp_path / "m.onnx").read_bytes()


def test_what_cannot_show_values_says_so(capsys):
    gingham.jit(lambda x: print(x))(X)
    assert "gingham.print" in capsys.readouterr().out
    shown = custom_gradient(lambda x: (x, lambda upstream: gingham.print(upstream) or upstream))
    with pytest.raises(GradientError, match="custom gradient"):
        gingham.grad(shown)(X[0])
