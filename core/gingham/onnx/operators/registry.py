"""How an operator is declared, and how it reads the operands that decide a shape."""

from __future__ import annotations

import functools
import inspect
import math
import re
import typing
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeVar

import numpy as np

from gingham.core.devices.discovery import plugins
from gingham.errors import TracingError
from gingham.onnx.structure import Call, Value
from gingham.support.lru import cached_property
from gingham.tensor import Tensor
from gingham.tensor.tensor import open_numbers

Function = TypeVar("Function", bound=Callable[..., Any])
Integers = Tensor | Sequence[int]
"""An input, which older opsets may have as an attribute."""


@dataclass(frozen=True)
class Operator:
    """`function` takes the inputs by position, and the attributes by name, in snake case.

    Its signature says what is supported: an attribute that it lacks, or a string outside its
    `Literal`, is refused at load. With a parameter `call` it gets the node too. It returns a value,
    a tuple of them, or NotImplemented to be replaced by the standard's own definition.
    """

    function: Callable[..., Any]
    since: int = 1
    on_host: bool = False  # The shape of its result depends on the values of its operands.
    is_random: bool = False
    like: Callable[..., Any] | None = None  # The function that its other keywords are passed to.
    takes_any: bool = False  # Whether `**keywords` stands for every other attribute.

    @cached_property
    def _parameters(self) -> Any:
        functions = filter(None, [self.like, self.function])
        signatures = [inspect.signature(each, eval_str=True) for each in functions]
        return {
            name: each for signature in signatures for name, each in signature.parameters.items()
        }

    def accepts(self, attribute: str, value: Any) -> bool:
        if (parameter := self._parameters.get(_snake_case(attribute))) is None:
            kinds = [each.kind for each in self._parameters.values()]
            return self.takes_any and inspect.Parameter.VAR_KEYWORD in kinds
        is_choice = typing.get_origin(parameter.annotation) is Literal
        return not is_choice or value in typing.get_args(parameter.annotation)

    def convert(self, call: Call, operands: Sequence[Value], attributes: dict[str, Any]) -> Any:
        keywords = {_snake_case(name): value for name, value in attributes.items()}
        if "call" in self._parameters:
            keywords["call"] = call
        return self.function(*operands, **keywords)


OPERATORS: dict[str, Operator] = {}


def operator_for(op: str) -> Operator | None:
    """Return gingham's own, or else a plugin's."""
    if op in OPERATORS:
        return OPERATORS[op]
    function = plugins().onnx_ops.get(op)
    return function and Operator(function, since=0, takes_any=True)


def operator(*names: str, **traits: Any) -> Callable[[Function], Function]:
    def register(function: Function) -> Function:
        OPERATORS.update(dict.fromkeys(names, Operator(function, **traits)))
        return function

    return register


@functools.cache
def _snake_case(name: str) -> str:
    return re.sub("(?<=.)[A-Z]", r"_\g<0>", name).lower()


class ValueNeeded(TracingError):
    """A shape depends on the values of a traced tensor."""

    def __init__(self, tensor: Tensor) -> None:
        super().__init__(f"A shape depends on the values of a traced tensor, {tensor.spec}.")
        self.node = tensor.node


def values(x: Tensor | Any) -> np.ndarray:
    """Return the values of an operand, or of an attribute."""
    if isinstance(x, Tensor) and x.traced_by is not None:
        raise ValueNeeded(x)
    return np.asarray(x)


def numbers(x: Tensor | Any) -> list[Any]:
    """Return `values` as a flat list, in which those that follow from open extents stay open."""
    opened = open_numbers(x) if isinstance(x, Tensor) else None
    return (values(x) if opened is None else opened).ravel().tolist()


def integers(x: Integers) -> list[int]:
    return [math.trunc(each) for each in numbers(x)]


def integer(x: Tensor | int) -> int:
    (number,) = numbers(x)
    return math.trunc(number)
