"""A cache that a loop slices and stacks again is updated in place."""

import numpy as np
import pytest
from keras import ops

import gingham
from gingham.compiler.program import Launch, Loop, walk

SHAPE = (2, 3, 2, 50, 8)  # Batch, layers, keys and values, positions, features.


def step(index, cache, mixes=False):
    layers = []
    for layer in range(SHAPE[1]):
        keys, values = cache[:, layer, ...][:, 0], cache[:, layer, ...][:, 1]
        row = ops.sum(cache[:, 0, 0] if mixes == "parts" else keys, 1, keepdims=True) / 64
        keys = ops.slice_update(keys, [0, index, 0], row + ops.sum(cache) if mixes is True else row)
        layers.append(ops.stack([keys, ops.slice_update(values, [0, index, 0], -row)], 1))
    return ops.stack(layers, 1)


def decode(cache, steps, mixes=False):
    return ops.fori_loop(0, steps, lambda index, cache: step(index, cache, mixes), cache)


@pytest.mark.parametrize("mixes", [False, "parts", True])
@pytest.mark.parametrize("steps", [np.int32(0), np.int32(3), 3])
def test_the_loop_gives_what_python_does(steps, mixes):
    cache = expected = np.random.default_rng(0).normal(size=SHAPE).astype("float32")
    for index in range(steps):
        expected = step(index, ops.convert_to_tensor(expected), mixes)
    found = gingham.jit(decode)(cache, steps, mixes)
    np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-5)


def test_a_turn_writes_only_its_own_rows():
    compiled = gingham.jit(decode).compiled_for(np.zeros(SHAPE, "float32"), np.int32(3))
    (loop,) = [each for each in compiled.executable.plan.main.steps if isinstance(each, Loop)]
    kernels = [each.kernel for each in walk(loop.body) if isinstance(each, Launch)]
    assert max(kernel.kept_size for kernel in kernels) == SHAPE[0] * SHAPE[-1]
