"""The size of an open axis, as Python sees it: a number that carries its formula."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from gingham.core import dtypes, ops
from gingham.core.dtypes import DType
from gingham.core.ops import Graph, Node, Spec
from gingham.core.ops.graph import run_reference
from gingham.onnx.export import formulas
from gingham.onnx.export.formulas import Formula, Number, applied, greatest, least, subtract
from gingham.onnx.export.guards import RECORDING, RELATIONS
from gingham.tensor import Tensor
from gingham.tensor.storage import Stored


def formula_of(x: Any) -> Number:
    return x.formula if type(x) is Extent else x.item() if isinstance(x, np.generic) else x + 0


def example_of(x: Any) -> Any:
    return x.example if type(x) is Extent else formula_of(x)


def is_open(*groups: Iterable[Any]) -> bool:
    return any(type(each) is Extent for group in groups for each in group)


def may_be_zero(extent: Any) -> bool:
    return least(formula_of(extent)) < 1


def _is_number(x: Any) -> bool:
    return isinstance(x, int | float | np.integer | np.floating)


def computed(symbolic: Callable[..., Number], plain: Callable[..., Any], *operands: Any) -> Any:
    if not all(map(_is_number, operands)):
        return NotImplemented
    example, formula = plain(*map(example_of, operands)), symbolic(*map(formula_of, operands))
    return Extent(formula, example) if type(formula) is Formula else example


def _method(symbolic: Callable[..., Number], plain: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *operands: computed(symbolic, plain, *operands)


def _both_ways(symbolic: Callable[..., Number], plain: Callable[..., Any]) -> tuple[Any, Any]:
    return _method(symbolic, plain), lambda self, other: computed(symbolic, plain, other, self)


def _function(op: str) -> Callable[..., Any]:
    return _method(partial(applied, op), formulas.FUNCTIONS[op])


def _power(base: Number, exponent: Number) -> Number:
    if formulas.is_float(base) or formulas.is_float(exponent) or least(exponent) < 0:
        return applied("Pow", base, exponent)
    if type(exponent) is Formula:
        return applied("Round", applied("Pow", base, exponent))
    return formulas.multiply(base, _power(base, exponent - 1)) if exponent else 1


def _compared(a: Any, b: Any, relation: str) -> Any:
    if not (_is_number(a) and _is_number(b)):
        return NotImplemented
    plain = RELATIONS[relation]
    answer, gap = plain(example_of(a), example_of(b)), subtract(formula_of(a), formula_of(b))
    if formula_of(a) == formula_of(b) or type(gap) is not Formula:  # Whatever their examples.
        return plain(0 if type(gap) is Formula else gap, 0)
    if not math.isfinite(example_of(a) - example_of(b)):
        return answer
    if relation == "Greater" and not gap.is_float:
        gap, relation = subtract(gap, 1), "GreaterOrEqual"
    if greatest(gap) < 0 or (least(gap) >= 0 if relation == "GreaterOrEqual" else least(gap) > 0):
        return answer
    if (recording := RECORDING.get()) is None:  # So that no cache takes it for its example.
        return answer and relation != "Equal"
    return recording.ask(gap, relation, answer)


def _pinning(convert: Callable[[Any], Any]) -> Callable[..., Any]:
    def method(self: Extent) -> Any:
        if (recording := RECORDING.get()) is not None:
            recording.pin(self.formula, self.example, convert)
        return convert(self.example)

    return method


class Extent:
    """It passes for an int or a float, but is no subclass: native code would read that unseen."""

    __slots__ = ("example", "formula")

    def __init__(self, formula: Formula, example: Any) -> None:
        self.formula, self.example = formula, example

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self.example)

    def as_node(self, dtype: DType) -> Node:
        return Size(self.formula, dtype, self.example)()

    def __repr__(self) -> str:
        return repr(self.example)

    def __format__(self, specification: str) -> str:
        return format(self.example, specification)

    def __deepcopy__(self, _: Any = None) -> Extent:
        return self

    def __eq__(self, other: object) -> Any:
        return _compared(self, other, "Equal")

    def __hash__(self) -> int:
        recording = RECORDING.get()
        return hash(self.example) if recording is None else recording.hashed(self)

    def __bool__(self) -> bool:
        return not _compared(self, 0, "Equal")

    def __gt__(self, other: Any) -> Any:
        return _compared(self, other, "Greater")

    def __lt__(self, other: Any) -> Any:
        return _compared(other, self, "Greater")

    def __ge__(self, other: Any) -> Any:
        return _compared(self, other, "GreaterOrEqual")

    def __le__(self, other: Any) -> Any:
        return _compared(other, self, "GreaterOrEqual")

    def __neg__(self) -> Any:
        return -1 * self

    def __abs__(self) -> Any:
        return larger(self, -self)

    def __divmod__(self, other: Any) -> tuple[Any, Any]:
        return self // other, self % other

    def __round__(self, digits: int | None = None) -> Any:
        return self.rint() if digits is None else round(float(self), digits)

    def astype(self, dtype: Any) -> Any:
        return self.as_float() if np.dtype(dtype).kind == "f" else math.trunc(self)

    __copy__ = __pos__ = item = __deepcopy__
    __index__, __int__, __float__ = map(_pinning, (operator.index, int, float))
    __add__, __radd__ = _both_ways(formulas.add, operator.add)
    __sub__, __rsub__ = _both_ways(subtract, operator.sub)
    __mul__, __rmul__ = _both_ways(formulas.multiply, operator.mul)
    __floordiv__, __rfloordiv__ = _both_ways(formulas.floor_divide, operator.floordiv)
    __mod__, __rmod__ = _both_ways(formulas.modulo, operator.mod)
    __truediv__, __rtruediv__ = _both_ways(partial(applied, "Div"), operator.truediv)
    __pow__, __rpow__ = _both_ways(_power, operator.pow)
    __trunc__ = _method(formulas.truncate, math.trunc)
    __floor__, __ceil__, as_float = map(_function, ("Floor", "Ceil", "Float"))
    rint, sqrt, log, exp = map(_function, ("Round", "Sqrt", "Log", "Exp"))  # NumPy calls these.


larger, smaller = _method(formulas.maximum, max), _method(formulas.minimum, min)


@dataclass(frozen=True)
class Size(ops.Op):
    """A formula's value, as a scalar."""

    formula: Formula
    dtype: DType
    example: Any = field(compare=False, repr=False)

    def infer(self) -> Spec:
        return Spec((), self.dtype)

    def reference(self) -> np.ndarray:
        value = Extent(self.formula, self.example)
        return np.asarray(float(value) if self.formula.is_float else int(value))


