"""Time the CPU's kernels one at a time: products beside NumPy's BLAS, and other ops beside JAX.

Run it with `gingham run`, on llvm_cpu. A time is the median of a call, its dispatch included.
"""

import argparse
import statistics
import time
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
from compare import table
from keras import ops
from measure import peak_megabytes

import gingham
from gingham.profiling.stopwatch import median_seconds

PRODUCTS = [
    ("mk,kn", 2048, 2048, 2048),
    ("mk,kn", 1000, 1000, 1000),
    ("km,kn", 1024, 1024, 1024),
    ("mk,nk", 1024, 1024, 1024),
    ("mk,kn", 256, 256, 256),
    ("mk,kn", 128, 3072, 768),
    ("mk,nk", 1024, 256, 1024),
    ("km,kn", 256, 1024, 1024),
    ("mk,kn", 32, 2048, 2048),
    ("mk,kn", 4096, 64, 512),
    ("mk,kn", 4096, 512, 64),
]
_POOLS_REST_SECONDS = 0.2  # OpenBLAS's threads spin for a tenth of a second after a call.

rng = np.random.default_rng(0)


def normal(*shape: int) -> np.ndarray:
    return rng.standard_normal(shape, "float32")


def compiled(function: Callable[..., Any], arrays: list[np.ndarray]) -> Callable[[], Any]:
    jitted, tensors = gingham.jit(function), [*map(ops.convert_to_tensor, arrays)]
    jitted(*tensors)
    return lambda: jitted(*tensors)


def require_agreement(ours: Any, theirs: Any) -> None:
    for found, wanted in zip(*map(keras.tree.flatten, (ours, theirs)), strict=True):
        np.testing.assert_allclose(found, wanted, atol=1e-4 * np.abs(wanted).max())


def side_by_side(pairs: list[tuple[Callable[[], Any], ...]], seconds: float) -> np.ndarray:
    """Return each pair's times. The two sides take turns, so that both meet the machine's drift."""
    for ours, theirs in pairs:
        require_agreement(ours(), theirs())
    rounds = np.empty((3, len(pairs), 2))
    for times in rounds:
        for side in range(2):
            time.sleep(_POOLS_REST_SECONDS)
            times[:, side] = [median_seconds(pair[side], seconds / len(rounds)) for pair in pairs]
    return np.median(rounds, 0)


def products(seconds: float) -> None:
    def pair(labels: str, *sizes: int) -> tuple[Callable[[], Any], ...]:
        extents = dict(zip("mnk", sizes, strict=True))
        left, right = (normal(*map(extents.__getitem__, each)) for each in labels.split(","))
        a, b = left.T if labels[0] == "k" else left, right.T if labels[-1] == "k" else right
        return compiled(lambda *x: ops.einsum(f"{labels}->mn", *x), [left, right]), lambda: a @ b

    times, rows = side_by_side([pair(*each) for each in PRODUCTS], seconds), []
    for (labels, m, n, k), (ours, theirs) in zip(PRODUCTS, times, strict=True):
        rates = [f"{2 * m * n * k / each / 1e9:.0f}" for each in (ours, theirs)]
        rows.append([f"{labels}: {m}, {n}, {k}", *rates, f"{theirs / ours:.2f}x"])
    print(table(["m, n, k; GFLOP/s", "gingham", "NumPy's BLAS", "ratio"], rows))
    print(f"products: geometric mean {statistics.geometric_mean(times[:, 1] / times[:, 0]):.2f}x\n")


