"""jit, gradients, variables and control flow, as a user meets them."""

import collections

import numpy as np
import pytest

from gingham import TracingError, grad, jit, value_and_grad
from gingham.errors import GradientError, ShapeError
from gingham.tensor import State, as_tensor
from gingham.transforms import cond, custom_gradient, remat, scan, switch, while_loop


def variable(value):
    return State(as_tensor(value))


@pytest.fixture(params=["eager", "compiled"])
def run(request):
    """Call a function of tensors in one of the two ways."""
    wrap = jit if request.param == "compiled" else lambda function: function
    return lambda function, *values: wrap(function)(*map(as_tensor, values))


def test_jit_traces_once_for_each_signature():
    traces = []

    @jit
    def scaled(x, factor):
        traces.append((x.shape, factor))
        return x * factor

    results = [
        scaled(np.full(n, v, "int32"), f)
        for n, v, f in [(2, 1, 2), (2, 3, 2), (1, 1, 2), (1, 1, 2.0)]
    ]
    assert [x.tolist() for x in results] == [[2, 2], [6, 6], [2], [2]]
    assert (len(traces), results[-1].dtype) == (3, "float32")


def test_jit_tells_zero_from_minus_zero_and_knows_nan_again():
    traces = []
    inverse = jit(lambda x, number: (traces.append(number), x / number)[1])
    results = [inverse(as_tensor(1.0), float(text)).item() for text in ("0", "-0", "nan", "nan")]
    assert (results[:2], len(traces)) == ([np.inf, -np.inf], 3)


def test_jit_keeps_nests_and_other_values():
    Pair = collections.namedtuple("Pair", "left right")
    function = jit(lambda tree, *, extra: {"pair": Pair(tree["a"][0] + extra, None), "text": "hi"})
    result = function({"a": [np.ones(2)]}, extra=as_tensor(2.0))
    assert (result["pair"].left.tolist(), result["pair"].right, result["text"]) == (
        [3, 3],
        None,
        "hi",
    )
    with pytest.raises(TracingError, match="set"):
        function({1}, extra=0)


def test_steps_and_readers_see_every_change():
    weight, rate = variable([1.0, 2.0]), variable(1.0)
    step, look = jit(lambda: weight.write(weight.read() + rate)), jit(lambda: weight.read() * 1)
    double = jit(lambda: rate.write(rate.read() * 2))
    actions = [step, step, double, step, lambda: rate.write(as_tensor(10.0)), step]
    actions += [lambda: weight.write(as_tensor([0.0, 0.0])), step]
    seen = [(action(), look())[1] for action in actions]
    assert [x.tolist()[0] for x in seen] == [2, 3, 3, 5, 5, 15, 0, 10]


def test_variables_can_change_places(run):
    a, b = variable([1, 2]), variable([3, 4])

    def swap():
        old = a.read()
        a.write(b.read())
        b.write(old)
        return old, a.read()

    assert [x.tolist() for x in run(swap)] == [[1, 2], [3, 4]]
    assert [a.numpy().tolist(), b.numpy().tolist()] == [[3, 4], [1, 2]]


def test_a_variable_made_by_the_first_call_is_state_afterwards():
    slots = []

    @jit
    def count():
        if not slots:
            slots.append(variable(10))
        slots[0].write(slots[0].read() + 1)
        return slots[0]

    assert [count().item() for _ in range(3)] == [11, 12, 13]


def test_a_failed_trace_changes_nothing():
    weight = variable(1.0)

    @jit
    def broken(x):
        weight.write(x)
        return x if x > 0 else -x

    with pytest.raises(TracingError, match=r"ops\.cond"):
        broken(as_tensor(5.0))
    assert (weight.read() + 1).item() == 2


def test_a_traced_tensor_cannot_escape():
    kept = []
    jit(kept.append)(as_tensor(1.0))
    scan(lambda carry, _: (carry, kept.append(carry)), 0.0, length=1)
    for tensor in kept:
        for use in (float, lambda x: x + 1, jit(lambda x: x), variable(0.0).write):
            with pytest.raises(TracingError, match="used after"):
                use(tensor)


def test_gradients_of_arguments(run):
    def function(x, y):
        both = value_and_grad(lambda a, b: (a["x"] * b * x, b + 1), (0, 1), has_aux=True)
        return both({"x": x, "unused": y}, y)

    (value, aux), (to_a, to_b) = run(function, [1.0, 2.0], 3.0)
    assert (value.tolist(), aux.item()) == ([3, 12], 4)
    assert (to_a["x"].tolist(), to_a["unused"].item(), to_b.item()) == ([3, 6], 0, 5)


def test_nested_gradients_keep_their_variables_apart(run):
    assert run(grad(grad(grad(lambda x: x**4))), 2.0).item() == 48
    assert run(grad(lambda x: x * grad(lambda y: x + y)(x)), 5.0).item() == 1
    assert run(grad(jit(lambda x: x * x)), 3.0).item() == 6


def test_gradients_of_variables(run):
    weight, unused, scratch = variable([1.0, 2.0]), variable(0.0), variable([0.0, 0.0])

    def loss():
        scratch.write(weight.read() * 3)
        return (scratch.read() * weight).sum()

    assert [x.tolist() for x in run(grad(loss, [weight, unused]))] == [[6, 12], 0]
    assert scratch.numpy().tolist() == [3, 6]


