"""Immutable graph nodes, and the base class that says everything about an op."""

from __future__ import annotations

import enum
import itertools
import math
import re
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, Protocol, TypeVar

import numpy as np

from gingham.core import dtypes
from gingham.core.dtypes import DType
from gingham.core.extents import Extent, example_of, is_open
from gingham.errors import DTypeError, GradientError, LimitError

Shape = tuple[int, ...]

MAX_RANK = 32  # NumPy's einsum, which runs the references, has 52 labels for all operands.
MAX_ELEMENTS = 2**59  # So that a size in bytes always fits a signed 64-bit integer.


class Spec(NamedTuple):
    """What is known of a value without computing it."""

    shape: Shape
    dtype: DType

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * dtypes.itemsize(self.dtype)

    def __str__(self) -> str:
        return f"{self.dtype}{list(self.shape)}"


class Fusion(enum.Enum):
    """How an op combines with its neighbours in a kernel."""

    ELEMENTWISE = enum.auto()  # Each result needs the operands at the same position only.
    VIEW = enum.auto()  # Index arithmetic.
    OPAQUE = enum.auto()  # Has a kernel of its own, or is replaced by its decomposition.
    HOST = enum.auto()  # Declared to run its reference on the host, on every device.


class Batch(Protocol):
    """What `Op.vectorize` is told about the nodes that were traced for one of `count` rows."""

    count: int

    def __getitem__(self, node: Node) -> Node:
        """Return the node's value for all rows, which are its first axis if it varies."""

    def varies(self, node: Node) -> bool: ...

    def stacked(self, node: Node) -> Node:
        """Return the value with an axis of rows, even if they are all the same."""

    def aligned(self, node: Node, rank: int) -> Node:
        """Return the value, with the rows in front of `rank` other axes if it varies."""

    def follow(self, outputs: Sequence[Node]) -> list[Node]:
        """Return the values of new nodes that are written for one row."""

    def graph(self, body: Any, varying: Sequence[bool], stacked: Sequence[bool] = ()) -> Any:
        """Vectorize a graph over some inputs. The `stacked` outputs get rows in any case."""


@dataclass(frozen=True)
class Op:
    """An operation with its attributes. Calling it on nodes makes a node.

    A subclass is a frozen dataclass, so equal ops on the same nodes are computed once. An op with
    several results returns a list from `infer`, `reference` and `decompose`.
    """

    name: ClassVar[str] = "op"
    fusion: ClassVar[Fusion] = Fusion.OPAQUE
    takes_out: ClassVar[bool] = False  # Whether `reference` can fill a list of arrays, `out`.

    def __init_subclass__(cls) -> None:
        cls.name = re.sub(r"(?<!^)(?=[A-Z])", "_", cls.__name__).lower()

    def infer(self, *inputs: Any) -> Spec | list[Spec]:
        """Return the result's shape and dtype, or raise if the input nodes do not fit."""
        raise NotImplementedError

    def reference(self, *arrays: Any) -> Any:
        """Compute the result from NumPy arrays, leaving them unchanged."""
        raise NotImplementedError

    def gradient(self, upstream: Any, result: Node, *inputs: Any) -> tuple[Node | None, ...]:
        """Return the gradient for each input, or None where there is none.

        For an op with several results, `upstream` is a list, with None for the unused ones.
        """
        raise GradientError(f"The op {self.name!r} has no gradient.")

    def tangent(self, tangents: Any, result: Node, *inputs: Any) -> list[Node | None] | None:
        """Return the tangent of each result, or None to have them derived from `gradient`."""
        return None

    def vectorize(self, batch: Batch, result: Node, *inputs: Any) -> Node | list[Node] | None:
        """Return the result for all rows, or None to use the decomposition, or else a loop."""
        return None

    def decompose(self, *inputs: Any) -> Node | list[Node] | None:
        """Return the same result written in simpler ops, for devices with no kernel for this."""
        return None

    def work(self, result: Node) -> int:
        """Estimate the cost, in units of one elementwise operation on one element."""
        return max(example_of(node.size) for node in (result, *result.inputs))

    def __call__(self, *inputs: Node) -> Node:
        return Node(self, inputs, self.infer(*inputs))

    def require_dtype(self, allowed: tuple[DType, ...], *inputs: Node) -> DType:
        """Return the one dtype that `inputs` share, which must be among `allowed`."""
        dtype = inputs[0].dtype
        for other in inputs:
            if other.dtype != dtype:
                raise DTypeError(f"{self.name} needs one dtype, but got {dtype} and {other.dtype}.")
        if dtype not in allowed:
            raise DTypeError(f"{self.name} does not take {dtype}. It takes {', '.join(allowed)}.")
        return dtype


Operator = Callable[["Node", Any], "Node"]
Built = TypeVar("Built")
OpType = TypeVar("OpType", bound=type[Op])

REGISTRY: dict[str, type[Op]] = {}
"""Every primitive, by name."""


def register_op(op_type: OpType) -> OpType:
    if REGISTRY.setdefault(op_type.name, op_type) is not op_type:
        raise ValueError(f"An op named {op_type.name!r} is already registered.")
    return op_type


next_serial: Callable[[], int] = itertools.count().__next__
"""Numbers nodes as they are made, so sorting by serial puts inputs before their users."""

ORIGIN: ContextVar[str] = ContextVar("gingham_origin", default="")
"""The label that new nodes get, such as a layer's path. For reports: never for generated code."""


