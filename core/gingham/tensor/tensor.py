"""The one tensor class, and how an op on tensors is run, put off or traced."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from gingham.core import dtypes, ops
from gingham.core.devices import current_device
from gingham.core.dtypes import DType
from gingham.core.extents import Extent, is_open
from gingham.core.feeds import to_array
from gingham.core.ops import Node, Op, Shape, Spec
from gingham.core.ops.graph import run_reference
from gingham.core.ops.node import constant
from gingham.errors import TracingError
from gingham.library.recognisers.recognition import recognized
from gingham.tensor import evaluation
from gingham.tensor.context import Tape, Tracer, context
from gingham.tensor.foreign import Foreign
from gingham.tensor.sizes import numbers_of
from gingham.tensor.storage import Storage, Stored

# Put-off work is run at these sizes, so that a Python loop cannot pile it up without bound.
_MOST_PENDING_OPS = 2048
_MOST_PENDING_BYTES = 2**28  # Of the inputs that it keeps alive.
# Eager scalars stay out of the graph, or each new value would compile it again. These few go in,
# since they simplify it.
_ROUND_NUMBERS = (0, 1, -1, 2, 3, 0.5)
_UNKNOWN = Op()  # Stands for an operand where only its spec matters.

_Method = Callable[..., "Tensor"]


class Tensor(Foreign):
    """An array whose value never changes. It may be computed, put off, or part of a trace."""

    __slots__ = ("__dict__", "__weakref__", "_node", "spec", "storage", "tape", "traced_by")
    __array_priority__ = 100  # So that `array * tensor` is a tensor.

    def __init__(
        self, source: Storage | Node, trace: Tracer | None = None, tape: Tape | None = None
    ) -> None:
        self.spec: Spec = source.spec
        self.storage = source if isinstance(source, Storage) else None
        self._node = source if isinstance(source, Node) else None
        self.traced_by = trace  # The innermost trace whose parameters the value depends on.
        self.tape = tape

    @property
    def shape(self) -> Shape:
        return self.spec.shape

    @property
    def dtype(self) -> DType:
        return self.spec.dtype

    @property
    def ndim(self) -> int:
        return len(self.spec.shape)

    @property
    def size(self) -> int:
        return self.spec.size

    @property
    def itemsize(self) -> int:
        return dtypes.itemsize(self.dtype)

    @property
    def nbytes(self) -> int:
        return self.spec.nbytes

    @property
    def device(self) -> str:
        """The name of the device that holds the values, or else of the one that ops run on."""
        resident = self.storage and self.storage.resident
        return (resident[0] if resident else current_device()).name

    @property
    def node(self) -> Node:
        if self.traced_by is not None and not self.traced_by.active:
            raise TracingError(
                f"This tensor, {self.spec}, was made inside a compiled function, loop or branch "
                "and is used after it. Return it from there, or assign it to a variable."
            )
        if self.storage is not None and self.spec.shape:
            _hold(self.storage)
        if (node := self._node) is not None:
            return node
        assert self.storage is not None
        host = self.storage.host
        if host is not None and not host.ndim and (context.trace or host.item() in _ROUND_NUMBERS):
            return ops.Constant(host.tobytes(), self.dtype)()
        node = self._node = Stored(self.storage)()
        return node

    @property
    def is_taped(self) -> bool:
        return self.tape is not None and self.tape.active

    def computed(self) -> Storage:
        """Return the values, running whatever was put off."""
        if self.storage is None:
            if self.traced_by is not None and self.node:
                raise TracingError(
                    f"The value of a tensor ({self.spec}) is needed, but it has none while a step "
                    "is being compiled. Use keras.ops functions on it, such as ops.where or "
                    "ops.cond for an `if`, or compile the model with run_eagerly=True. To look at "
                    "it, use gingham.print or gingham.callback."
                )
            if self.is_taped or context.trace is not None:
                (self.storage,) = evaluation.evaluate([self.node])
            else:
                flush(self)
        assert self.storage is not None
        return self.storage

    def numpy(self) -> np.ndarray:
        """Return the values in a new array."""
        return self.computed().to_numpy()

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        if copy:
            return np.asarray(self.numpy(), dtype)
        view = self.computed().array().view()
        view.flags.writeable = False
        return np.asarray(view, dtype)

    def __gingham_tensor__(self) -> Tensor:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return as_tensor, (self.numpy(), self.dtype)

    def item(self) -> Any:
        return self.computed().array().item()

    def tolist(self) -> Any:
        return self.computed().array().tolist()

    def astype(self, dtype: Any) -> Tensor:
        """Return the values as another dtype. `cast` is the same."""
        name = dtypes.promote(dtype) if dtype is int or dtype is float else dtypes.name_of(dtype)
        return self if name == self.dtype else apply(ops.Cast(name), self)

    cast = astype

    def __setitem__(self, key: Any, value: Any) -> None:
        raise TypeError(
            "A tensor's values never change. Make a new one with keras.ops.where, slice_update or "
            "scatter_update, or change a copy from tensor.numpy()."
        )

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("A scalar tensor has no length.")
        return self.shape[0]

    def __iter__(self) -> Iterator[Tensor]:
        return map(self.__getitem__, range(len(self)))

    def __bool__(self) -> bool:
        return bool(self.computed().array())

    def __int__(self) -> int:
        return int(self.item())

    def __float__(self) -> float:
        return float(self.item())

    def __index__(self) -> int:
        if self.shape or not dtypes.is_integer(self.dtype):
            raise TypeError(f"Only an integer scalar can be an index, but this is {self.spec}.")
        return operator.index(self.item())

    def __extent__(self) -> int:
        """As `__index__`, but a number that follows from open extents stays open."""
        is_index = not self.shape and dtypes.is_integer(self.dtype)
        numbers = open_numbers(self) if is_index else None
        return operator.index(self) if numbers is None else numbers.item()

    def __format__(self, specification: str) -> str:
        return format(self.item(), specification) if specification else str(self)

    def __str__(self) -> str:
        if self.traced_by:
            return f"{self!r} [has no values yet: gingham.print shows them on each run]"
        return str(self.computed().array())

    def __repr__(self) -> str:
        values = (
            "traced" if self.traced_by else np.array2string(self.computed().array(), prefix=" " * 7)
        )
        return f"Tensor({values}, shape={self.shape}, dtype={self.dtype})"

    def __hash__(self) -> int:
        return id(self)

    # The module `methods` defines NumPy's methods and operators, with functions that need this
    # class. These are the ones that typed code here uses.
    T: Tensor
    reshape: _Method
    transpose: _Method
    swapaxes: _Method
    squeeze: _Method
    flatten: _Method
    sum: _Method
    prod: _Method
    mean: _Method
    max: _Method
    min: _Method
    any: _Method
    all: _Method
    __getitem__: _Method
    __neg__: _Method
    __abs__: _Method
    __invert__: _Method
    __add__: _Method
    __radd__: _Method
    __sub__: _Method
    __rsub__: _Method
    __mul__: _Method
    __rmul__: _Method
    __truediv__: _Method
    __rtruediv__: _Method
    __floordiv__: _Method
    __mod__: _Method
    __pow__: _Method
    __rpow__: _Method
    __matmul__: _Method
    __and__: _Method
    __rand__: _Method
    __or__: _Method
    __xor__: _Method
    __lshift__: _Method
    __rshift__: _Method
    __lt__: _Method
    __gt__: _Method
    __le__: _Method
    __ge__: _Method
    __eq__: Callable[..., Any]
    __ne__: Callable[..., Any]


def as_tensor(value: Any, dtype: DType | None = None) -> Tensor:
    """Return a tensor, a variable's value, or a checked copy of any array-like."""
    if hasattr(value, "__gingham_tensor__"):
        tensor = value.__gingham_tensor__()
        return tensor if dtype is None or dtype == tensor.dtype else tensor.astype(dtype)
    if context.has_open_extents and (sizes := _of_open_sizes(value, dtype)) is not None:
        return sizes
    return Tensor(Storage.of_array(np.array(to_array(value, dtype), order="C")))


