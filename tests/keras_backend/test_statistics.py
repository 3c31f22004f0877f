"""Normalisation, attention and losses."""

import itertools
from collections import defaultdict

import keras
import numpy as np
import pytest
from keras import ops
from scipy import special

import gingham
from gingham.core.devices import current_device
from gingham.core.ops.composites import attention
from keras_backend.oracles import assert_close, check, normal


def standardized(x, axes, epsilon):
    return (x - x.mean(axes, keepdims=True)) / np.sqrt(x.var(axes, keepdims=True) + epsilon)


def test_batch_normalization_by_the_batch_moments():
    def function(x, offset, scale):
        return ops.batch_normalization(x, *ops.moments(x, (0, 2)), 1, offset, scale)

    def oracle(x, offset, scale):
        return standardized(x, (0, 2), 1e-3) * scale[:, None] + offset[:, None]

    check(function, oracle, normal(4, 3, 5), normal(3), normal(3, seed=1))


def test_moments_survive_a_large_mean():
    x = normal(4096, 3) + np.float32(1e4)
    mean, variance = gingham.jit(lambda x: ops.moments(x, [0]))(x)
    assert_close(mean, x.mean(0, "float64"), 1e-7)
    # Summing the squares of x itself would be off by about 10, and two passes by about 4e-5.
    assert_close(variance, x.var(0, "float64"), 4e-5)


@pytest.mark.parametrize(
    ("axes", "shape"), [((2,), (1, 1, 5)), ((1,), (1, 3, 1)), ((1, 2), (1, 3, 5))]
)
def test_layer_normalization(axes, shape):
    extents = [shape[axis] for axis in axes]
    check(
        lambda x, gamma, beta: ops.layer_normalization(x, gamma, beta, list(axes), 1e-3),
        lambda x, g, b: standardized(x, axes, 1e-3) * g.reshape(shape) + b.reshape(shape),
        normal(2, 3, 5),
        normal(*extents),
        normal(*extents, seed=1),
    )


def test_rms_normalization():
    check(
        lambda x, scale: ops.rms_normalization(x, scale, epsilon=1e-3),
        lambda x, scale: x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-3) * scale,
        normal(3, 5),
        normal(5),
    )


