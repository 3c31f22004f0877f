"""Formulas beside the built-in ops, and beside JAX's compiled code for ops that nobody builds in.

Usage: python benchmarks/formulas.py [--gradients] [--seconds S] [name ...]

Each of JAX's ops is written in several ways, and the fastest counts. All sides take turns in one
process, on the same inputs, and their results are compared first.
"""

import argparse
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial, reduce
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import gingham
from gingham.core.devices import current_device
from gingham.profiling.stopwatch import repeated
from gingham.tensor import as_tensor

gingham.install_backend()

from keras import Variable, ops  # noqa: E402

DISPARITIES = 48


@dataclass(frozen=True)
class Workload:
    text: str
    shapes: tuple[tuple[int, ...], tuple[int, ...]]
    extents: dict[str, int] = field(default_factory=dict)
    built_in: Callable[..., Any] | None = None
    in_jax: tuple[Callable[..., Any], ...] = ()
    is_learnt: bool = False  # Whether `b` is a variable, as Winograd's method requires.


def min_plus_broadcast(a: Any, b: Any) -> Any:
    return (a[:, :, None] + b).min(1)


def min_plus_transposed(a: Any, b: Any) -> Any:
    return (a[:, None] + b.T).min(2)


def min_plus_by_rows(a: Any, b: Any) -> Any:
    return jax.lax.map(lambda row: (row[:, None] + b).min(0), a)


