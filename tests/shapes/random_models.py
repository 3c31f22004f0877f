"""Random functions of a batch of signals or images, of any size but with fixed channels."""

import random

import keras
import numpy as np
from keras import layers, ops

import gingham
from gingham.core.devices.choice import using
from onnx_models.making import session


def along(axis, key):
    return (*[slice(None)] * axis, key)


def conv(draw, rank):
    kind = draw.choice(["Conv", "Conv", "DepthwiseConv", "Transpose"])
    size, stride = draw.choice([1, 2, 3, 3, 3, 5]), draw.choice([1, 1, 1, 2, 3])
    settings = {
        "kernel_size": size,
        "strides": stride,
        "padding": draw.choice(["same", "same", "valid"]),
    }
    if kind == "DepthwiseConv":
        return getattr(layers, f"{kind}{rank}D")(**settings)
    name = f"Conv{rank}D" + kind.removeprefix("Conv")
    return getattr(layers, name)(draw.choice([3, 8, 32, 40]), **settings)


def pool(draw, rank):
    kind = getattr(layers, f"{draw.choice(['Max', 'Average'])}Pooling{rank}D")
    return kind(draw.choice([2, 3]), draw.choice([1, 2]), draw.choice(["same", "valid"]))


def cut(draw, rank):
    def bound():
        a, b = draw.choice([0, 0, 1, 2]), draw.randint(-3, 3)
        return draw.choice([lambda n: None, lambda n: None, lambda n: a * n // 3 + b])

    axis, start, stop, step = draw.randint(1, rank), bound(), bound(), draw.choice([1, 1, 2, -1])
    return lambda x: ops.concatenate(
        [x[along(axis, slice(start(x.shape[axis]), stop(x.shape[axis]), step))], x], axis
    )


def attend(draw, rank):
    layer = layers.MultiHeadAttention(2, draw.choice([4, 16]))
    is_causal, is_one = draw.random() < 0.5, draw.random() < 0.3

    def function(x):
        flat = ops.reshape(x, (x.shape[0], -1, x.shape[-1]))[:, :600]
        seen = layer(
            flat[:, -1:] if is_one else flat, flat, use_causal_mask=is_causal and not is_one
        )
        return x + ops.reshape(ops.mean(seen, 1), (x.shape[0], *[1] * rank, x.shape[-1]))

    return function


def recur(draw, rank):
    layer = draw.choice([layers.GRU, layers.LSTM])(
        5, return_sequences=True, go_backwards=draw.random() < 0.5
    )
    return lambda x: ops.reshape(layer(ops.reshape(x, (-1, *x.shape[-2:]))), (*x.shape[:-1], 5))


def reduce(draw, rank):
    axes = draw.choice([0, 1, rank, (0, 1), tuple(range(rank + 1)), tuple(range(rank + 2))])
    function = draw.choice([ops.mean, ops.max, ops.std, ops.logsumexp])
    return lambda x: x - function(x, axes, keepdims=True)


def by_size(draw, rank):
    axis, limit = draw.randint(0, rank), draw.choice([3, 8, 40])
    return draw.choice(
        [
            lambda x: x * 2 if x.shape[axis] > limit else ops.sin(x),
            lambda x: x * [1, -1, 2][x.shape[axis] % 3],
            lambda x: x + 3 / (x.shape[axis] + 1),
            lambda x: x + ops.cast(ops.shape(x)[axis], "float32") ** -0.5,
            lambda x: ops.pad(x, [(0, -n % 4 * (at == axis)) for at, n in enumerate(x.shape)]),
        ]
    )


def rearrange(draw, rank):
    axis, other, shift = draw.randint(1, rank), draw.randint(0, rank), draw.randint(-4, 4)

    def positions(x):
        return ops.reshape(ops.arange(x.shape[axis]), (-1, *[1] * (rank + 1 - axis)))

    return draw.choice(
        [
            lambda x: ops.roll(x, shift, axis),
            lambda x: ops.flip(x, axis) + x,
            lambda x: ops.cumsum(x, axis) / ops.cast(positions(x) + 1, "float32"),
            lambda x: ops.softmax(x, axis) * x.shape[axis],
            lambda x: ops.repeat(x, 2, axis),
            lambda x: ops.tile(x, [1 + (at == axis) for at in range(rank + 2)]),
            lambda x: ops.where(positions(x) % 3 == 0, x, -x),
            lambda x: ops.take(x, ops.arange(x.shape[axis]) // 2, axis),
            lambda x: ops.swapaxes(x, other, axis),
            lambda x: x + ops.reshape(ops.swapaxes(x, 0, axis), x.shape),
        ]
    )


def mix(draw, rank):
    def gram(x):
        rows = ops.reshape(x, (-1, x.shape[-1]))
        return x @ ops.tanh(ops.transpose(rows) @ rows / rows.shape[0])

    return draw.choice(
        [
            layers.Dense(draw.choice([2, 7, 32, 48]), "tanh"),
            layers.Dense(draw.choice([16, 33])),
            layers.LayerNormalization(epsilon=0.1),
            gram,
        ]
    )


MOVES = [conv, conv, pool, cut, attend, recur, reduce, by_size, rearrange, rearrange, mix, mix]


class RandomModel(keras.Model):
    def __init__(self, seed):
        super().__init__(name=f"random_{seed}")
        keras.utils.set_random_seed(seed)
        self.draw = draw = random.Random(seed)
        self.rank, self.channels = draw.choice([1, 1, 2]), draw.choice([1, 3, 16, 32])
        moves = tuple([draw.choice(MOVES)(draw, self.rank) for _ in range(draw.randint(2, 5))])
        self.function = lambda x: [x := move(x) for move in moves][-1]

    def call(self, x):
        return self.function(x)

    def inputs(self):
        """Ordinary sizes first, then tiny and large ones."""
        usual, large = ((10, 60), 900) if self.rank == 1 else ((9, 24), 70)
        draw, rng = self.draw, np.random.default_rng(0)
        shapes = [
            [draw.randint(2, 5), *[draw.randint(*usual) for _ in range(self.rank)]]
            for _ in range(9)
        ]
        for shape, size in zip(shapes[4:], (2, 1, 0, large, draw.randint(3, 8)), strict=True):
            shape[draw.randint(size == large, self.rank)] = size
        return [rng.standard_normal((*shape, self.channels), "float32") for shape in shapes]


def outcome(function, x):
    try:
        return [np.asarray(each) for each in keras.tree.flatten(function(x))]
    except (ValueError, IndexError, ZeroDivisionError) as error:
        return error


def assert_close(found, expected, place):
    assert isinstance(found, Exception) == isinstance(expected, Exception), (place, found, expected)
    for ours, theirs in zip(found, expected, strict=True) if isinstance(found, list) else ():
        assert ours.shape == theirs.shape, place
        largest = np.abs(theirs[np.isfinite(theirs)]).max(initial=0)
        np.testing.assert_allclose(ours, theirs, 0, 1e-3 * largest + 1e-5, err_msg=str(place))


def built(seed):
    """Return a model, unless its moves leave nothing of even a large input."""
    model = RandomModel(seed)
    with using("numpy"):
        first = outcome(model, np.ones((2, *[64] * model.rank, model.channels), "float32"))
    return built(seed + 10**6) if isinstance(first, Exception) else model


def check(seed):
    """Compare one shared compile, and its gradient, with a plain trace of each size in NumPy."""
    model = built(seed)

    def both(x):
        return model(x), gingham.grad(lambda x: ops.sum(ops.sin(model(x))))(x)

    shared = gingham.jit(both)
    for x in model.inputs():
        with using("numpy"):
            expected = outcome(gingham.jit(both), x)
        assert_close(outcome(shared, x), expected, (seed, x.shape))
    return shared


def check_as_a_file(seed, path):
    """Export it. gingham, with one load for all sizes, and ONNX Runtime must both agree with it."""
    model = built(seed)
    signature = keras.InputSpec(shape=(*[None] * (model.rank + 1), model.channels), dtype="float32")
    model.export(path, format="onnx", verbose=False, input_signature=[signature])
    loaded, runtime = gingham.onnx.load(path), session(path)
    for x in model.inputs():
        with using("numpy"):
            expected = outcome(plain := gingham.jit(lambda x: model(x)), x)
            if not x.size or isinstance(expected, Exception):  # An open axis is at least 1.
                continue
            has_empty_parts = not all(
                node.size for node in plain.compiled_for(x).traced.graph.nodes
            )
        # ONNX Runtime refuses to convolve or pool an empty axis.
        for each in [loaded] if has_empty_parts else [loaded, runtime]:
            assert_close(each.run(None, {"input_0": x}), expected, (seed, x.shape, each))
    return loaded.obstacles({"input_0": x})
