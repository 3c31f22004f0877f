"""Ops that work element by element. Operands broadcast as in NumPy, and share one dtype."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from gingham.core import dtypes
from gingham.core.dtypes import ALL, FLOATS, HALVES, INTEGERS, DType
from gingham.core.ops.node import Batch, Fusion, Node, Op, Shape, Spec, constant, register_op
from gingham.errors import DTypeError, ShapeError

NUMBERS = INTEGERS + FLOATS
BITS = ("bool", *INTEGERS)
ORDERED = ("bool", *NUMBERS)
COMBINING_UFUNCS = {"sum": np.add, "prod": np.multiply, "max": np.maximum, "min": np.minimum}

Gradients = tuple[Node | None, ...]


def broadcast_shapes(name: str, *shapes: Shape) -> Shape:
    result = shapes[0]
    for shape in shapes[1:]:
        if not shape or (len(shape) == len(result) and shape == result):
            continue
        rank = max(len(result), len(shape))
        padded = [(1,) * (rank - len(each)) + each for each in (result, shape)]
        pairs = list(zip(*padded, strict=True))
        if any(left != right and 1 not in (left, right) for left, right in pairs):
            listed = " and ".join(map(str, shapes))
            raise ShapeError(f"{name} cannot broadcast the shapes {listed} together.")
        result = tuple([b if a == 1 else a for a, b in pairs])
    return result


@dataclass(frozen=True)
class Elementwise(Op):
    """A subclass names its `function`, the dtypes it `takes`, and how many operands.

    Its gradients may have the result's shape: they are summed back to each operand's.
    """

    fusion = Fusion.ELEMENTWISE
    takes: ClassVar[tuple[DType, ...]] = FLOATS
    arity: ClassVar[int] = 1
    function: ClassVar[Any]

    def infer(self, *inputs: Node) -> Spec:
        shape = broadcast_shapes(self.name, *[node.shape for node in inputs])
        return Spec(shape, self.result_dtype(*inputs))

    def result_dtype(self, *inputs: Any) -> DType:
        return self.require_dtype(self.takes, *inputs)

    def reference(self, *arrays: np.ndarray) -> np.ndarray:
        if arrays[0].itemsize == 2 and dtypes.name_of(arrays[0].dtype) in HALVES:
            arrays = tuple([array.astype("float32") for array in arrays])
        return type(self).function(*arrays)

    def vectorize(self, batch: Batch, result: Node, *inputs: Node) -> Node:
        return self(*[batch.aligned(source, result.rank) for source in inputs])


class Binary(Elementwise):
    arity = 2


class Stepwise(Elementwise):
    """Constant almost everywhere."""

    def gradient(self, upstream: Node, result: Node, x: Node) -> Gradients:
        return (None,)


@register_op
class Add(Binary):
    takes, function = NUMBERS, np.add

    def gradient(self, upstream: Node, result: Node, left: Node, right: Node) -> Gradients:
        return upstream, upstream


@register_op
class Subtract(Binary):
    takes, function = NUMBERS, np.subtract

    def gradient(self, upstream: Node, result: Node, left: Node, right: Node) -> Gradients:
        return upstream, -upstream


@register_op
class Multiply(Binary):
    takes, function = NUMBERS, np.multiply

    def gradient(self, upstream: Node, result: Node, left: Node, right: Node) -> Gradients:
        return upstream * right, upstream * left


@register_op
class Divide(Binary):
    function = np.divide

    def gradient(self, upstream: Node, result: Node, left: Node, right: Node) -> Gradients:
        scaled = upstream / right
        return scaled, -(scaled * result)


@register_op
class Quotient(Binary):
    """Integer division that rounds toward zero. Dividing by zero gives 0."""

    takes = INTEGERS

    @staticmethod
    def function(left: np.ndarray, right: np.ndarray) -> np.ndarray:
        return (left - np.fmod(left, right)) // right


@register_op
class Remainder(Binary):
    """What `Quotient` leaves, with the sign of `left`. For integers, dividing by zero leaves 0."""

    takes, function = NUMBERS, np.fmod

    def gradient(self, upstream: Node, result: Node, left: Node, right: Node) -> Gradients:
        return upstream, upstream * Round()((result - left) / right)


@register_op
class Power(Binary):
    function = np.power

    def gradient(self, upstream: Node, result: Node, base: Node, exponent: Node) -> Gradients:
        lowered = select(exponent.equals(0), 1, exponent - 1)  # Or 0 ** 0 would get 0 * inf.
        logarithm = Log()(select(base.equals(0), 1, base))
        return upstream * (exponent * self(base, lowered)), upstream * (result * logarithm)


@register_op
class Arctan2(Binary):
    function = np.arctan2

    def gradient(self, upstream: Node, result: Node, y: Node, x: Node) -> Gradients:
        # In units of the larger operand, so that the squares neither overflow nor vanish.
        unit = StopGradient()(Maximum()(Abs()(x), Abs()(y)))
        is_flat = unit.equals(0) | unit.equals(math.inf)
        x, y = (select(is_flat, 1, each) / select(is_flat, 1, unit) for each in (x, y))
        scaled = select(is_flat, 0, upstream) / ((x * x + y * y) * select(is_flat, 1, unit))
        return scaled * x, -(scaled * y)


class Extremum(Binary):
    """NaN if either operand is. Equal operands share the gradient."""

    takes = ORDERED

    def gradient(self, upstream: Node, result: Node, left: Node, right: Node) -> Gradients:
        share = select(left.equals(right), upstream * 0.5, upstream)
        return select(left.equals(result), share, 0), select(right.equals(result), share, 0)


@register_op
class Maximum(Extremum):
    function = np.maximum


@register_op
class Minimum(Extremum):
    function = np.minimum


@register_op
class Negative(Elementwise):
    takes, function = NUMBERS, np.negative

    def gradient(self, upstream: Node, result: Node, x: Node) -> Gradients:
        return (-upstream,)


@register_op
class Abs(Elementwise):
    takes, function = NUMBERS, np.abs

    def gradient(self, upstream: Node, result: Node, x: Node) -> Gradients:
        return (select(x < 0, -upstream, select(x > 0, upstream, 0)),)


@register_op
class Relu(Elementwise):
    """`maximum(x, 0)`, whose gradient is 0 at 0 and needs only the result to be kept."""

    takes = NUMBERS

    @staticmethod
    def function(x: np.ndarray) -> np.ndarray:
        return np.maximum(x, 0)

    def gradient(self, upstream: Node, result: Node, x: Node) -> Gradients:
        return (select(result > 0, upstream, 0),)

    def decompose(self, x: Node) -> Node:
        return select(x <= 0, 0, x)


@register_op
class Floor(Stepwise):
    function = np.floor


@register_op
class Ceil(Stepwise):
    function = np.ceil

    def decompose(self, x: Node) -> Node:
        return -Floor()(-x)


@register_op
class Round(Stepwise):
    """To the nearest whole number, and halves to the even one."""

    function = np.rint


@register_op
class Sqrt(Elementwise):
    function = np.sqrt

    def gradient(self, upstream: Node, result: Node, x: Node) -> Gradients:
        return (upstream * (0.5 / result),)


@register_op
class Exp(Elementwise):
    function = np.exp

    def gradient(self, upstream: Node, result: Node, x: Node) -> Gradients:
        return (upstream * result,)


@register_op
class Expm1(Elementwise):
    function = np.expm1

    def gradient(self, upstream: Node, result: Node, x: Node) -> Gradients:
        return (upstream * Exp()(x),)

    def decompose(self, x: Node) -> Node:
        # exp(x) - 1 = tanh(x / 2) * (exp(x) + 1), which cancels nothing near zero.
        return Tanh()(x * 0.5) * (Exp()(x) + 1)


@register_op
class Log(Elementwise):
    function = np.log

    def gradient(self, upstream: Node, result: Node, x: Node) -> Gradients:
        return (upstream / x,)


@register_op
class Log1p(Elementwise):
    function = np.log1p

    def gradient(self, upstream: Node, result: Node, x: Node) -> Gradients:
        return (upstream / (x + 1),)

    def decompose(self, x: Node) -> Node:
        # The ratio undoes the rounding of 1 + x.
        shifted = x + 1
        corrected = Log()(shifted) * select(x.equals(shifted - 1), 1, x / (shifted - 1))
        return select(shifted.equals(1), x, corrected)


@register_op
class Sin(Elementwise):
    function = np.sin

    def gradient(self, upstream: Node, result: Node, x: Node) -> Gradients:
        return (upstream * Cos()(x),)


@register_op
class Cos(Elementwise):
    function = np.cos

    def gradient(self, upstream: Node, result: Node, x: Node) -> Gradients:
        return (-(upstream * Sin()(x)),)


@register_op
class Tanh(Elementwise):
    function = np.tanh

    def gradient(self, upstream: Node, result: Node, x: Node) -> Gradients:
        # `1 - result ** 2` would keep a driver's last digit where it should have reached zero.
        wide = cast(x, "float32") if x.dtype in HALVES else x
        decay = Exp()(select(wide < 0, wide, -wide) * 2)
        return (upstream * cast(decay * 4 / ((1 + decay) * (1 + decay)), x.dtype),)


@register_op
class Sigmoid(Elementwise):
    @staticmethod
    def function(x: np.ndarray) -> np.ndarray:
        return 1 / (1 + np.exp(-x))

    def gradient(self, upstream: Node, result: Node, x: Node) -> Gradients:
        return (upstream * (result * (1 - result)),)

    def decompose(self, x: Node) -> Node:
        return 1 / (1 + Exp()(-x))


@register_op
class Erf(Elementwise):
    function = np.frompyfunc(math.erf, 1, 1)

    def gradient(self, upstream: Node, result: Node, x: Node) -> Gradients:
        return (upstream * (Exp()(-(x * x)) * (2 / math.sqrt(math.pi))),)


@register_op
class Not(Elementwise):
    takes, function = BITS, np.invert


@register_op
class And(Binary):
    takes, function = BITS, np.bitwise_and


@register_op
class Or(Binary):
    takes, function = BITS, np.bitwise_or


@register_op
class Xor(Binary):
    takes, function = BITS, np.bitwise_xor


@register_op
class ShiftLeft(Binary):
    """A count that is negative, or the dtype's width or more, shifts every bit out."""

    takes, function = INTEGERS, np.left_shift


