"""Apply a graph's calls to tensors, folding what follows from shapes and constants alone."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import MutableMapping, Sequence
from dataclasses import dataclass

from gingham.errors import DeviceError, OnnxError, ShapeError, TracingError
from gingham.onnx import functions
from gingham.onnx.operators import OPERATORS
from gingham.onnx.structure import Body, Call, Value
from gingham.ops.node import ORIGIN
from gingham.tensor import Tensor

# Shapes, axes and short ranges. Larger constants stay in the graph, where a mask or a fill costs no
# memory, and where work on weights is done once by the device.
_MOST_FOLDED = 64


class Scope:
    """The values of one graph, by name."""

    def __init__(self, values: MutableMapping[str, Value]) -> None:
        self.values = values

    def apply(self, call: Call) -> None:
        operands = [self.values[name] if name else None for name in call.inputs]
        token = ORIGIN.set(call.name)
        try:
            results = self._results(call, operands)
        except (OnnxError, DeviceError, TracingError):
            raise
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
            self.values[name] = _folded(result) if is_constant else result

    def _results(self, call: Call, operands: list[Value]) -> Sequence[Value]:
        if operator := OPERATORS.get(call.op):
            attributes = {
                name: Subgraph(value, self) if isinstance(value, Body) else value
                for name, value in call.attributes.items()
            }
            results = operator.convert(call, operands, attributes)
            if results is not NotImplemented:
                return results if isinstance(results, tuple) else (results,)
        body = functions.expand(call, operands)
        return Subgraph(body, Scope({}))(*operands)


def _folded(value: Value) -> Value:
    if not isinstance(value, Tensor) or value.traced_by or value.is_taped:
        return value
    return Tensor(value.computed()) if value.size <= _MOST_FOLDED else value


@dataclass(frozen=True)
class Subgraph:
    """A body, as a function that sees the values around it."""

    body: Body
    outer: Scope

    def __call__(self, *operands: Value) -> list[Value]:
        given = dict(zip([each.name for each in self.body.inputs], operands, strict=False))
        scope = Scope(ChainMap({**self.body.constants, **given}, self.outer.values))
        for call in self.body.calls:
            scope.apply(call)
        return [scope.values[each.name] for each in self.body.outputs]
