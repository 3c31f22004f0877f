"""Random spellings of attention, with their axes in any order, give what they are recognised as."""

import random

import numpy as np

from gingham import ops
from gingham.ops import Graph, views
from gingham.ops.autodiff import backpropagate
from gingham.ops.composites.recognition import recognized
from gingham.ops.elementwise import select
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