@register_op
class ShiftRight(Binary):
    """As `ShiftLeft`. Signed integers keep their sign."""

    takes, function = INTEGERS, np.right_shift


class Comparison(Binary):
    takes = ORDERED

    def result_dtype(self, *inputs: Node) -> DType:
        self.require_dtype(self.takes, *inputs)
        return "bool"


@register_op
class Equal(Comparison):
    function = np.equal


@register_op
class NotEqual(Comparison):
    function = np.not_equal


@register_op
class Less(Comparison):
    function = np.less


@register_op
class LessEqual(Comparison):
    function = np.less_equal


@register_op
class Select(Elementwise):
    takes, arity, function = ALL, 3, staticmethod(np.where)

    def result_dtype(self, condition: Node, *choices: Node) -> DType:
        self.require_dtype(("bool",), condition)
        return self.require_dtype(ALL, *choices)

    def gradient(self, upstream: Node, result: Node, condition: Node, *_: Node) -> Gradients:
        return None, select(condition, upstream, 0), select(condition, 0, upstream)


@register_op
@dataclass(frozen=True)
class Cast(Elementwise):
    """See `gingham.core.dtypes.convert`."""

    dtype: DType
    takes = ALL

    def result_dtype(self, x: Node) -> DType:
        return self.dtype

    def reference(self, *arrays: np.ndarray) -> np.ndarray:
        return dtypes.convert(arrays[0], self.dtype)

    def gradient(self, upstream: Node, result: Node, x: Node) -> Gradients:
        return (cast(upstream, x.dtype),)


