"""What the compiler makes of formulas: which kernels, and how much memory."""

from collections import Counter
from functools import partial

import keras
import numpy as np
import pytest
from keras import ops

import gingham
from gingham.compiler import plan
from gingham.compiler.program import Launch, walk
from gingham.compiler.report import describe
from gingham.core.devices import find_device
from gingham_llvm_cpu.device import CpuTarget

IMAGE, SQUARE = (4, 64, 64, 32), (512, 512)


def planned(function, **shapes):
    arrays = {name: np.zeros(shape, "float32") for name, shape in shapes.items()}
    traced = gingham.jit(function).compiled_for(arrays).traced
    return plan(traced.graph, traced.roles, CpuTarget(find_device("llvm_cpu"))).main


def kernels(program):
    return sorted(describe(step.kernel) for step in walk(program.steps) if isinstance(step, Launch))


def with_gradient(function):
    return gingham.value_and_grad(lambda tensors: (function(**tensors) ** 2).sum())


@pytest.mark.parametrize(
    ("text", "built_in", "shapes", "extents"),
    [
        ("y[i, j] += a[i, k] * b[k, j]", lambda a, b: a @ b, {"a": SQUARE, "b": (512, 96)}, {}),
        (
            "y[n, i, j, f] += a[n, i + p - 1, j + q - 1, c] * b[p, q, c, f]",
            lambda a, b: ops.conv(a, b, padding="same"),
            {"a": IMAGE, "b": (3, 3, 32, 48)},
            {"i": 64, "j": 64},
        ),
        (
            "y[n, i, j, c] += a[n, 2*i + p, 2*j + q, c] * b[p, q, c]",
            lambda a, b: ops.depthwise_conv(a, b[..., None], 2),
            {"a": IMAGE, "b": (3, 3, 32)},
            {"i": 31, "j": 31},
        ),
    ],
)
def test_products_get_the_kernels_of_the_built_in_ops(text, built_in, shapes, extents):
    written = partial(gingham.formula(text), **extents)
    found, wanted = (kernels(planned(with_gradient(f), **shapes)) for f in (written, built_in))
    sums = [Counter(k for k in each if not k.startswith("map")) for each in (found, wanted)]
    assert sums[0] >= sums[1]  # The rest look for NaN, and mend it.


def test_only_a_filter_that_is_learnt_takes_winograds_method():
    function = gingham.formula("y[n, i, j, f] += a[n, i + p, j + q, c] * b[p, q, c, f]")
    fixed = np.ones((3, 3, 32, 48), "float32")
    for b in (fixed, keras.Variable(fixed)):
        found = kernels(planned(lambda given, b=b: function(**given, b=b, i=62, j=62), a=IMAGE))
        assert any("winograd" in kernel for kernel in found) == (b is not fixed)


@pytest.mark.parametrize(
    "term",
    [
        "relu(a[n, i + p - 1, j + q - 1, c]) * b[p, q, c, f]",
        "a[n, i - p, j, c] * b[p, 0, c, f] * a[n, 0, 0, c]",
    ],
)
def test_other_products_and_their_gradients_are_contractions(term):
    function = partial(gingham.formula(f"y[n, i, j, f] += {term}"), i=64, j=64)
    found = kernels(planned(with_gradient(function), a=IMAGE, b=(3, 3, 32, 48)))
    assert sum(kernel.startswith("contraction") for kernel in found) >= 3


@pytest.mark.parametrize(
    ("text", "shapes", "extents"),
    [
        ("y[i, j] min= a[i, k] + b[k, j]", {"a": SQUARE, "b": SQUARE}, {}),
        ("y[i, j] *= 1 - a[i, k] * b[j, k]", {"a": SQUARE, "b": SQUARE}, {}),
        ("y[i, j] += exp(tanh(a[i, k] - b[k, j]) ** 2)", {"a": SQUARE, "b": SQUARE}, {}),
        ("y[i, l] += a[i, j] * b[j, k] * a[k, l]", {"a": SQUARE, "b": SQUARE}, {}),
        ("y[i, j] min= a[i, i + k] * b[j - k, k]", {"a": SQUARE, "b": SQUARE}, {"j": 512}),
        ("y[n, i] += a[n, 2*i + k - 9] * b[k]", {"a": SQUARE, "b": (1024,)}, {"i": 256}),
        ("y[n, i, j] += b[n, k] * exp(a[i, k] * a[j, k])", {"a": SQUARE, "b": (2, 512)}, {}),
        ("y[n, i] += a[n, i - 3*k] * b[k]", {"a": (64, 8192), "b": (256,)}, {"i": 7000}),
        (
            "y[n, i, j] max= sigmoid(a[n, i + p - 5, j + q - 5] * b[p, q]) / (1 + b[q, p] ** 2)",
            {"a": (1, 512, 512), "b": (21, 21)},
            {"i": 512, "j": 512},
        ),
        (
            "y[d, i, j] += abs(a[i + p - 8, j + q - 8] - b[i + p - 8, j + q - 8 - d])",
            {"a": (128, 128), "b": (128, 128)},
            {"d": 24, "i": 128, "j": 128, "p": 17, "q": 17},
        ),
    ],
)
def test_no_formula_stores_its_terms_nor_does_its_gradient(text, shapes, extents):
    """Each has over 100 million terms, and tensors of 2 MB at most."""
    program = planned(with_gradient(partial(gingham.formula(text), **extents)), **shapes)
    assert program.arena_bytes < 16 * 2**20, kernels(program)