def test_an_eager_gradient_may_look_at_values():
    function = grad(lambda x: x * x if float(x * 2) > 0 else -x)
    assert [function(value).item() for value in (3.0, -3.0)] == [6, -1]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: grad(lambda x: x * 1.0)(1), "Only floats"),
        (lambda: grad(lambda x: (x, x))(1.0), "has_aux"),
        (lambda: grad(lambda x: x, has_aux=True)(1.0), "pair"),
        (lambda: grad(lambda x: x > 0)(1.0), "return floats"),
        (lambda: grad(lambda x: x, 1)(1.0), "no argument 1"),
    ],
)
def test_gradient_mistakes(call, message):
    with pytest.raises(GradientError, match=message):
        call()


def test_scan_assigns_and_differentiates_what_it_closes_over(run):
    weight, steps = variable(2.0), variable(0)

    def function(xs, scale):
        def step(carry, x):
            steps.write(steps.read() + 1)
            return carry * weight + x * scale, {"before": carry}

        last, stacked = scan(step, 0, xs, reverse=True)
        return last, stacked["before"]

    def both(xs, scale):
        return value_and_grad(lambda: function(xs, scale), [weight], True)(), grad(
            function, 1, True
        )(xs, scale)[0]

    ((last, before), (to_weight,)), to_scale = run(both, [1.0, 2.0, 3.0], 1.0)
    assert (last.item(), before.tolist()) == (17, [8, 3, 0])
    assert (to_weight.item(), to_scale.item(), steps.numpy()) == (14, 17, 6)


def test_second_gradient_through_scan(run):
    def cube(x):
        return scan(lambda carry, _: (carry * x, None), 1.0, length=3)[0]

    assert run(grad(grad(cube)), 2.0).item() == 12


def test_a_gradient_step_inside_a_loop(run):
    weight = variable(8.0)

    def step(carry, _):
        (gradient,) = grad(lambda: weight.read() ** 2, [weight])()
        weight.write(weight.read() - gradient / 4)
        return carry, gradient

    assert run(lambda: scan(step, None, length=3)[1]).tolist() == [16, 8, 4]
    assert weight.numpy() == 1


def test_while_loop_around_a_branch_that_assigns(run):
    odd_steps = variable(0)

    def collatz(n):
        def odd():
            odd_steps.write(odd_steps.read() + 1)
            return 3 * n + 1

        return cond(n % 2 == 1, odd, lambda: n // 2)

    def function(start):
        return while_loop(lambda c: c[0] != 1, lambda c: (collatz(c[0]), c[1] + 1), (start, 0))[1]

    assert (run(function, 6).item(), odd_steps.numpy()) == (8, 2)


def test_switch_takes_the_nearest_branch_and_has_its_gradient(run):
    def function(x, index):
        return switch(index, [lambda: x * x, lambda: 0.0, lambda: -x])

    assert [run(grad(function), 3.0, index).item() for index in (-4, 1, 9)] == [6, 0, -1]


@pytest.mark.parametrize(
    "function",
    [
        lambda x: scan(lambda carry, _: (carry[:1], None), x, length=2),
        lambda x: scan(lambda carry, _: ((carry, carry), None), x, length=2),
        lambda x: scan(lambda carry, _: (carry, None), x, (x, x[:1])),
        lambda x: cond(x[0] > 0, lambda: x, lambda: x[:1]),
        lambda x: cond(x > 0, lambda: x, lambda: x),
        lambda x: while_loop(lambda c: c[0] < 0, lambda c: c[:1], x),
        lambda x: variable(1.0).write(x),
    ],
)
def test_shape_mistakes(function):
    with pytest.raises(ShapeError):
        jit(function)(np.ones(2))


def test_custom_gradient(run):
    @custom_gradient
    def product(x, y, ignored):
        return x * y * ignored, lambda upstream: (upstream * 7, upstream * x, None)

    gradients = run(grad(product, (0, 1, 2)), [1.0, 2.0], 3.0, 1.0)
    assert [x.tolist() for x in gradients] == [[7, 7], 3, 0]

    def looped(x):
        return scan(lambda carry, _: (product(carry, 1.0, 1.0), None), x, length=2)[0]

    assert run(grad(looped), 1.0).item() == 49


def test_remat_has_the_same_gradient_and_assigns_once(run):
    weight, calls = variable(3.0), variable(0)

    @remat
    def layer(x):
        calls.write(calls.read() + 1)
        return x * x * weight

    (gradient,) = run(lambda x: grad(lambda: layer(layer(x)), [weight])(), 2.0)
    assert (gradient.item(), calls.numpy()) == (3 * 9 * 16, 2)


def test_a_new_variable_is_set_up_once_and_not_by_a_branch_that_is_not_taken():
    slots = []

    @jit
    def step(x):
        if not slots:
            slots.append(variable(1.0))
            slots[0].write(slots[0].read() * 10)
        cond(x < 0, lambda: slots[0].write(as_tensor(0.0)), lambda: None)
        slots[0].write(slots[0].read() + x)
        return slots[0]

    assert [step(as_tensor(x)).item() for x in (1.0, 2.0, -3.0)] == [11, 13, -3]
