"""Bind a parsed formula to tensors: settle its extents and its dtype, and apply `Aggregate`."""

from __future__ import annotations

import numbers
import reprlib
from typing import Any

from gingham.core import dtypes, ops
from gingham.core.dtypes import DType
from gingham.core.extents import as_index
from gingham.core.ops import Graph, Spec
from gingham.core.ops.reductions import Combiner, accumulator
from gingham.errors import FormulaError
from gingham.formulas.aggregate import Aggregate
from gingham.formulas.functions import PRODUCTS, SUMS, UNFUSED_SUM, Function
from gingham.formulas.parsing import LARGEST_INTEGER, Access, mistake, parse
from gingham.formulas.subscripts import Subscript
from gingham.numerics.weights import is_weight
from gingham.support.lru import LruCache
from gingham.tensor import Tensor, apply, as_tensor, scalar, untraced
from gingham.tensor.widths import in_operands_width
from gingham.transforms import Trace

_KINDS: dict[str, Combiner] = {"+=": "sum", "*=": "prod", "max=": "max", "min=": "min", "=": "sum"}
_MOST_SIGNATURES = 16  # Of dtypes alone, of which a program uses few.

_Key = tuple[str, tuple[Subscript, ...]]


class Formula:
    """What `formula` returns."""

    def __init__(self, text: str) -> None:
        self.text = text
        self._statement = statement = parse(text)
        self._reads = list(dict.fromkeys(map(self._key, statement.accesses)))
        self._tensors = {
            access.name.text: access
            for access in reversed(statement.accesses)
            if access.name.text not in statement.indices
        }
        self._terms: LruCache[Graph] = LruCache(_MOST_SIGNATURES)

    def __repr__(self) -> str:
        return f"gingham.formula({self.text!r})"

    def __reduce__(self) -> tuple[Any, ...]:
        return formula, (self.text,)

    @in_operands_width
    def __call__(self, /, *unnamed: Any, **given: Any) -> Tensor:
        statement = self._statement
        self._check_names(unnamed, given)
        values = {name: self._value(access, given) for name, access in self._tensors.items()}
        extents = {index: self._extent(index, values, given) for index in statement.indices}
        dtype = self._dtype(
            [x.dtype if isinstance(x, Tensor) else type(x) for x in values.values()]
        )
        operands = [
            apply(ops.Iota(extents[name]))
            if name in extents
            else as_tensor(values[name], getattr(values[name], "dtype", accumulator(dtype)))
            for name, _ in self._reads
        ]
        signature = dtype, *[operand.dtype for operand in operands]
        term = self._terms.get(signature, lambda: self._term(*signature))
        subscripts = tuple([subscripts for _, subscripts in self._reads])
        kind = _KINDS[statement.aggregation]
        # Asking walks the tensor's history, so ask only of what could be a convolution's filter.
        are_weights = [
            kind == "sum" and all(each.lone_index for each in own) and is_weight(given.get(name))
            for name, own in self._reads
        ]
        op = Aggregate(
            kind, tuple(extents.items()), statement.kept, term, subscripts, (*are_weights,)
        )
        return apply(op, *operands).astype(dtype)

    def _key(self, access: Access) -> _Key:
        """An index that is used as a number reads the vector 0, 1, 2, ..."""
        name = access.name.text
        return name, (Subscript.of(name),) if name in self._statement.indices else access.subscripts

    def _check_names(self, unnamed: tuple[Any, ...], given: dict[str, Any]) -> None:
        tensors, indices = sorted(self._tensors), list(self._statement.indices)
        if unnamed:
            example = ", ".join(f"{name}=..." for name in tensors)
            raise FormulaError(f"A formula takes its tensors by name, as in f({example}).")
        for name in given:
            if name not in tensors and name not in indices:
                raise FormulaError(
                    f"{self!r} has no tensor or index named {name!r}. It reads "
                    f"{', '.join(tensors) or 'nothing'}, and has the indices {', '.join(indices)}."
                )

    def _value(self, access: Access, given: dict[str, Any]) -> Any:
        """Return a tensor, or a Python number, which takes the dtype of the others."""
        name, rank = access.name.text, len(access.subscripts)
        if type(given.get(name)).__name__ == "KerasTensor":
            cause = f"{name} is symbolic. Call the formula in the `call` of a layer of your own."
            raise mistake(self.text, access.name.at, cause)
        if given.get(name) is None:
            raise mistake(self.text, access.name.at, f"{name} is missing: pass it as {name}=...")
        value = given[name] if type(given[name]) in (int, float) else as_tensor(given[name])
        if len(shape := getattr(value, "shape", ())) != rank:
            cause = f"{name} has {rank} subscript(s), but its shape is {shape}."
            raise mistake(self.text, access.name.at, cause)
        return value

    def _extent(self, index: str, values: dict[str, Any], given: dict[str, Any]) -> int:
        """Return what the call gives, or else the length of the axes that the index runs alone."""
        first = self._statement.indices[index]
        if index in given:
            extent = given[index]
            if isinstance(extent, Tensor) and not extent.shape:
                extent = extent.item()
            is_whole = isinstance(extent, numbers.Integral) and not isinstance(extent, bool)
            if not is_whole or not 0 <= extent <= LARGEST_INTEGER:
                raise mistake(
                    self.text,
                    first,
                    f"{index} is an index, so {index}= takes its extent, a whole number from 0 to "
                    f"{LARGEST_INTEGER:,}, but got {reprlib.repr(extent)}.",
                )
            return as_index(extent)
        axes = [
            (values[access.name.text].shape[axis], f"axis {axis} of {access.name.text}", at)
            for access in self._statement.accesses
            for axis, at in enumerate(access.places)
            if access.subscripts[axis].lone_index == index
        ]
        if not axes:
            cause = f"No shape settles the extent of {index}: pass it as {index}=..."
            raise mistake(self.text, first, cause)
        for extent, where, at in axes:
            if extent != axes[0][0]:
                raise mistake(
                    self.text,
                    at,
                    f"{index} runs over {axes[0][0]} values in {axes[0][1]}, but over {extent} in "
                    f"{where}. If that is meant, pass its extent as {index}=...",
                )
        return axes[0][0]

    def _dtype(self, kinds: list[Any]) -> DType:
        """Promote all operands at once. Small integers are widened, unless they are only moved."""
        steps = self._statement.steps
        kinds += [type(step) for step in steps if isinstance(step, int | float)]
        kinds += [float for step in steps if isinstance(step, Function) and step.needs_floats]
        kinds += [int for name, _ in self._reads if name not in self._tensors]
        dtype = dtypes.promote(*kinds)
        is_small = not dtypes.is_float(dtype) and dtypes.itemsize(dtype) < 4
        computes = len(steps) > 1 or self._statement.aggregation in ("+=", "*=")
        return "int32" if is_small and computes else dtype

    def _term(self, dtype: DType, *read_dtypes: DType) -> Graph:
        """Half floats are computed in float32, but for a product of two, which `Dot` sums so."""
        steps = self._statement.steps
        is_product = (self._statement.aggregation, len(steps)) == ("+=", 3) and all(
            step is PRODUCTS["*"] or (isinstance(step, Access) and step.subscripts)
            for step in steps
        )
        dtype = dtype if is_product else accumulator(dtype)
        if _KINDS[self._statement.aggregation] != "sum":
            # The gradient computes the terms again to find the extremes, and needs the same bits.
            steps = tuple([UNFUSED_SUM if step is SUMS["+"] else step for step in steps])
        with untraced(), Trace().running() as trace:
            inputs = [trace.placeholder(Spec((), each)) for each in read_dtypes]
            reads = {key: x.astype(dtype) for key, x in zip(self._reads, inputs, strict=True)}
            stack: list[Tensor] = []
            for step in steps:
                if isinstance(step, Access):
                    stack.append(reads[self._key(step)])
                elif isinstance(step, Function):
                    stack[-step.arity :] = [step.compute(*stack[-step.arity :]).astype(dtype)]
                else:
                    stack.append(scalar(step, dtype))
            return Graph([x.node for x in inputs], [stack[0].node])


def formula(text: str) -> Formula:
    """Return the op that one line of index notation describes, with its gradient.

        convolve = formula("y[n, i] += x[n, 2*i + k - 1] * w[k]")
        y = convolve(x=x, w=w, i=6)

    Call it with tensors by name, and with the extent of each index that no shape settles. `+=`,
    `*=`, `max=` and `min=` combine the terms along the indices that are not on the left. A term
    that reads outside a tensor is left out. The text is parsed, and never run as Python.
    """
    return Formula(text)
