"""Patches hold the values that they were cut from, NaN and infinity among them, and no others."""

import numpy as np
import pytest
from keras import ops
from numpy.lib.stride_tricks import sliding_window_view

import gingham

pytestmark = pytest.mark.parametrize("run", [lambda f: f, gingham.jit], ids=["eager", "compiled"])


def with_gaps(*shape):
    x = np.random.default_rng(0).normal(size=shape).astype("float32")
    x.flat[[x.size // 3, x.size // 2]] = np.nan, np.inf
    return x


def cut(x, size, stride, dilation=1, widths=(0, 0)):
    rank = x.ndim - 2
    padded = np.pad(x, [(0, 0), *[widths] * rank, (0, 0)])
    view = sliding_window_view(padded, [(size - 1) * dilation + 1] * rank, range(1, rank + 1))
    view = view[:, *[np.s_[::stride]] * rank, :, *[np.s_[::dilation]] * rank]
    return np.moveaxis(view, rank + 1, -1).reshape(*view.shape[: rank + 1], -1)


@pytest.mark.parametrize("rank", [2, 3])
@pytest.mark.parametrize(
    ("stride", "dilation", "padding", "widths"),
    [(3, 1, "valid", (0, 0)), (2, 1, "same", (0, 1)), (1, 2, "same", (2, 2))],
)
def test_extracting(run, rank, stride, dilation, padding, widths):
    x, settings = with_gaps(2, *[6] * rank, 2), ((3,) * rank, stride, dilation, padding)
    expected = cut(x, 3, stride, dilation, widths)
    last = run(lambda x: ops.image.extract_patches(x, *settings))
    np.testing.assert_array_equal(last(x), expected)
    first = run(lambda x: ops.image.extract_patches(x, *settings, "channels_first"))
    np.testing.assert_array_equal(first(np.moveaxis(x[0], -1, 0)), np.moveaxis(expected[0], -1, 0))


def test_the_gradient_counts_the_patches_that_hold_a_pixel(run):
    gradient = run(gingham.grad(lambda x: ops.image.extract_patches(x, 2, 1)))(with_gaps(3, 3, 1))
    np.testing.assert_array_equal(gradient[..., 0], np.outer([1, 2, 1], [1, 2, 1]))


@pytest.mark.parametrize("rank", [2, 3])
@pytest.mark.parametrize(("padding", "widths"), [("valid", (0, 0)), ("same", (1, 1))])
def test_reconstructing(run, rank, padding, widths):
    floats, settings = with_gaps(2, *[5] * rank, 2), ((3,) * rank, (5,) * rank, 2, padding)
    for x in floats, np.arange(floats.size).reshape(floats.shape).astype("uint8"):
        found = run(lambda x: ops.image.reconstruct_patches(x, *settings))(cut(x, 3, 2, 1, widths))
        np.testing.assert_allclose(found.numpy(), x, rtol=1e-6, strict=True)


def test_a_patch_larger_than_the_image_is_refused(run):
    with pytest.raises(ValueError, match=r"spans \[4, 4\], but the input is only \[3, 3\]"):
        run(lambda x: ops.image.extract_patches(x, 4))(with_gaps(3, 3, 1))
