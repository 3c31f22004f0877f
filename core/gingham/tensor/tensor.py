"""The one tensor class, and how an op on tensors is run, put off or traced."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from gingham import dtypes, ops
from gingham.devices import current_device
from gingham.dtypes import DType
from gingham.errors import TracingError
from gingham.feeds import to_array
from gingham.ops import Node, Op, Shape, Spec
from gingham.ops.composites.recognition import recognized
from gingham.ops.graph import run_reference
from gingham.tensor import evaluation
from gingham.tensor.context import Tape, context
from gingham.tensor.foreign import Foreign
from gingham.tensor.storage import Storage, Stored

if TYPE_CHECKING:
    from gingham.tensor.tracing import Trace

# Put-off work is run at these sizes, so that a Python loop cannot pile it up without bound.
_MOST_PENDING_OPS = 2048
_MOST_PENDING_BYTES = 2**30
# Eager scalars stay out of the graph, or each new value would compile it again. These few go in,
# since they simplify it.
_ROUND_NUMBERS = (0, 1, -1, 2, 3, 0.5)
_UNKNOWN = Op()  # Stands for an operand where only its spec matters.
_OPERANDS = (np.ndarray, np.generic, int, float, list, tuple)


def _operator(name: str, reflected: bool = False) -> Callable[[Tensor, Any], Tensor]:
    def apply_operator(self: Tensor, other: Any) -> Tensor:
        if not (isinstance(other, _OPERANDS) or hasattr(other, "__gingham_tensor__")):
            return NotImplemented
        function = getattr(arithmetic, name)
        return function(other, self) if reflected else function(self, other)

    return apply_operator


def _listed(arguments: tuple[Any, ...]) -> Any:
    """Return the numbers that were passed one by one, or as one sequence or array."""
    nested = len(arguments) == 1 and np.ndim(arguments[0])
    return arguments[0] if nested else arguments


def _reduction(name: str) -> Callable[..., Tensor]:
    def method(self: Tensor, axis: Any = None, keepdims: bool = False, **numpy_extras: Any) -> Any:
        if numpy_extras:  # NumPy's own functions call these methods with `out` or `dtype`.
            return getattr(self.numpy(), name)(axis=axis, keepdims=keepdims, **numpy_extras)
        return arithmetic.reduce(name, self, axis, keepdims)

    return method


def _method(name: str) -> Callable[..., Any]:
    def method(self: Tensor, *args: Any, **kwargs: Any) -> Any:
        return getattr(arrays, name)(self, *args, **kwargs)

    return method


class Tensor(Foreign):
    """An array whose value never changes. It may be computed, put off, or part of a trace."""

    __slots__ = ("__dict__", "__weakref__", "_node", "spec", "storage", "tape", "traced_by")
    __array_priority__ = 100  # So that `array * tensor` is a tensor.

    def __init__(
        self, source: Storage | Node, trace: Trace | None = None, tape: Tape | None = None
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
                    "ops.cond for an `if`, or compile the model with run_eagerly=True."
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

    def reshape(self, *shape: Any, order: str = "C") -> Tensor:
        if order != "C":
            raise ValueError(f"A tensor is reshaped in row-major order 'C' only, not {order!r}.")
        return arithmetic.reshape(self, _listed(shape))

    def transpose(self, *axes: Any) -> Tensor:
        return arithmetic.transpose(self, _listed(axes) if axes and axes[0] is not None else None)

    @property
    def T(self) -> Tensor:
        return self.transpose()

    @property
    def mT(self) -> Tensor:
        return self.swapaxes(-2, -1)

    def flatten(self) -> Tensor:
        return self.reshape(-1)

    ravel = flatten

    def copy(self) -> Tensor:
        """Return the same values. A tensor never changes, and is never complex."""
        return self

    conj = conjugate = copy
    real = property(copy)

    @property
    def imag(self) -> Tensor:
        return arithmetic.broadcast_to(scalar(0, self.dtype), self.shape)

    def clip(self, min: Any = None, max: Any = None) -> Tensor:
        return arrays.clip(self, min, max)

    def view(self, dtype: Any = None, *extents: int) -> Tensor:
        """Return the same bytes as another dtype, or as in torch, the values in another shape."""
        is_shape = isinstance(dtype, int | tuple | list)
        return self.reshape(dtype, *extents) if is_shape else arrays.view(self, dtype)

    argmax, argmin, argsort, sort = map(_method, ("argmax", "argmin", "argsort", "sort"))
    cumsum, cumprod, std, var = map(_method, ("cumsum", "cumprod", "std", "var"))
    diagonal, trace, dot, round = map(_method, ("diagonal", "trace", "dot", "round"))
    nonzero, repeat, take = map(_method, ("nonzero", "repeat", "take"))
    squeeze, swapaxes = map(_method, ("squeeze", "swapaxes"))

    sum, prod, mean = _reduction("sum"), _reduction("prod"), _reduction("mean")
    max, min, any, all = _reduction("max"), _reduction("min"), _reduction("any"), _reduction("all")

    def __getitem__(self, key: Any) -> Tensor:
        return subscripts.subscript(self, key)

    def __setitem__(self, key: Any, value: Any) -> None:
        raise TypeError(
            "A tensor's values never change. Make a new one with keras.ops.where, slice_update or "
            "scatter_update, or change a copy from tensor.numpy()."
        )

    def __contains__(self, value: Any) -> bool:
        return bool(as_tensor(self == value).any())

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

    def __round__(self, decimals: int | None = None) -> Tensor:
        return self.round().astype(int) if decimals is None else self.round(decimals)

    def __divmod__(self, other: Any) -> tuple[Tensor, Tensor]:
        return self // other, self % other

    def __rdivmod__(self, other: Any) -> tuple[Tensor, Tensor]:
        return other // self, other % self

    def __index__(self) -> int:
        if self.shape or not dtypes.is_integer(self.dtype):
            raise TypeError(f"Only an integer scalar can be an index, but this is {self.spec}.")
        return operator.index(self.item())

    def __format__(self, specification: str) -> str:
        return format(self.item(), specification) if specification else str(self)

    def __str__(self) -> str:
        return repr(self) if self.traced_by else str(self.computed().array())

    def __repr__(self) -> str:
        values = (
            "traced" if self.traced_by else np.array2string(self.computed().array(), prefix=" " * 7)
        )
        return f"Tensor({values}, shape={self.shape}, dtype={self.dtype})"

    def __hash__(self) -> int:
        return id(self)

    def __neg__(self) -> Tensor:
        return apply(ops.Negative(), self)

    def __pos__(self) -> Tensor:
        return self

    def __abs__(self) -> Tensor:
        return self if self.dtype == "bool" else apply(ops.Abs(), self)

    def __invert__(self) -> Tensor:
        return apply(ops.Not(), self)

    __add__, __radd__ = _operator("add"), _operator("add", True)
    __sub__, __rsub__ = _operator("subtract"), _operator("subtract", True)
    __mul__, __rmul__ = _operator("multiply"), _operator("multiply", True)
    __truediv__, __rtruediv__ = _operator("divide"), _operator("divide", True)
    __floordiv__, __rfloordiv__ = _operator("floor_divide"), _operator("floor_divide", True)
    __mod__, __rmod__ = _operator("mod"), _operator("mod", True)
    __pow__, __rpow__ = _operator("power"), _operator("power", True)
    __matmul__, __rmatmul__ = _operator("matmul"), _operator("matmul", True)
    __and__, __rand__ = _operator("bitwise_and"), _operator("bitwise_and", True)
    __or__, __ror__ = _operator("bitwise_or"), _operator("bitwise_or", True)
    __xor__, __rxor__ = _operator("bitwise_xor"), _operator("bitwise_xor", True)
    __lshift__, __rlshift__ = _operator("shift_left"), _operator("shift_left", True)
    __rshift__, __rrshift__ = _operator("shift_right"), _operator("shift_right", True)
    __lt__, __gt__ = _operator("less"), _operator("less", True)
    __le__, __ge__ = _operator("less_equal"), _operator("less_equal", True)
    __eq__, __ne__ = _operator("equal"), _operator("not_equal")  # type: ignore[assignment]


def as_tensor(value: Any, dtype: DType | None = None) -> Tensor:
    """Return a tensor, a variable's value, or a checked copy of any array-like."""
    if hasattr(value, "__gingham_tensor__"):
        tensor = value.__gingham_tensor__()
        return tensor if dtype is None or dtype == tensor.dtype else tensor.astype(dtype)
    return Tensor(Storage.of_array(np.array(to_array(value, dtype), order="C")))