def other_ops() -> dict[str, tuple[Callable[..., Any], Callable[..., Any], list[np.ndarray]]]:
    import jax
    from jax import numpy as jnp

    def both(function: Callable[..., Any], *arrays: np.ndarray) -> Any:
        return lambda *x: function(ops, *x), lambda *x: function(jnp, *x), [*arrays]

    def top_k(k: int, *shape: int) -> Any:
        return lambda x: ops.top_k(x, k), lambda x: tuple(jax.lax.top_k(x, k)), [normal(*shape)]

    def segment_sum(segments: int, *shape: int) -> Any:
        arrays = [normal(*shape), rng.integers(0, segments, shape[0], "int32")]
        return *[lambda *x, m=m: m.segment_sum(*x, segments) for m in (ops, jax.ops)], arrays

    def rfft(*shape: int) -> Any:
        return ops.rfft, lambda x: ((y := jnp.fft.rfft(x)).real, y.imag), [normal(*shape)]

    def depthwise(x: Any, kernel: Any) -> Any:
        layout, filters = ("NHWC", "HWIO", "NHWC"), kernel.reshape(3, 3, 1, -1)
        return jax.lax.conv_general_dilated(x, filters, (1, 1), "SAME", None, None, layout, 32)

    def attention(length: int, heads: int) -> Any:
        arrays = [normal(1, length, heads, 64) for _ in range(3)]
        return *[
            lambda *x, m=m: m.dot_product_attention(*x, is_causal=True) for m in (ops, jax.nn)
        ], arrays

    image = normal(8, 224, 224, 3)
    return {
        "softmax, 100,000 x 10": (ops.softmax, jax.nn.softmax, [normal(100_000, 10)]),
        "argmax, 100,000 x 10": both(lambda m, x: m.argmax(x, -1), normal(100_000, 10)),
        "scale and shift 3 channels": both(lambda _, x, a, b: x * a + b, image, *normal(2, 3)),
        "norm over 3 channels": both(lambda m, x: m.sqrt(m.sum(x * x, -1)), image),
        "mean of each of 3 channels": both(lambda m, x: m.mean(x * x, (0, 1, 2)), image),
        "depth_multiplier 2": (
            lambda x, kernel: ops.depthwise_conv(x, kernel, padding="same"),
            depthwise,
            [normal(4, 56, 56, 32), normal(3, 3, 32, 2)],
        ),
        "top 5 of 256 x 1,000": top_k(5, 256, 1000),
        "top 50 of 1 x 50,257": top_k(50, 1, 50_257),
        "top 100 of 64 x 32,000": top_k(100, 64, 32_000),
        "top 2 of 16,384 x 8": top_k(2, 16_384, 8),
        "segment_sum, 1,000,000 into 1,000": segment_sum(1000, 1_000_000),
        "segment_sum, 200,000 x 4 into 5,000": segment_sum(5000, 200_000, 4),
        "segment_sum, 100,000 x 64 into 1,000": segment_sum(1000, 100_000, 64),
        "rfft, 256 x 1,024": rfft(256, 1024),
        "rfft, 2,000 x 400": rfft(2000, 400),
        "rfft, 8 x 65,536": rfft(8, 65_536),
        "causal attention, 4 heads of 1,024 x 64": attention(1024, 4),
    }


def others(seconds: float) -> None:
    import jax

    def pair(ours: Any, theirs: Any, arrays: list[np.ndarray]) -> tuple[Callable[[], Any], ...]:
        jitted, given = jax.jit(theirs), jax.device_put(arrays)
        return compiled(ours, arrays), lambda: jax.block_until_ready(jitted(*given))

    cases = other_ops()
    times = side_by_side([pair(*case) for case in cases.values()], seconds)
    rows = [
        [name, f"{1e3 * ours:.3f}", f"{1e3 * theirs:.3f}", f"{theirs / ours:.2f}x"]
        for name, (ours, theirs) in zip(cases, times, strict=True)
    ]
    print(table(["ms", "gingham", "jax", "ratio"], rows))


def long_attention(seconds: float) -> None:
    """The peak is the process's, so this comes first."""

    def loss(*operands: Any) -> Any:
        return ops.sum(ops.square(ops.dot_product_attention(*operands)))

    differentiated = gingham.jit(gingham.grad(loss, argnums=(0, 1, 2)))
    differentiated(*[normal(1, 256, 1, 32)] * 3)  # LLVM itself takes 80 MB.
    operands = [ops.convert_to_tensor(normal(1, 32_768, 1, 32)) for _ in range(3)]
    before, start = peak_megabytes(), time.perf_counter()
    differentiated(*operands)
    figures = f"{peak_megabytes() - before:.0f} MB, in {time.perf_counter() - start:.1f} s"
    print(f"One head of 32 over 32,768 tokens, with its gradient, adds {figures}.\n")


PARTS = {"long_attention": long_attention, "products": products, "others": others}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--seconds", type=float, default=0.3, help="for each side of each row")
    options = parser.parse_args()
    for name in filter(options.only.__contains__, PARTS):
        PARTS[name](options.seconds)
