"""The distributions that need a loop."""

from __future__ import annotations

from typing import Any

from keras.src.backend.common import standardize_dtype

from gingham.core import dtypes, ops
from gingham.core.ops import Shape
from gingham.numerics.arithmetic import broadcast_to, maximum, where
from gingham.tensor import Tensor, apply
from gingham.transforms import scan, while_loop
from keras_gingham.src.ops.core import convert_to_tensor
from keras_gingham.src.random.keys import Key, float_dtype, shape_of

# Over 95% of proposals are accepted, so one value in 10**10 is left at the first guess, the mode.
_PROPOSALS = 8


def _log(x: Tensor) -> Tensor:
    return apply(ops.Log(), x)


def _log_gamma(key: Key, alpha: Tensor) -> Tensor:
    """Marsaglia and Tsang's method, in logarithms because a small `alpha` gives tiny values."""
    shape, is_small = alpha.shape, alpha < 1
    centre = where(is_small, alpha + 1, alpha) - 1 / 3
    slope = 1 / apply(ops.Sqrt(), 9 * centre)

    def propose(cube: Tensor, number: Tensor) -> tuple[Tensor, None]:
        normal = key.branch(2 * number + 1).normal(shape, alpha.dtype)
        unit = key.branch(2 * number + 2).uniform(shape, is_open=True)
        proposal = (1 + slope * normal) ** 3
        limit = normal * normal / 2 + centre * (1 - proposal + _log(proposal))
        return where(_log(unit) < limit, proposal, cube), None  # A NaN limit rejects.

    ones = broadcast_to(convert_to_tensor(1, alpha.dtype), shape)
    cube, _ = scan(propose, ones, apply(ops.Iota(_PROPOSALS)))
    shrink = _log(key.branch(0).uniform(shape, is_open=True)) / alpha
    return _log(centre * cube) + where(is_small, shrink, 0)


def _beta(key: Key, alpha: Tensor, beta: Tensor) -> Tensor:
    return apply(ops.Sigmoid(), _log_gamma(key.branch(0), alpha) - _log_gamma(key.branch(1), beta))


def _parameter(value: Any, shape: Shape, dtype: str) -> Tensor:
    return broadcast_to(convert_to_tensor(value, dtypes.promote(dtype, "float32")), shape_of(shape))


def gamma(shape: Any, alpha: Any, dtype: Any = None, seed: Any = None) -> Tensor:
    dtype = float_dtype(dtype)
    logarithm = _log_gamma(Key.drawn(seed), _parameter(alpha, shape, dtype))
    return apply(ops.Exp(), logarithm).astype(dtype)


def beta(shape: Any, alpha: Any, beta: Any, dtype: Any = None, seed: Any = None) -> Tensor:
    dtype = float_dtype(dtype)
    parameters = [_parameter(value, shape, dtype) for value in (alpha, beta)]
    return _beta(Key.drawn(seed), *parameters).astype(dtype)


def binomial(
    shape: Any, counts: Any, probabilities: Any, dtype: Any = None, seed: Any = None
) -> Tensor:
    """Count the uniform values below the probability by bisection: their median is a beta."""
    dtype, key = standardize_dtype(dtype), Key.drawn(seed)
    trials, chance = (
        apply(ops.StopGradient(), _parameter(value, shape, dtype))
        for value in (counts, probabilities)
    )

    def halve(carry: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        number, total, trials, chance = carry
        rank = (trials + 1) // 2
        median = _beta(key.branch(number), maximum(rank, 1), maximum(trials + 1 - rank, 1))
        is_below = (median < chance) | (chance >= 1)
        return (
            number + 1,
            total + where(is_below, rank, 0),
            where(is_below, trials - rank, maximum(rank - 1, 0)),
            where(
                chance >= 1, 1, where(is_below, (chance - median) / (1 - median), chance / median)
            ),
        )

    first = (0, trials * 0, apply(ops.Floor(), maximum(trials, 0)), chance)
    return while_loop(lambda carry: (carry[2] > 0).any(), halve, first)[1].astype(dtype)
