"""New shapes: plans are reused, are those of a full compile, and are kept within a bound."""

import warnings

import keras
import numpy as np
import pytest
from gingham.compiler.reuse.symbols import Recording
from keras import layers

import gingham
from gingham.compiler import planning
from gingham.core.devices import Notes, Roles, find_device
from gingham.transforms import signatures


def transformer(x):
    normed = layers.LayerNormalization()(x)
    x = x + layers.MultiHeadAttention(2, 6, dropout=0.1)(normed, normed, use_causal_mask=True)
    return x + layers.Dense(16)(layers.Dense(20, activation="gelu")(x))


BODIES = {
    "transformer": transformer,
    "convolution": lambda x: layers.BatchNormalization()(layers.Conv1D(9, 3, padding="same")(x)),
    "recurrent": lambda x: layers.GRU(5, return_sequences=True)(x),
}


@pytest.fixture
def full_compiles(monkeypatch):
    """A list that grows whenever the passes run."""
    runs, scheduled = [], planning._scheduled
    monkeypatch.setattr(
        planning, "_scheduled", lambda *a, **k: runs.append(None) or scheduled(*a, **k)
    )
    return runs


@pytest.mark.parametrize("name", BODIES)
def test_a_reused_plan_gives_the_results_of_a_full_compile(name, full_compiles):
    tokens = keras.Input((None,), dtype="int32")
    model = keras.Model(tokens, BODIES[name](layers.Embedding(900, 16)(tokens)))

    def gradients(x):
        return gingham.grad(
            lambda: (model(x, training=True) ** 2).mean(), model.trainable_weights
        )()

    step, device, notes = gingham.jit(gradients), find_device("llvm_cpu", "the test"), Notes()
    reused = 0
    for length in (37, 43, 41, 39, 45, 47):
        x = np.random.default_rng(length).integers(0, 50, (3, length), "int32")
        traced = step.compiled_for(x).traced
        fixed = [each.array() for each in traced.constants] + [s.numpy() for s in traced.reads]
        roles, results = traced.roles, []
        for shared in (Notes(), notes):
            before = len(full_compiles)
            executable = device.compile(traced.graph, Roles(roles.fixed, roles.updated, shared))
            updated = [state.numpy() for state in traced.writes]
            results.append(executable.bind(executable.prepare(fixed), updated)([x]) + updated)
        reused += len(full_compiles) == before
        for fresh, found in zip(*results, strict=True):
            np.testing.assert_array_equal(found, fresh)
    assert reused >= 3


def test_shapes_that_coincide_or_vanish_and_ops_on_the_host():
    def function(x, y):
        scores = (x @ y.T).sort(-1)
        return scores[:, ::2].mean(0) / x.shape[0], scores[1:].reshape(-1).cumsum()

    compiled, rng = gingham.jit(function), np.random.default_rng(0)
    for rows, columns in [
        (5, 7),
        (6, 9),
        (7, 11),
        (8, 8),
        (1, 4),
        (4, 1),
        (9, 4),
        (40, 33),
        (3, 0),
    ]:
        x, y = (rng.normal(size=(n, 4)).astype("float32") for n in (rows, columns))
        scores = np.sort(x.astype("float64") @ y.T, -1)
        mean, running = compiled(x, y)
        np.testing.assert_allclose(mean, scores[:, ::2].mean(0) / rows, 1e-4, 1e-5)
        np.testing.assert_allclose(running, scores[1:].cumsum(), 1e-4, 1e-3)


def test_guards():
    recording = Recording()
    n, four = recording.inputs([10, 4], [14, 4])
    size = n * four + 1 if n > 6 and n % 2 == 0 else 0
    assert recording.replay([20, 4])[size.name] == 81
    assert not any(recording.replay(inputs) for inputs in ([6, 4], [21, 4], [20, 5]))
    assert len(range(n)) == 10
    assert recording.replay([10, 4]) and not recording.replay([20, 4])


def test_a_cycle_of_too_many_shapes_still_hits_and_warns_once(monkeypatch):
    traces = []
    double = gingham.jit(lambda x: traces.append(None) or x + x)
    weight = double.compiled_for(np.ones(1, "float32")).held_bytes
    monkeypatch.setattr(signatures, "MOST_BYTES", 100 * weight)
    with warnings.catch_warnings(record=True, action="always") as caught:
        for _ in range(4):
            traces.clear()
            for length in range(1, 111):
                double.compiled_for(np.ones(length, "float32"))
    assert 10 <= len(traces) <= 30
    assert ["pad_sequences" in str(each.message) for each in caught] == [True]
