"""The library's composites, and the operators of nodes, against NumPy and under `vmap`."""

import operator

import numpy as np
import pytest

from gingham.core.ops import Graph, Spec
from gingham.core.ops.batching import Batcher
from gingham.core.ops.inlined import Inlined
from gingham.core.ops.node import parameter
from gingham.testing import all_cases

CASES = {case.name: case for case in all_cases()}
NAMES = ["composite/activations/float32", "composite/library", "composite/operators/int32"]


def evaluated(function, *arrays):
    inputs = [parameter(Spec(x.shape, x.dtype.name)) for x in arrays]
    return Graph(inputs, [function(*inputs)]).evaluate(arrays)[0]


@pytest.mark.parametrize("dtype", ["int32", "float32"])
@pytest.mark.parametrize("function", [operator.mod, operator.floordiv, operator.pow])
def test_nodes_divide_and_raise_as_python_does(function, dtype):
    left = np.array([[-7], [-4], [1], [7]], dtype)
    right = np.array([1, 2, 3] if function is operator.pow else [-3, -1, 2, 4], dtype)
    expected = [[function(a, b) for b in right.tolist()] for (a,) in left.tolist()]
    assert evaluated(function, left, right).tolist() == expected
    assert evaluated(lambda x: function(x, 3), left).tolist() == function(left, 3).tolist()
    assert evaluated(lambda x: function(5, x), right).tolist() == function(5, right).tolist()


@pytest.mark.parametrize("shapes", [((3,), (3,)), ((2, 3), (3,)), ((4, 1, 2, 3), (5, 3, 2))])
def test_nodes_multiply_matrices_as_numpy_does(shapes):
    left, right = (np.random.default_rng(0).normal(size=shape) for shape in shapes)
    np.testing.assert_allclose(evaluated(lambda a, b: abs(a) @ +b, left, right), abs(left) @ right)


def test_the_kit_runs_every_composite_of_the_library():
    def leaves(kind):
        return {leaf for each in kind.__subclasses__() for leaf in leaves(each)} or {kind}

    used = {type(node.op) for name in NAMES for node in CASES[name].trial().graph.nodes}
    assert {op for op in leaves(Inlined) if op.__module__.startswith("gingham.")} <= used


@pytest.mark.parametrize("name", NAMES)
def test_vmap_gives_what_each_row_gives(name):
    trial = CASES[name].trial()
    first, *others = trial.graph.inputs
    rows = np.stack([trial.arrays[0], np.flip(trial.arrays[0])])
    stacked = parameter(Spec(rows.shape, first.dtype))
    batch = Batcher(2, {first: stacked} | {node: node for node in others})
    batch.follow(trial.graph.outputs)
    outputs = list(map(batch.stacked, trial.graph.outputs))
    found = Graph([stacked, *others], outputs).evaluate([rows, *trial.arrays[1:]])
    for number, row in enumerate(rows):
        for ours, alone in zip(found, trial.graph.evaluate([row, *trial.arrays[1:]]), strict=True):
            np.testing.assert_allclose(ours[number], alone, rtol=1e-5, atol=1e-6)
