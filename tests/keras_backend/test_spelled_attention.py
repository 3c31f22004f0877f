"""Attention is found by what it computes, and gives what its spelling does."""

import keras
import numpy as np
import pytest
from keras import layers, ops

import gingham
from gingham.core.ops import AttentionGradient, Softmax
from gingham.core.ops.composites.filled import FilledAttention
from gingham.library.recognisers import recognition

RANDOM = np.random.default_rng(0)
BATCH, TIME, HEADS, DEPTH = 2, 6, 4, 3
PADDING = np.array([[1, 1, 1, 1, 0, 0], [0, 1, 1, 1, 1, 1]], "int32")
BIAS = RANDOM.normal(size=(HEADS, TIME, TIME)).astype("float32")


def traced(function, *arrays):
    """Return the ops in a function and its gradients, and their values."""

    def both(*tensors):
        def loss(*inputs):
            y = function(*inputs)
            return ops.sin(ops.cast(y, "float32") * 3), y

        return gingham.grad(loss, tuple(range(len(tensors))), has_aux=True)(*tensors)

    step = gingham.jit(both)
    gradients, y = step(*arrays)
    nodes = step.compiled_for(*arrays).traced.graph.nodes
    return [node.op for node in nodes], nodes, [np.asarray(x, "float32") for x in (y, *gradients)]


def compare(monkeypatch, make, *shapes, tolerance=1e-5):
    """Return the attention nodes that were found, having checked them against the spelling."""
    arrays = [RANDOM.normal(size=shape).astype("float32") for shape in shapes]
    keras.utils.set_random_seed(1)
    used, nodes, found = traced(make(), *arrays)
    monkeypatch.setattr(recognition, "_RECOGNIZERS", ())
    keras.utils.set_random_seed(1)
    for ours, spelled in zip(found, traced(make(), *arrays)[2], strict=True):
        np.testing.assert_allclose(ours, spelled, atol=tolerance * max(1, np.abs(spelled).max()))
    attentions = [node for node in nodes if isinstance(node.op, FilledAttention)]
    if attentions:
        assert AttentionGradient in map(type, used) and Softmax not in map(type, used)
    return attentions


def layer_call(layer, **arguments):
    layer.build((BATCH, TIME, 5), (BATCH, TIME, 5))
    return lambda x: layer(x, x, training=True, **arguments)


@pytest.mark.parametrize("dtype", ["float32", "mixed_bfloat16"])
def test_multi_head_attention_with_dropout_and_masks(monkeypatch, dtype):
    def make():
        layer = layers.MultiHeadAttention(HEADS, DEPTH, dropout=0.3, dtype=dtype)
        return layer_call(layer, use_causal_mask=True, query_mask=PADDING, value_mask=PADDING)

    tolerance = 1e-5 if dtype == "float32" else 5e-2
    (node,) = compare(monkeypatch, make, (BATCH, TIME, 5), tolerance=tolerance)
    assert node.op.causal and node.op.dropout == pytest.approx(0.3)
    assert node.op.named(node.inputs).mask.shape == (BATCH, 1, 1, TIME)


@pytest.mark.parametrize("dropout", [0.0, 0.3])
def test_grouped_queries_do_not_repeat_their_keys(monkeypatch, dropout):
    def make():
        return layer_call(
            layers.GroupQueryAttention(DEPTH, HEADS, 2, dropout), use_causal_mask=True
        )

    (node,) = compare(monkeypatch, make, (BATCH, TIME, 5))
    assert node.op.causal and not node.op.masked and node.inputs[1].shape[2] == 2


def like_llama(q, k, v):
    k, v = (ops.repeat(x[:, :, :2], 2, 2) for x in (k, v))
    scores = ops.einsum("bquh,bkuh->buqk", q, k) * ops.cast(0.6, "float32")
    later = ops.arange(TIME, dtype="float32")[:, None] + 1 >= ops.arange(TIME, dtype="float32")
    mask = ops.minimum(PADDING[:, None], ops.broadcast_to(later[None], (BATCH, TIME, TIME)))
    return ops.einsum("buqk,bkuh->bquh", layers.Softmax()(scores, mask[:, None]), v)


def like_gemma(q, k, v):
    scores = ops.einsum("btkgh,bskh->bkgts", q.reshape(BATCH, TIME, 2, 2, DEPTH), k[:, :, :2])
    return ops.einsum("bkgts,bskh->btkgh", ops.softmax(ops.tanh(scores / 2) * 2), v[:, :, :2])