class Scalar:
    """The graph of a tensor that is worked out from sizes, and then used as a number."""

    def __init__(self, node: Node) -> None:
        self.graph = Graph((), [node])

    def __repr__(self) -> str:
        numbers = {node: number for number, node in enumerate(self.graph.nodes)}
        return repr([(node.op, *map(numbers.get, node.inputs)) for node in numbers])

    def value(self, of: Callable[[Formula], Any]) -> Any:
        def compute(node: Node, arrays: list[np.ndarray]) -> Any:
            if isinstance(node.op, Size):
                return dtypes.convert(np.asarray(of(node.op.formula)), node.dtype)
            is_stored = isinstance(node.op, Stored)
            return node.op.storage.array() if is_stored else run_reference(node, arrays)

        return self.graph.evaluate((), compute)[0].item() + 0


def as_number(x: Any) -> Any:
    """Return a tensor of one element as an `Extent` if it follows from sizes, or else `x`."""
    recording = RECORDING.get()
    if recording is None or type(x) is not Tensor or x.storage or x.traced_by:
        return x
    nodes = (scalar := Scalar(x.node)).graph.nodes
    if is_open(*[node.shape for node in nodes]) or x.size != 1:
        return x
    if not any(isinstance(node.op, Size) for node in nodes):
        return x
    formula = Formula("tensor", (scalar,), dtypes.is_float(x.dtype))
    if len(nodes) == 1 and x.dtype in ("int32", "int64") and not nodes[0].op.formula.is_float:
        formula = nodes[0].op.formula
    return Extent(formula, formulas.value_of(formula, recording.sizes, {}))