@pytest.mark.parametrize(("key_heads", "is_causal"), [(4, False), (2, True)])
def test_attention(key_heads, is_causal):
    mask = normal(2, 1, 3, 5) > 0
    mask[..., 0] = True

    def oracle(query, key, value, bias):
        key, value = (np.repeat(each, 4 // key_heads, 2) for each in (key, value))
        logits = np.einsum("bthd,bshd->bhts", query, key) / np.sqrt(2) + bias
        allowed = mask & np.tri(3, 5, 0 if is_causal else 5, bool)
        weights = special.softmax(np.where(allowed, logits, -np.inf), -1)
        return np.einsum("bhts,bshd->bthd", weights, value)

    arrays = normal(2, 3, 4, 2), normal(2, 5, key_heads, 2), normal(2, 5, key_heads, 3)
    check(
        lambda *a: ops.dot_product_attention(*a, mask=mask, is_causal=is_causal),
        oracle,
        *arrays,
        normal(1, 4, 3, 5),
    )


def shrink_blocks(monkeypatch):
    monkeypatch.setattr(current_device(), "takes_composites", False)
    monkeypatch.setattr(attention, "MOST_SCORES", 1)
    monkeypatch.setattr(attention, "_FEWEST_ROWS", 4)


@pytest.mark.parametrize(
    ("is_causal", "bias_shape", "mask_shape"),
    [
        (True, None, None),
        (True, (18,), (2, 1, 19, 18)),  # With a row hidden whole.
        (False, (4, 19, 1), (2, 4, 1, 18)),
        (False, None, (2, 1, 19, 1)),
    ],
)
def test_attention_in_blocks(monkeypatch, is_causal, bias_shape, mask_shape):
    shrink_blocks(monkeypatch)
    mask = normal(*mask_shape) > 0 if mask_shape else None
    allowed = np.tri(19, 18, 0 if is_causal else 18, bool) & (True if mask is None else mask)

    def oracle(query, key, value, bias=0):
        key, value = (np.repeat(each, 2, 2) for each in (key, value))
        logits = np.einsum("bthd,bshd->bhts", query, key) + bias
        weights = special.softmax(np.where(allowed, logits, -1e30), -1)
        return np.einsum("bhts,bshd->bthd", weights, value)

    arrays = normal(2, 19, 4, 1), normal(2, 18, 2, 1), normal(2, 18, 2, 1, seed=1)
    check(
        lambda *a: ops.dot_product_attention(*a, mask=mask, is_causal=is_causal),
        oracle,
        *arrays,
        *([normal(*bias_shape)] if bias_shape else []),
    )


def test_long_attention_never_holds_all_its_scores():
    x = ops.zeros((4, 1024, 8, 16))
    step = gingham.jit(ops.grad(lambda x: ops.dot_product_attention(x, x, x)))
    all_scores = 4 * 8 * 1024 * 1024 * 4
    assert step.compiled_for(x).executable.memory_bytes < all_scores / 4


def test_attention_in_blocks_under_vectorized_map_and_a_second_gradient(monkeypatch):
    def results():
        def attend(x):
            return ops.dot_product_attention(x, x, x, is_causal=True)

        curvature = ops.grad(lambda x: ops.grad(attend)(x) ** 2)
        return gingham.jit(lambda x: ops.vectorized_map(curvature, x))(normal(3, 2, 5, 2, 2))

    whole = results()
    shrink_blocks(monkeypatch)
    assert_close(results(), whole)


def test_attention_names_a_mask_of_the_wrong_shape():
    x = normal(2, 3, 4, 2)
    with pytest.raises(ValueError, match=r"mask .*\(2, 4, 3, 3\), but has the shape \(2, 3\)"):
        ops.dot_product_attention(x, x, x, mask=np.ones((2, 3), bool))


@pytest.mark.parametrize("from_logits", [True, False])
def test_crossentropies(from_logits):
    labels = np.array([2, 0, 3])
    targets = np.eye(4, dtype="float32")[labels]
    outputs = normal(3, 4) * 3 if from_logits else special.expit(normal(3, 4))

    def categorical(x):
        shares = special.softmax(x, -1) if from_logits else x / x.sum(-1, keepdims=True)
        return -np.log(shares[range(3), labels])

    def binary(x):
        chances = special.expit(x) if from_logits else x
        return -np.log(np.where(targets, chances, 1 - chances))

    check(lambda x: ops.categorical_crossentropy(targets, x, from_logits), categorical, outputs)
    check(
        lambda x: ops.sparse_categorical_crossentropy(labels, x, from_logits), categorical, outputs
    )
    check(lambda x: ops.binary_crossentropy(targets, x, from_logits), binary, outputs)


def test_a_class_that_is_ruled_out_gives_no_nan():
    logits = np.float32([[0, -np.inf, 0]])
    loss = gingham.value_and_grad(lambda x: ops.sparse_categorical_crossentropy([0], x, True))
    value, gradient = loss(logits)
    assert_close(value, [np.log(2)])
    assert_close(gradient, [[-0.5, 0, 0.5]])


def test_one_hot_and_multi_hot():
    assert_close(ops.one_hot([2, -1, 3], 3, axis=0), [[0, 0, 0], [0, 0, 0], [1, 0, 0]])
    assert_close(ops.multi_hot([[0, 2, 2], [1, 1, 1]], 3), [[1, 0, 1], [0, 1, 0]])


def test_psnr():
    check(
        lambda a, b: ops.psnr(a, b, 2.0),
        lambda a, b: 10 * np.log10(4 / np.mean((a - b) ** 2)),
        normal(3, 4),
        normal(3, 4, seed=1),
    )


def spellings(logits):
    """Return the probability of each label sequence, summed over every path. 0 is the blank."""
    shares, totals = special.softmax(logits, -1), defaultdict(float)
    for path in itertools.product(range(logits.shape[1]), repeat=len(logits)):
        spelled = tuple(label for label, _ in itertools.groupby(path) if label)
        totals[spelled] += shares[range(len(path)), path].prod()
    return totals


def test_ctc_loss_sums_every_path():
    labels, wanted, frames = np.array([[1, 1], [2, 1], [2, 9], [0, 0]]), [2, 2, 1, 0], [4, 3, 4, 2]

    def oracle(logits):
        rows = zip(logits, labels, wanted, frames, strict=True)
        return -np.log([spellings(row[:t])[tuple(spelled[:n])] for row, spelled, n, t in rows])

    lengths = np.array(wanted), np.array(frames)
    check(lambda x: ops.ctc_loss(labels, x, *lengths), oracle, normal(4, 4, 3))


def test_ctc_decoders():
    logits, frames = normal(2, 5, 3), np.array([5, 4])
    greedy = ops.ctc_decode(logits, frames)[0]
    paths, scores = gingham.jit(lambda x: ops.ctc_decode(x, frames, "beam_search", 64, 3))(logits)
    for row, length in enumerate(frames):
        best = [label for label, _ in itertools.groupby(logits[row, :length].argmax(1)) if label]
        assert greedy[0, row].tolist() == best + [-1] * (5 - len(best))
        ranked = sorted(spellings(logits[row, :length]).items(), key=lambda item: -item[1])[:3]
        assert paths[:, row].tolist() == [[*path, *[-1] * (5 - len(path))] for path, _ in ranked]
        assert_close(scores[row], np.log([chance for _, chance in ranked]))


def test_the_metrics_of_a_float64_output_subtract_before_they_round():
    x, times = keras.Input((1,), dtype="float64"), 1.7e9 + np.arange(8.0)[:, None]
    model = keras.Model(x, x + 1)
    model.compile("sgd", "mse", metrics=[keras.metrics.RootMeanSquaredError(), "mae"])
    np.testing.assert_allclose(model.evaluate(times, times, verbose=0), [1, 1, 1])
