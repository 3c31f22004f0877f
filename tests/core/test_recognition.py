"""Random spellings of attention, with their axes in any order, give what they are recognised as."""

import functools
import operator
import random

import numpy as np
import pytest

from gingham.core import ops
from gingham.core.devices import Roles, compile_on, find_device
from gingham.core.ops import Graph, views
from gingham.core.ops.autodiff import backpropagate
from gingham.core.ops.elementwise import cast, select
from gingham.core.ops.node import constant
from gingham.library.recognisers.recognition import recognized
from gingham.testing import Inputs


def spelling(seed, inputs):
    """Labels a and b are in both queries and keys, r and t in the queries, and s in the keys."""
    choose = random.Random(seed)
    extents = {label: choose.choice([1, 2, 3, 3, 4]) for label in "abrtsde"}
    paired, own = choose.choice(["", "a", "ab"]), choose.choice(["", "t", "t", "rt"])

    def shuffled(labels):
        return "".join(choose.sample(labels, len(labels)))

    def operand(labels):
        return inputs.normal([extents[label] for label in labels], "float64"), labels

    def product(first, second, out):
        (left, left_labels), (right, right_labels) = choose.sample([first, second], 2)
        return ops.Dot(left_labels, right_labels, out)(left, right)

    def some_axes(shape):
        return [choose.choice([1, extent]) for extent in shape][choose.randint(0, len(shape)) :]

    axes = shuffled(paired + own + "s")
    x = product(operand(shuffled(paired + own + "d")), operand(shuffled(paired + "sd")), axes)
    for _ in range(choose.randint(0, 3)):
        bias = inputs.normal(some_axes(x.shape), "float64")
        x = choose.choice([x * 0.5, x / 3, 2 * x, x + bias, bias + x, x - bias])
    masks = [inputs.whole(some_axes(x.shape), "bool") for _ in range(choose.randint(0, 2))]
    if "t" in axes and choose.random() < 0.5:
        query, key = (views.positions(x.shape, axes.index(label)) for label in "ts")
        masks.append(
            choose.choice([key <= query + choose.randint(-1, 1), key - 1 < query, query <= key])
        )
    masks = [masks[0] & masks[1], *masks[2:]] if len(masks) > 1 else masks
    for mask in masks:
        x = select(mask, x, -1e9)
    x = ops.Softmax((axes.index("s"),))(x)
    for mask in masks if choose.random() < 0.5 else ():
        x = select(mask, x, 0)
    return product((x, axes), operand(shuffled(paired + "se")), shuffled(paired + own + "e"))


def test_a_recognised_spelling_keeps_its_values_and_gradients():
    for seed in range(150):
        inputs = Inputs(seed)
        spelled = spelling(seed, inputs)
        found, sources = recognized(spelled), list(inputs.arrays)
        assert any(isinstance(node.op, ops.Attention) for node in Graph(sources, [found]).nodes), (
            seed
        )
        upstream, results = inputs.normal(spelled.shape, "float64"), []
        for y in (spelled, found):
            pairs = zip(backpropagate([y], [upstream], sources), sources, strict=True)
            outputs = [y, *[gradient or views.zeros_like(x) for gradient, x in pairs]]
            results.append(Graph(inputs.arrays, outputs).evaluate([*inputs.arrays.values()]))
        for expected, value in zip(*results, strict=True):
            np.testing.assert_allclose(value, expected, atol=1e-11, err_msg=f"seed {seed}")