def shifted_sums(a: Any, b: Any) -> list[Any]:
    size, (height, width) = len(b), a.shape[1:3]
    widths = [(0, 0), *[(size // 2, size // 2)] * 2, (0, 0)][: a.ndim]
    padded = jnp.pad(a, widths, constant_values=-jnp.inf)
    return [padded[:, p : p + height, q : q + width] + b[p, q] for p, q in np.ndindex(size, size)]


def dilation_unrolled(a: Any, b: Any) -> Any:
    return reduce(jnp.maximum, shifted_sums(a, b))


def dilation_stacked(a: Any, b: Any) -> Any:
    return jnp.stack(shifted_sums(a, b)).max(0)


def costs_stacked(a: Any, b: Any) -> Any:
    width = a.shape[1]
    costs = [abs(a[:, d:] - b[:, : width - d]).sum(2) for d in range(DISPARITIES)]
    return jnp.stack([jnp.pad(cost, [(0, 0), (d, 0)]) for d, cost in enumerate(costs)], 2)


def costs_gathered(a: Any, b: Any) -> Any:
    columns = jnp.arange(a.shape[1])[:, None] - jnp.arange(DISPARITIES)
    return jnp.where(columns >= 0, abs(a[:, :, None] - b[:, columns]).sum(3), 0)


def block_costs(a: Any, b: Any) -> Any:
    width = a.shape[1]
    costs = [
        jnp.pad(abs(a[:, d:] - b[:, : width - d]), [(0, 0), (d, 0)]) for d in range(DISPARITIES)
    ]
    return jax.lax.reduce_window(jnp.stack(costs), 0.0, jax.lax.add, (1, 5, 5), (1, 1, 1), "SAME")


WORKLOADS = {
    "matmul": Workload(
        "y[i, j] += a[i, k] * b[k, j]", ((1024, 1024), (1024, 1024)), built_in=ops.matmul
    ),
    "convolution": Workload(
        "y[n, i, j, f] += a[n, i + p - 1, j + q - 1, c] * b[p, q, c, f]",
        ((8, 56, 56, 64), (3, 3, 64, 64)),
        {"i": 56, "j": 56},
        built_in=partial(ops.conv, padding="same"),
    ),
    "blur": Workload(
        "y[n, i, j] += a[n, i + p - 2, j + q - 2] * b[p, q]",
        ((4, 512, 512), (5, 5)),
        {"i": 512, "j": 512},
        built_in=lambda a, b: ops.conv(a[..., None], b[..., None, None], padding="same")[..., 0],
    ),
    "min-plus": Workload(
        "y[i, j] min= a[i, k] + b[k, j]",
        ((384, 384), (384, 384)),
        in_jax=(min_plus_broadcast, min_plus_transposed, min_plus_by_rows),
    ),
    "dilation": Workload(
        "y[n, i, j, c] max= a[n, i + p - 2, j + q - 2, c] + b[p, q, c]",
        ((8, 64, 64, 32), (5, 5, 32)),
        {"i": 64, "j": 64},
        in_jax=(dilation_unrolled, dilation_stacked),
    ),
    "grey-dilation": Workload(
        "y[n, i, j] max= a[n, i + p - 2, j + q - 2] + b[p, q]",
        ((4, 512, 512), (5, 5)),
        {"i": 512, "j": 512},
        in_jax=(dilation_unrolled, dilation_stacked),
    ),
    "cost-volume": Workload(
        "y[i, j, d] += abs(a[i, j, c] - b[i, j - d, c])",
        ((96, 192, 32), (96, 192, 32)),
        {"d": DISPARITIES},
        in_jax=(costs_stacked, costs_gathered),
    ),
    "block-matching": Workload(
        "y[d, i, j] += abs(a[i + p - 2, j + q - 2] - b[i + p - 2, j + q - 2 - d])",
        ((192, 256), (192, 256)),
        {"d": DISPARITIES, "i": 192, "j": 256, "p": 5, "q": 5},
        in_jax=(block_costs,),
    ),
}


WORKLOADS["conv-layer"] = replace(WORKLOADS["convolution"], is_learnt=True)


def compiled(
    library: Any, function: Callable[..., Any], tensors: list, gradients: bool
) -> Callable:
    """Return a call that ends with its results on the host."""
    if gradients:
        step = library.jit(library.grad(lambda *pair: (function(*pair) ** 2).sum(), (0, 1)))
    else:
        step = library.jit(lambda *pair: [function(*pair)])
    return lambda: [np.asarray(result) for result in step(*tensors)]


def milliseconds(calls: list[Callable], seconds: float) -> list[float]:
    """Time the calls in turn, a few times each, so that no one has a quieter machine."""
    times: list[list[float]] = [[] for _ in calls]
    end = time.perf_counter() + seconds
    while time.perf_counter() < end or not times[0]:
        for call, own in zip(calls, times, strict=True):
            own += repeated(call)
    return [1000 * statistics.median(own) for own in times]


def measure(work: Workload, gradients: bool, seconds: float) -> str:
    rng, function = np.random.default_rng(0), gingham.formula(work.text)
    arrays = [rng.standard_normal(shape, "float32") for shape in work.shapes]
    tensors = [as_tensor(arrays[0]), (Variable if work.is_learnt else as_tensor)(arrays[1])]
    ours = compiled(gingham, lambda a, b: function(a=a, b=b, **work.extents), tensors, gradients)
    peers = [compiled(jax, each, [*map(jnp.asarray, arrays)], gradients) for each in work.in_jax]
    peers = peers or [compiled(gingham, work.built_in, tensors, gradients)]
    for peer in peers:
        for found, wanted in zip(ours(), peer(), strict=True):
            # In the mean, since three equal maxima may share a gradient in other parts.
            assert abs(found - wanted).mean() < 1e-4 * abs(wanted).mean()
    own, *others = milliseconds([ours, *peers], seconds)
    name = "JAX" if work.in_jax else "built in"
    return f"{own:8.2f} ms, {name:>8} {min(others):8.2f} ms, {min(others) / own:5.2f}x as fast"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"any of {', '.join(WORKLOADS)}")
    parser.add_argument("--gradients", action="store_true", help="time the backward pass too")
    parser.add_argument("--seconds", type=float, default=1, help="for each workload")
    arguments = parser.parse_args()
    print(current_device().description, "and JAX", jax.__version__, "on", jax.default_backend())
    for name in arguments.names or WORKLOADS:
        print(f"{name:14}", measure(WORKLOADS[name], arguments.gradients, arguments.seconds))


if __name__ == "__main__":
    main()