def like_t5(q, k, v):
    q, k, v = (ops.transpose(x, (0, 2, 1, 3)) for x in (q, k, v))
    scores = q @ ops.swapaxes(k, 2, 3) / ops.sqrt(3.0) + BIAS * v[0, 0, 0, 0]
    return ops.softmax(0.5 * (scores - (1.0 - PADDING[:, None, None]) * 1e9)) @ v


def by_hand(q, k, v):
    """The first query of the second example sees nothing, and so averages all values."""
    scores = ops.einsum("btd,bsd->bst", q[:, :, 0], k[:, :, 0])
    seen = ops.triu(ops.ones((TIME, TIME), "bool")) & (PADDING[:, :, None] > 0)
    return ops.einsum("bsd,bst->dbt", v[:, :, 0], ops.softmax(ops.where(seen, scores, -1e9), 1))


def all_hidden_but_for_a_bias(q, k, v):
    scores = ops.einsum("bthd,bshd->bhts", q, k) - 1e9
    return ops.einsum("bhts,bshd->bthd", ops.softmax(scores), v)


@pytest.mark.parametrize(
    ("function", "settings"),
    [
        (like_llama, {"causal": True, "has_offset": True, "masked": True}),
        (like_gemma, {"soft_cap": 2.0, "scale": 1.0}),
        (like_t5, {"biased": True}),
        (by_hand, {"masked": True}),
        (all_hidden_but_for_a_bias, {"biased": True}),
    ],
)
def test_spellings(monkeypatch, function, settings):
    (node,) = compare(monkeypatch, lambda: function, *[(BATCH, TIME, HEADS, DEPTH)] * 3)
    assert {name: getattr(node.op, name) for name in settings} == settings


def mixing(weigh):
    return lambda q, k, v: weigh(ops.einsum("btd,bsd->bts", q, k)) @ v


SEEN = PADDING[:, None] > 0


@pytest.mark.parametrize(
    "weigh",
    [
        lambda scores: ops.softmax(scores, 1),
        lambda scores: ops.softmax(ops.where(SEEN, scores, -3.0)),
        lambda scores: ops.softmax(ops.where(SEEN, scores, -1e4) * 1e-4),
        lambda scores: ops.where(SEEN, ops.softmax(scores), 0.0),
        lambda scores: ops.softmax(ops.where(SEEN, ops.where(~SEEN, scores, -1e4), -1e9)),
        lambda scores: ops.softmax(ops.tanh(scores + 1)),
        lambda scores: keras.random.dropout(ops.softmax(scores), 0.5, (BATCH, 1, TIME), seed=1),
    ],
)
def test_near_misses_are_left_alone(monkeypatch, weigh):
    assert not compare(monkeypatch, lambda: mixing(weigh), *[(BATCH, TIME, DEPTH)] * 3)


def test_a_gradient_for_the_weights_or_the_scale_is_not_passed_by():
    x = RANDOM.normal(size=(TIME, DEPTH)).astype("float32")

    @gingham.jit
    def gradients(x):
        to_weights = gingham.grad(lambda weights: weights @ x)(ops.softmax(x @ x.T))
        return to_weights, gingham.grad(lambda scale: ops.softmax(x @ x.T * scale) @ x)(0.5)

    to_weights, to_scale = gradients(x)
    np.testing.assert_allclose(to_weights, np.broadcast_to(x.sum(1), (TIME, TIME)), atol=1e-6)
    assert to_scale != 0


def test_a_fill_outweighs_a_lower_bias():
    q, k, v = RANDOM.normal(size=(3, 8, 4)).astype("float32")
    bias = np.where(np.arange(8) < 2, -1e9, 0).astype("float32")

    @gingham.jit
    def attention(q, k, v):
        causal = ops.arange(8)[None] <= ops.arange(8)[:, None]
        weights = ops.softmax(ops.where(causal, q @ k.T + bias, -1e4))
        return weights @ v, weights

    found, weights = attention(q, k, v)
    np.testing.assert_allclose(found, np.asarray(weights) @ v, atol=1e-5)
    np.testing.assert_allclose(found[0], v[1:].mean(0), atol=1e-5)


def test_a_nan_in_a_skipped_value_spreads_as_it_does_eagerly():
    q, k, v = RANDOM.normal(size=(3, 1, 600, 1, 16)).astype("float32")
    v[0, -1, 0, 5] = np.nan
    found = gingham.jit(lambda *x: ops.dot_product_attention(*x, is_causal=True))(q, k, v)
    assert (np.isnan(found) == (np.arange(16) == 5)).all()