def operator_of(function: Callable[[Node, Node], Node]) -> tuple[Operator, Operator]:
    """Return the method of `Node` that calls `function`, and its reflection."""

    def operand(value: Node | float, like: Node) -> Node:
        return value if isinstance(value, Node) else constant(value, like.dtype)

    return lambda x, y: function(x, operand(y, x)), lambda x, y: function(operand(y, x), x)


def _primitive(name: str) -> tuple[Operator, Operator]:
    return operator_of(lambda left, right: REGISTRY[name]()(left, right))


class Node:
    """An op applied to other nodes. Operators take a Python number or a node of the same dtype."""

    __slots__ = ("dtype", "inputs", "op", "origin", "serial", "shape", "size", "spec")

    def __init__(self, op: Op, inputs: tuple[Node, ...], spec: Spec | list[Spec]) -> None:
        self.op: Any = op
        self.inputs = inputs
        self.spec: Any = spec
        self.serial = next_serial()
        self.origin = ORIGIN.get()
        if isinstance(spec, list):
            self.shape: Shape = ()
            self.dtype: DType = ""
            self.size = max((part.size for part in spec), key=example_of, default=0)
        else:
            self.shape, self.dtype = spec
            self.size = math.prod(self.shape)
        if self.size > MAX_ELEMENTS or len(self.shape) > MAX_RANK:
            raise LimitError(
                f"The result of {op.name}, {spec}, is too large: a tensor has at most "
                f"{MAX_RANK} axes and 2**59 elements."
            )

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def has_several_results(self) -> bool:
        return not self.dtype

    def results(self) -> list[Node]:
        """Return a node for each result."""
        if not self.has_several_results:
            return [self]
        return [Result(index)(self) for index in range(len(self.spec))]

    def with_inputs(self, inputs: tuple[Node, ...]) -> Node:
        """Return this op applied to other inputs of the same specs."""
        copy = object.__new__(Node)
        copy.op, copy.inputs, copy.serial, copy.origin = self.op, inputs, next_serial(), self.origin
        copy.spec, copy.shape, copy.dtype, copy.size = self.spec, self.shape, self.dtype, self.size
        return copy

    def __repr__(self) -> str:
        return f"<{self.op.name} #{self.serial}: {self.spec}>"

    def __neg__(self) -> Node:
        return REGISTRY["negative"]()(self)

    def __invert__(self) -> Node:
        return REGISTRY["not"]()(self)

    def __abs__(self) -> Node:
        return REGISTRY["abs"]()(self)

    def __pos__(self) -> Node:
        return self

    def __divmod__(self, other: Node | float) -> tuple[Node, Node]:
        return self // other, self % other

    __add__, __radd__ = _primitive("add")
    __sub__, __rsub__ = _primitive("subtract")
    __mul__, __rmul__ = _primitive("multiply")
    __truediv__, __rtruediv__ = _primitive("divide")
    __and__, __rand__ = _primitive("and")
    __or__, __ror__ = _primitive("or")
    __xor__, __rxor__ = _primitive("xor")
    __lshift__, __rlshift__ = _primitive("shift_left")
    __rshift__, __rrshift__ = _primitive("shift_right")
    __lt__, __gt__ = _primitive("less")
    __le__, __ge__ = _primitive("less_equal")
    equals, differs = _primitive("equal")[0], _primitive("not_equal")[0]
    # The module `operators` defines these, with ops that need this class.
    __pow__: ClassVar[Operator]
    __rpow__: ClassVar[Operator]
    __mod__: ClassVar[Operator]
    __rmod__: ClassVar[Operator]
    __floordiv__: ClassVar[Operator]
    __rfloordiv__: ClassVar[Operator]
    __matmul__: ClassVar[Operator]


@dataclass(frozen=True)
class Parameter(Op):
    """An input of a graph. Two parameters are different values even if their specs are equal."""

    spec: Spec

    def infer(self) -> Spec:
        return self.spec


@dataclass(frozen=True)
class Result(Op):
    """One result of an op that has several."""

    index: int

    def infer(self, source: Node) -> Spec:
        return source.spec[self.index]

    def reference(self, results: list[np.ndarray]) -> np.ndarray:
        return results[self.index]


@register_op
@dataclass(frozen=True)
class Constant(Op):
    """A scalar, held as bytes so that NaN equals NaN and 0.0 differs from -0.0."""

    bits: bytes
    dtype: DType

    @property
    def value(self) -> Any:
        return self.reference().item()

    def infer(self) -> Spec:
        return Spec((), self.dtype)

    def reference(self) -> np.ndarray:
        return np.frombuffer(self.bits, dtypes.numpy_dtype(self.dtype)).reshape(())


@dataclass(frozen=True)
class Size(Op):
    """A scalar that follows from the sizes of open axes."""

    value: Any
    dtype: DType

    def infer(self) -> Spec:
        return Spec((), self.dtype)

    def reference(self) -> np.ndarray:
        return dtypes.convert(np.asarray(self.value.__class__(self.value)), self.dtype)


def constant(value: Any, dtype: DType) -> Node:
    if type(value) is Extent and not is_open([value]):
        value = value.example
    if type(value) is Extent:
        return Size(value, dtype)()
    with np.errstate(over="ignore"):
        return Constant(np.asarray(value, dtypes.numpy_dtype(dtype)).tobytes(), dtype)()


def on_behalf_of(node: Node, build: Callable[..., Built], *arguments: Any) -> Built:
    """Call `build`, giving the nodes that it makes the origin of `node`."""
    token = ORIGIN.set(node.origin)
    try:
        return build(*arguments)
    finally:
        ORIGIN.reset(token)


def parameter(spec: Spec) -> Node:
    return Parameter(spec)()