def _of_open_sizes(value: Any, dtype: DType | None) -> Tensor | None:
    """Return numbers as a tensor if some are open extents, which have no one value."""
    cells = np.array(value if getattr(value, "dtype", np.dtype(object)) == "O" else (), object)
    if not is_open(cells.flat):
        return None
    dtype = dtype or dtypes.promote(*[cell.__class__ for cell in cells.flat])
    if not cells.ndim:
        return scalar(cells.item(), dtype)
    parts = [scalar(cell, dtype).reshape(1) for cell in cells.flat]
    return apply(ops.Concatenate(0), *parts).reshape(cells.shape)


def open_numbers(x: Tensor) -> np.ndarray | None:
    """Return a small tensor's values, as objects, if they follow from open extents alone."""
    may_be_open = context.has_open_extents and not (x.storage or x.traced_by)
    return numbers_of(x.node) if may_be_open else None


def scalar(value: float, dtype: DType) -> Tensor:
    """Return a number as a tensor, cast as `astype` would cast it."""
    if type(value) is Extent:
        if is_open([value]):
            return Tensor(constant(value, dtype))
        value = value.example
    return Tensor(Storage(Spec((), dtype), dtypes.convert(np.asarray(value), dtype)))


def apply(op: Op, *operands: Tensor) -> Any:
    """Return the tensor, or the list of tensors, that `op` gives. Bad operands raise at once."""
    if context.trace is None and (values := _host_arrays(operands)) is not None:
        node = op(*[Node(_UNKNOWN, (), operand.spec) for operand in operands])
        is_free = isinstance(op, ops.Reshape | ops.Slice)
        if (is_free or op.work(node) <= evaluation.SMALL_OP) and not evaluation.compile_all():
            value = run_reference(node, values)
            if node.has_several_results:
                return [Tensor(Storage.of_array(part)) for part in value]
            return Tensor(Storage(node.spec, value))
    node = recognized(op(*[operand.node for operand in operands]))
    results = _record(node.results(), operands)
    return results if node.has_several_results else results[0]


