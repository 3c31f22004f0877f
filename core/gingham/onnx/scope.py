"""Apply a graph's calls to tensors, folding what follows from shapes and constants alone."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Hashable, MutableMapping, Sequence
from dataclasses import dataclass
from typing import TypeGuard

from gingham.core.extents import is_open
from gingham.core.ops.node import ORIGIN
from gingham.errors import (
    DeviceError,
    LimitError,
    OnnxError,
    OutOfRangeError,
    ShapeError,
    TracingError,
)
from gingham.numerics.arguments import widened
from gingham.onnx import functions
from gingham.onnx.elements import of_numbers
from gingham.onnx.limits import Effort, TooLarge, require_size
from gingham.onnx.operators import operator_for
from gingham.onnx.operators.integers import Quantized
from gingham.onnx.structure import Body, Call, Value
from gingham.tensor import Tensor
from gingham.tensor.sizes import MOST_NUMBERS
from gingham.tensor.tensor import open_numbers

# From one of these ops to the next, float16 values stay in float32, as on ONNX Runtime's CPU.
# Exporters write softmax and norms out in them, where a rounded sum loses a small result.
_FORMULA_OPS = frozenset(
    {"Abs", "Add", "Div", "Erf", "Exp", "Log", "Mul", "Neg", "Pow", "Reciprocal", "ReduceMax"}
    | {"ReduceMean", "ReduceSum", "ReduceSumSquare", "Sigmoid", "Sqrt", "Sub", "Tanh"}
)


class Scope:
    """The values of one graph, by name."""

    def __init__(self, values: MutableMapping[str, Value], effort: Effort | None = None) -> None:
        self.values, self.effort = values, effort or Effort()
        self._unrounded: dict[str, Tensor] = {}

    def apply(self, call: Call) -> None:
        operands = [self.values[name] if name else None for name in call.inputs]
        compute = self._half_formula if self._is_half_formula(call, operands) else self._results
        token = ORIGIN.set(call.name)
        try:
            results = compute(call, operands)
            for result in results:
                if isinstance(result, Tensor):
                    require_size(result.shape)
        except (OnnxError, DeviceError, OutOfRangeError, TracingError):
            raise
        except LimitError as error:
            raise TooLarge(f"In {call}: {error}") from None
        except (ValueError, TypeError, LookupError, ArithmeticError, AttributeError) as error:
            specs = ", ".join(str(x.spec) for x in operands if isinstance(x, Tensor))
            kind = ShapeError if isinstance(error, ShapeError) else OnnxError
            raise kind(f"In {call}, given {specs}: {error}") from error
        finally:
            ORIGIN.reset(token)
        if any(call.outputs[len(results) :]):
            raise OnnxError(f"gingham gives only {len(results)} of the outputs of {call}.")
        is_constant = all(x.storage is not None for x in operands if isinstance(x, Tensor))
        for name, result in zip(call.outputs, results, strict=False):
            self.values[name] = _folded(result) if is_constant else _sizes_folded(result)

    def _is_half_formula(self, call: Call, operands: list[Value]) -> bool:
        goes_on = call.op == "Softmax" and call.inputs[0] in self._unrounded
        return goes_on or (call.op in _FORMULA_OPS and _is_half(operands[0]))

    def _half_formula(self, call: Call, operands: list[Value]) -> Sequence[Value]:
        wide = [
            self._unrounded.get(name, _folded(widened(x))) if _is_half(x) else x
            for name, x in zip(call.inputs, operands, strict=True)
        ]
        (result,) = self._results(call, wide)
        assert isinstance(result, Tensor)
        self._unrounded[call.outputs[0]] = result
        return [result.astype("float16")]

    def _results(self, call: Call, operands: list[Value]) -> Sequence[Value]:
        if operator := operator_for(call.op):
            attributes = {
                name: Subgraph(value, self, call) if isinstance(value, Body) else value
                for name, value in call.attributes.items()
            }
            results = operator.convert(call, operands, attributes)
            if results is not NotImplemented:
                return results if isinstance(results, tuple) else (results,)
        inner = Scope(ChainMap({}, self.values), self.effort)
        definition = functions.expand(call, operands)
        self.effort.define(len(definition))
        for each in definition:
            inner.apply(each)
        return [inner.values.get(name) for name in call.outputs]


def _is_half(value: Value) -> TypeGuard[Tensor]:
    return isinstance(value, Tensor) and value.dtype == "float16"


def _folded(value: Value) -> Value:
    """Larger constants stay in the graph, where a mask costs no memory and weights are hoisted."""
    if not isinstance(value, Tensor) or value.traced_by or value.is_taped:
        return value
    if is_open(value.shape) or value.size > MOST_NUMBERS or Quantized.behind(value):
        return value
    return Tensor(value.computed())


def _sizes_folded(value: Value) -> Value:
    numbers = open_numbers(value) if isinstance(value, Tensor) else None
    if numbers is None or not isinstance(value, Tensor):
        return value
    return of_numbers(numbers.ravel().tolist(), value.spec)


@dataclass(frozen=True)
class Subgraph:
    """A body, as a function that sees the values around it."""

    body: Body
    outer: Scope
    call: Call

    def signature(self, *operands: Value) -> list[Hashable]:
        """Return the types of the operands and of what the body captures, and which are known."""
        given = [*operands, *[self.outer.values[name] for name in self.body.captured]]
        return [(x.spec, x.traced_by is None) if isinstance(x, Tensor) else None for x in given]

    def __call__(self, *operands: Value) -> list[Value]:
        self.outer.effort.spend(self.body, len(self.body.calls), str(self.call))
        given = dict(zip([each.name for each in self.body.inputs], operands, strict=False))
        scope = Scope(
            ChainMap({**self.body.constants, **given}, self.outer.values), self.outer.effort
        )
        for call in self.body.calls:
            scope.apply(call)
        return [scope.values[each.name] for each in self.body.outputs]