def scalar(value: float, dtype: DType) -> Tensor:
    """Return a number as a tensor, cast as `astype` would cast it."""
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
    """Apply a function of nodes, such as those of `gingham.ops.views`, to tensors."""
    return _record([function(*[operand.node for operand in operands])], operands)[0]


def _host_arrays(operands: Sequence[Tensor]) -> list[np.ndarray] | None:
    values = []
    for operand in operands:
        storage = operand.storage
        if storage is None or storage.host is None or operand.is_taped:
            return None
        values.append(storage.host)
    return values


def _record(nodes: Sequence[Node], operands: Sequence[Tensor]) -> list[Tensor]:
    trace, tape = None, None
    for operand in operands:
        if operand.traced_by is not None and (
            trace is None or operand.traced_by.depth > trace.depth
        ):
            trace = operand.traced_by
        if operand.is_taped:
            tape = operand.tape
        elif operand.storage is not None and context.trace is None:
            context.pending_bytes += operand.spec.nbytes
    return adopt(nodes, trace, tape)


def adopt(nodes: Sequence[Node], trace: Trace | None, tape: Tape | None) -> list[Tensor]:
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


# These are written in terms of Tensor, and Tensor's operators in terms of them.
from gingham.tensor import arithmetic, arrays, subscripts  # noqa: E402