def build(function: Callable[..., Node], *operands: Tensor) -> Tensor:
    """Apply a function of nodes, such as those of `gingham.core.ops.views`, to tensors."""
    return _record([function(*[operand.node for operand in operands])], operands)[0]


def _host_arrays(operands: Sequence[Tensor]) -> list[np.ndarray] | None:
    values = []
    for operand in operands:
        storage = operand.storage
        if storage is None or storage.host is None or operand.is_taped:
            return None
        values.append(storage.host)
    return values


def _hold(storage: Storage) -> None:
    """Count memory that work may now keep alive. A slice on the host holds its whole array."""
    base = getattr(storage.host, "base", None)
    whole = base if isinstance(base, np.ndarray) else storage
    if context.pending_inputs.get(id(whole)) is not whole:
        context.pending_inputs[id(whole)] = whole
        context.pending_bytes += whole.spec.nbytes if isinstance(whole, Storage) else whole.nbytes


def _record(nodes: Sequence[Node], operands: Sequence[Tensor]) -> list[Tensor]:
    trace, tape = None, None
    for operand in operands:
        if operand.traced_by is not None and (
            trace is None or operand.traced_by.depth > trace.depth
        ):
            trace = operand.traced_by
        if operand.is_taped:
            tape = operand.tape
    return adopt(nodes, trace, tape)


def adopt(nodes: Sequence[Node], trace: Tracer | None, tape: Tape | None) -> list[Tensor]:
    """Return tensors for nodes. Eager ones join the work that is put off."""
    tensors = [Tensor(node, trace, tape) for node in nodes]
    if context.trace is not None:
        context.trace.root.count_op()
    elif trace is None and tape is None:
        for tensor in tensors:
            context.pending[id(tensor)] = tensor
        context.pending_ops += 1
        if context.pending_ops > _MOST_PENDING_OPS or context.pending_bytes > _MOST_PENDING_BYTES:
            flush(*tensors)
    return tensors


def flush(*needed: Tensor) -> None:
    """Compute `needed`, and with them all that this thread has put off and still holds.

    Doing them together keeps shared work, such as a backward pass, from running once for each.
    """
    others = list(context.pending.values())
    context.pending.clear()
    context.pending_inputs.clear()
    context.pending_ops = context.pending_bytes = 0
    try:
        _compute([*others, *needed])
    except Exception:
        # The fault may be another tensor's, which will raise again when its own value is needed.
        if all(any(other is tensor for tensor in needed) for other in others):
            raise
        _compute(needed)


def _compute(tensors: Sequence[Tensor]) -> None:
    missing = list({id(tensor): tensor for tensor in tensors if tensor.storage is None}.values())
    if missing:
        storages = evaluation.evaluate([tensor.node for tensor in missing])
        for tensor, storage in zip(missing, storages, strict=True):
            tensor.storage = storage
            tensor._node = None
