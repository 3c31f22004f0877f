"""The references against outside knowledge, and decompositions and pruning against them."""

import itertools

import numpy as np
import pytest

from gingham.core import ops
from gingham.core.devices import Interpreter, Traits
from gingham.core.ops import Graph, Op, views
from gingham.core.ops.graph import run_reference
from gingham.core.ops.node import parameter
from gingham.core.ops.pruning import prune
from gingham.testing import Inputs, all_cases
from gingham.testing.cases.control import repeat, scan, switch


@pytest.mark.parametrize(
    ("words", "expected"),
    [  # Key, then counter. From the known-answer tests of Random123.
        ((0, 0, 0, 0), 0x6B200159),
        ((0xFFFFFFFF,) * 4, 0x1CB996FC),
        ((0x13198A2E, 0x03707344, 0x243F6A88, 0x85A308D3), 0xC4923A9C),
    ],
)
def test_threefry_known_answers(words, expected):
    inputs = Inputs(0)
    nodes = [inputs.of(word, "uint32") for word in words]
    graph = Graph(nodes, [ops.RandomBits()(*nodes), ops.RandomBits().decompose(*nodes)])
    assert graph.evaluate([*inputs.arrays.values()]) == [expected, expected]


def convolve_by_definition(op, x, kernel, shape):
    result = np.zeros(shape)
    channels, filters = kernel.shape[-2], kernel.shape[-1] // op.groups
    for place, tap in itertools.product(np.ndindex(shape[1:-1]), np.ndindex(kernel.shape[:-2])):
        reach = np.multiply(place, op.strides) + np.multiply(tap, op.dilations)
        source, between = np.divmod(reach - [low for low, _ in op.padding], op.spread)
        if not between.any() and (source >= 0).all() and (source < x.shape[1:-1]).all():
            pixel = x[:, *source].reshape(len(x), op.groups, channels)
            weights = kernel[tap].reshape(channels, op.groups, filters)
            result[:, *place] += np.einsum("ngc,cgf->ngf", pixel, weights).reshape(len(x), -1)
    return result


@pytest.mark.parametrize("seed", range(40))
def test_conv_and_its_decomposition_follow_the_definition(seed):
    inputs = Inputs(seed)

    def draw(low, high, count=1 + seed % 2):
        return tuple(inputs.random.integers(low, high + 1, count).tolist())

    most = 1 if seed % 4 < 2 else 3  # Without strides and dilations, it is decomposed by phases.
    groups, channels, filters = draw(1, 3, 3)
    padding = tuple(zip(draw(-2, 4), draw(-2, 4), strict=True))
    op = ops.Conv(draw(1, most), padding, draw(1, most), draw(1, 3), groups)
    x = inputs.whole((2, *draw(3, 6), groups * channels))
    kernel = inputs.whole((*draw(1, 3), channels, groups * filters))
    arrays = [*inputs.arrays.values()]
    for found in Graph([x, kernel], [op(x, kernel), op.decompose(x, kernel)]).evaluate(arrays):
        expected = convolve_by_definition(op, *arrays, op(x, kernel).shape)
        np.testing.assert_array_equal(found, expected.astype("float32"), strict=True)


class Decomposing(Interpreter):
    """Runs every decomposition there is, on half floats in float32 as kernels do."""

    def compute(self, node, arrays):
        if type(node.op).decompose is Op.decompose:
            return run_reference(node, arrays)
        sources = [parameter(source.spec) for source in node.inputs]
        halves = ("float16", "bfloat16") if isinstance(node.op, ops.Elementwise) else ()
        parts = node.op.decompose(
            *[ops.Cast("float32")(s) if s.dtype in halves else s for s in sources]
        )
        if node.has_several_results:
            return Graph(sources, parts).evaluate(arrays, self.compute)
        if node.dtype in halves:
            parts = ops.Cast(node.dtype)(parts)
        assert parts.spec == node.spec
        return Graph(sources, [parts]).evaluate(arrays, self.compute)[0]


@pytest.mark.parametrize("case", all_cases(), ids=lambda case: case.name)
def test_decompositions_conform(case):
    case.check(Decomposing("decomposing", "", Traits()))


def only_loop(outputs, inputs):
    """Prune, check that the values are as before, and return the one op that holds graphs."""
    graph, arrays = Graph(inputs.arrays, outputs), [*inputs.arrays.values()]
    np.testing.assert_array_equal(prune(graph).evaluate(arrays), graph.evaluate(arrays))
    (node,) = [node for node in prune(graph).nodes if node.has_several_results]
    return node


def test_pruning_keeps_the_carries_that_a_wanted_one_reads_through_others():
    inputs = Inputs(0)
    carries = [inputs.whole((3,)) for _ in range(4)]
    steps = [inputs.whole((5, 3)) for _ in range(2)]
    results = scan(lambda a, b, c, d, x, y: [a + b, c, c + x, d * y, a * d], 5, carries, steps)
    loop = only_loop(results[:1], inputs)
    assert (loop.op.carries, loop.op.sequences, len(loop.spec)) == (3, 1, 3)


def test_pruning_keeps_a_while_loops_condition():
    inputs = Inputs(0)
    carries = [inputs.whole((3,)) for _ in range(2)]
    results = repeat(lambda a, b: [a * a, b + 1], inputs.of(3, "int32"), carries)
    assert [spec.dtype for spec in only_loop(results[1:], inputs).spec] == [
        "bool",
        "int32",
        "float32",
    ]


def test_pruning_keeps_the_operands_that_any_branch_needs():
    inputs = Inputs(0)
    branches = [lambda a, b, c: [c, a], lambda a, b, c: [views.zeros_like(c), b]]
    results = switch(inputs.of(1, "int32"), branches, [inputs.whole((3,)) for _ in range(3)])
    branch = only_loop(results[1:], inputs)
    assert (len(branch.inputs), len(branch.spec)) == (3, 1)