@register_op
@dataclass(frozen=True)
class Bitcast(Stepwise):
    """The same bits, read as another dtype of the same width."""

    dtype: DType
    takes = ALL[1:]

    def result_dtype(self, x: Node) -> DType:
        same_width = dtypes.itemsize(x.dtype) == dtypes.itemsize(self.dtype)
        if not same_width or "bool" in (x.dtype, self.dtype):
            raise DTypeError(f"The bits of {x.dtype} cannot be read as {self.dtype}.")
        return self.dtype

    def reference(self, *arrays: np.ndarray) -> np.ndarray:
        return arrays[0].view(dtypes.numpy_dtype(self.dtype))


@register_op
class StopGradient(Stepwise):
    takes = ALL

    def reference(self, *arrays: np.ndarray) -> np.ndarray:
        return arrays[0]

    def decompose(self, x: Node) -> Node:
        return x


def cast(x: Node, dtype: DType) -> Node:
    return x if x.dtype == dtype else Cast(dtype)(x)


def select(condition: Node, chosen: Node | float, otherwise: Node | float) -> Node:
    """`Select`, where one of the choices may be a Python number."""
    dtype = next(choice.dtype for choice in (chosen, otherwise) if isinstance(choice, Node))
    choices = [c if isinstance(c, Node) else constant(c, dtype) for c in (chosen, otherwise)]
    return Select()(condition, *choices)


def clamp(x: Node, low: float, high: float) -> Node:
    return Minimum()(Maximum()(x, constant(low, x.dtype)), constant(high, x.dtype))