def written(seed, inputs, dtype):
    """Return attention as people write it, with its masks, on data of one hostile kind."""
    choose, random_ = random.Random(seed), inputs.random
    queries, keys = choose.choice([(1, 40), (3, 40), (37, 37), (70, 150)])
    query, key, value = (random_.integers(-3, 4, (2, 2, n, 16)) / 2 for n in (queries, keys, keys))
    bias = np.zeros((2, 1, 1, keys))
    spot = (choose.randrange(2), choose.randrange(2), choose.choice([0, -1, 5 % queries]))
    match choose.choice(["bias", "bias", "scores", "key", "value", "value", "query"]):
        case "bias":
            bias[0, ..., : choose.choice([2, keys])] = choose.choice([-1e4, -1e9, -1e30, -np.inf])
        case "scores":
            query[..., 0], key[..., 0] = choose.choice([-5e3, -1e18]), 0
            key[0, :, : choose.choice([2, keys]), 0] = 2
        case name:
            array = {"key": key, "value": value, "query": query}[name]
            array[*spot, 3] = choose.choice([np.nan, np.inf, -np.inf, 2.0**100])
    query, key, value, bias = (inputs.of(x, dtype) for x in (query, key, value, bias))
    sources = [query, key, value]
    if seed % 4 == 1:  # Two heads share each key head.
        query = views.concatenate([query, -query], 1)
        key, value = (repeated(each) for each in (key, value))
    x = ops.Dot("bhtd", "bhsd", "bhts")(query, key)
    x = [x, x * 0.25, ops.Tanh()(x / 4) * 4][seed % 3] + bias
    times, places = (views.positions(x.shape, axis) for axis in (2, 3))
    masks = [places <= times + choose.choice([0, 0, -1, 20])] * choose.choice([0, 1, 1])
    for shape in choose.sample(
        [(2, 1, 1, keys), (2, 1, queries, 1), x.shape], choose.randint(0, 2)
    ):
        masks.append(inputs.of(random_.random(shape) < 0.8, "bool"))
    mask = masks and functools.reduce(operator.and_, masks)
    fill, zeroes = choose.choice([-1e4, -1e9, -np.inf]), masks and choose.random() < 0.4
    x = ops.Softmax((3,))(select(mask, x, fill) if masks else x)
    x = select(mask, x, 0) if zeroes else x
    if seed % 5 < 2 and (zeroes or not masks or fill == -np.inf):
        x = dropped(x, inputs)
    return ops.Dot("bhts", "bhsd", "bhtd")(x, value), sources


def repeated(x):
    batch, heads, *rest = x.shape
    copies = views.broadcast(views.reshape(x, (batch, heads, 1, *rest)), (batch, heads, 2, *rest))
    return views.reshape(copies, (batch, 2 * heads, *rest))


def dropped(x, inputs):
    words = [inputs.of(word, "uint32") for word in (7, 11)]
    bits = ops.RandomBits()(*words, cast(views.Iota(x.size)(), "uint32"), constant(0, "uint32"))
    return select(views.reshape(bits, x.shape) >= 2**30, x * (1 / 0.75), 0)


def check_written(device, seed, dtype):
    """Once the spelling has NaN, gradients are compared only where both are finite."""
    inputs = Inputs(seed)
    spelled, sources = written(seed, inputs, dtype)
    upstream, found = inputs.normal(spelled.shape, dtype), recognized(spelled)
    (attention,) = [
        n for n in Graph(inputs.arrays, [found]).nodes if isinstance(n.op, ops.Attention)
    ]
    plain, fast = (
        Graph(inputs.arrays, [y, *backpropagate([y], [upstream], sources)])
        for y in (spelled, found)
    )
    arrays = [*inputs.arrays.values()]
    run = compile_on(device, fast, Roles()).bind([], [])
    results = list(
        map(device.download, run(list(map(device.upload, arrays))), [n.spec for n in fast.outputs])
    )
    expected, tolerance = plain.evaluate(arrays), 1e-4 if dtype == "float32" else 1e-10
    np.testing.assert_allclose(
        results[0], expected[0], tolerance, tolerance, err_msg=f"seed {seed}"
    )
    forms = [attention.results()[0], attention.op.at_once(attention.inputs)[0]]
    values = [
        np.where(np.isinf(x), np.nan, x) for x in Graph(inputs.arrays, forms).evaluate(arrays)
    ]
    np.testing.assert_allclose(*values, tolerance, tolerance)
    is_sound = all(np.isfinite(each).all() for each in expected)
    size = max(np.abs(each[np.isfinite(each)]).max() for each in arrays[:3])
    for gradient, right in zip(results[1:], expected[1:], strict=True):
        both = np.isfinite(gradient) & np.isfinite(right) | is_sound
        np.testing.assert_allclose(
            gradient[both], right[both], tolerance, tolerance * size, err_msg=f"seed {seed}"
        )


def test_hostile_data_gives_what_was_written():
    for seed in range(120):
        check_written(find_device("numpy"), seed, "float64")


@pytest.mark.parametrize(
    ("name", "seeds"),
    [
        ("llvm_cpu", range(2)),
        pytest.param("llvm_cpu", range(2, 30), marks=pytest.mark.full),
        pytest.param("opencl", range(3), marks=pytest.mark.full),
    ],
)
def test_kernels_that_skip_keys_give_what_was_written(name, seeds):
    for seed in seeds:
        check_written(find_device(name), seed, "float32")
