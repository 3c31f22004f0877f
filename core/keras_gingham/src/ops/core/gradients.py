"""Taking, stopping, replacing and recomputing gradients."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

from keras.src import tree
from keras.src.backend.common import KerasVariable
from keras.src.backend.common.backend_utils import standardize_argnums

from gingham import transforms
from gingham.core import ops
from gingham.tensor import Tensor, apply
from keras_gingham.src.ops.core.stateless import carrying_assignments
from keras_gingham.src.ops.core.tensors import convert_to_tensor


def stop_gradient(variable: Any) -> Any:
    return tree.map_structure(lambda x: apply(ops.StopGradient(), convert_to_tensor(x)), variable)


def grad(f: Callable[..., Any], argnums: int | tuple[int, ...] = 0) -> Callable[..., Any]:
    def gradient(*args: Any, **kwargs: Any) -> Any:
        positions = standardize_argnums(argnums, len(args))
        arguments = [
            tree.map_structure(convert_to_tensor, argument) if position in positions else argument
            for position, argument in enumerate(args)
        ]
        chosen = positions[0] if isinstance(argnums, int) else positions
        return transforms.grad(f, chosen)(*arguments, **kwargs)

    return gradient


def jvp(
    fun: Callable[..., Any], primals: Sequence[Any], tangents: Sequence[Any], has_aux: bool = False
) -> tuple[Any, ...]:
    points, directions = (tree.map_structure(convert_to_tensor, x) for x in (primals, tangents))
    return transforms.jvp(fun, points, directions, has_aux)


def custom_gradient(fun: Callable[..., tuple[Any, Callable[..., Any]]]) -> Callable[..., Any]:
    """The gradient may be written `grad(upstream)` or `grad(*args, upstream=None)`."""

    def with_backward(*args: Any, **kwargs: Any) -> tuple[Any, Callable[[Any], Any]]:
        result, backward = fun(*args, **kwargs)
        named = inspect.signature(backward).parameters.get("upstream")
        if named is not None and named.kind is named.KEYWORD_ONLY:
            return result, lambda upstream: backward(*args, upstream=upstream)
        return result, backward

    @functools.wraps(fun)
    @carrying_assignments()
    def decorated(*args: Any, **kwargs: Any) -> Any:
        return transforms.custom_gradient(with_backward)(*map(_value_of, args), **kwargs)

    return decorated


def _value_of(argument: Any) -> Tensor | Any:
    return argument.value if isinstance(argument, KerasVariable) else argument


def remat(f: Callable[..., Any]) -> Callable[..., Any]:
    return transforms.remat(f)
