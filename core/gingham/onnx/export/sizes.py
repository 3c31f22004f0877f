"""The nodes that compute a formula in the file, from the shapes of its tensors."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

import numpy as np

from gingham.core.dtypes import DType
from gingham.core.extents import formula_of
from gingham.core.extents.formulas import ROUNDINGS, Formula, Number, is_float, least
from gingham.core.ops import Graph
from gingham.core.ops.node import constant
from gingham.onnx.export.builder import Builder, Fixed, Symbol, element_type, integers
from gingham.onnx.export.guards import Guard, Recording


class Sizes:
    """Those in reach of one graph's nodes. Each is a vector of one int64 or float64."""

    def __init__(self, builder: Builder, write: Callable[[Graph], Symbol], outer: Sizes | None):
        self._builder, self._add, self._write = builder, builder.add, write
        self._places: dict[Formula, tuple[str, int]] = dict(outer._places) if outer else {}
        self._made: dict[Formula, Symbol] = dict(outer._made) if outer else {}

    def note(self, name: str, shape: Sequence[Any]) -> None:
        for axis, extent in enumerate(map(formula_of, shape)):
            if type(extent) is Formula:
                self._places.setdefault(extent, (name, axis))

    def vector(self, entries: Sequence[Any]) -> Symbol:
        formulas = list(map(formula_of, entries))
        if not any(type(each) is Formula for each in formulas):
            return integers(formulas)
        parts = list(map(self._emit, formulas))
        return parts[0] if len(parts) == 1 else self._add("Concat", *parts, axis=0)

    def scalar(self, formula: Number, dtype: DType) -> Symbol:
        if type(formula) is not Formula:
            return Fixed(np.array(formula, dtype))
        return self._cast(self._add("Squeeze", self._emit(formula)), dtype)

    def holds(self, guard: Guard) -> Symbol:
        zero = self._emit(0.0 if guard.formula.is_float else 0)
        truth = self._add("Squeeze", self._add(guard.relation, self._emit(guard.formula), zero))
        return truth if guard.answer else self._add("Not", truth)

    def _cast(self, x: Symbol, dtype: DType) -> Symbol:
        return self._add("Cast", x, to=element_type(dtype))

    def _emit(self, x: Number) -> Symbol:
        if type(x) is not Formula:
            return Fixed(np.array([x], "float64" if is_float(x) else "int64"))
        if x not in self._made:
            self._made[x] = self._nodes(x)
        return self._made[x]

    def _nodes(self, x: Formula) -> Symbol:
        add = self._add
        if x in self._places:
            name, axis = self._places[x]
            return add("Gather", add("Shape", name), integers([axis]))
        if x.op == "call":  # One op of a tensor that is worked out from sizes.
            _, op, given, *numbers = x.operands
            extents = [Recording(()).extent(n, 1) if type(n) is Formula else n for n in numbers]
            result = op(*map(constant, extents, given))
            value = add("Reshape", self._write(Graph((), [result])), integers([1]))
            return self._cast(value, "float64" if x.is_float else "int64")
        if x.op == "sum":
            terms = [[*atoms, *[n] * (n != 1 or not atoms)] for n, atoms in x.operands]
            products = [reduce(partial(add, "Mul"), map(self._emit, each)) for each in terms]
            return reduce(partial(add, "Add"), products)
        operands = list(map(self._emit, x.operands))
        if x.op == "FloorDiv":  # Div rounds toward zero, and Mod has the sign that Python's has.
            if min(map(least, x.operands)) < 0:
                operands[0] = add("Sub", operands[0], add("Mod", *operands))
            return add("Div", *operands)
        if x.op in ROUNDINGS:
            return self._cast(add(x.op, *operands), "int64")
        if x.is_float:
            pairs = zip(operands, x.operands, strict=True)
            operands = [made if is_float(n) else self._cast(made, "float64") for made, n in pairs]
        return operands[0] if x.op == "Float" else add(x.op, *operands)
