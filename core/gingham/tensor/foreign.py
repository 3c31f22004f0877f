"""What NumPy, TensorFlow and torch functions do with a tensor: read its values, or say why not."""

import itertools
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from gingham.errors import TracingError

# With an array on the left, NumPy sends these operators to `__array_ufunc__`.
_REFLECTED = {
    np.add: "__radd__",
    np.subtract: "__rsub__",
    np.multiply: "__rmul__",
    np.divide: "__rtruediv__",
    np.floor_divide: "__rfloordiv__",
    np.remainder: "__rmod__",
    np.power: "__rpow__",
    np.matmul: "__rmatmul__",
    np.bitwise_and: "__rand__",
    np.bitwise_or: "__ror__",
    np.bitwise_xor: "__rxor__",
    np.left_shift: "__rlshift__",
    np.right_shift: "__rrshift__",
    np.less: "__gt__",
    np.less_equal: "__ge__",
    np.greater: "__lt__",
    np.greater_equal: "__le__",
    np.equal: "__eq__",
    np.not_equal: "__ne__",
}
# These call a method of their argument if it has one, but their callers expect NumPy's arrays.
_DELEGATING = frozenset(
    {
        *(np.argmax, np.argmin, np.argsort, np.around, np.clip, np.cumprod, np.cumsum, np.imag),
        *(np.nonzero, np.real, np.repeat, np.round, np.squeeze, np.std, np.swapaxes, np.take),
        np.var,
    }
)
_KERAS_NAMES = {
    "cat": "concatenate",
    "concat": "concatenate",
    "clamp": "clip",
    "clip_by_value": "clip",
    "gather": "take",
    "l2_normalize": "normalize",
    "mul": "multiply",
    "permute": "transpose",
    "pow": "power",
    "sub": "subtract",
    "unsqueeze": "expand_dims",
}


class ForeignCallError(TracingError):
    """Another library's function was given a tensor that it cannot take."""


def _refusal(library: str, function: str) -> ForeignCallError:
    name = function.removeprefix("reduce_").removesuffix("_v2").removesuffix("_wrapper")
    name = _KERAS_NAMES.get(name, name)
    known = hasattr(sys.modules.get("keras.ops"), name)
    substitute = f"keras.ops.{name}" if known else "the functions of keras.ops"
    return ForeignCallError(
        f"The {library} function {function} was called on a gingham tensor, but it cannot be part "
        f"of a compiled step. Use {substitute} instead."
    )


@contextmanager
def _blaming(library: str, function: Callable[[], str]) -> Iterator[None]:
    try:
        yield
    except TracingError:
        raise _refusal(library, function()) from None


def _tensorflow_function() -> str:
    """Return the outermost public function among the TensorFlow frames that led here."""

    def is_tensorflow(frame: Any) -> bool:
        return frame.f_globals.get("__name__", "").startswith("tensorflow.")

    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    inside = itertools.takewhile(
        is_tensorflow, itertools.dropwhile(lambda f: not is_tensorflow(f), frames)
    )
    named = [frame.f_code.co_name for frame in inside if _is_op(frame)]
    return named[-1].removesuffix("_v2") if named else "convert_to_tensor"


def _is_op(frame: Any) -> bool:
    module = frame.f_globals["__name__"]
    return module.startswith("tensorflow.python.ops.") and not module.endswith("weak_tensor_ops")


class Foreign:
    """The protocols by which other libraries ask a tensor for its values."""

    __slots__ = ()

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        with _blaming("NumPy", lambda: function.__name__):
            if function in _DELEGATING and args:
                args = (np.asarray(args[0]), *args[1:])
            return getattr(function, "_implementation", function)(*args, **kwargs)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **kwargs: Any) -> Any:
        on_the_right = isinstance(inputs[0], np.ndarray | np.generic) and inputs[-1] is self
        if on_the_right and ufunc in _REFLECTED and method == "__call__" and not kwargs:
            return getattr(self, _REFLECTED[ufunc])(inputs[0])
        with _blaming("NumPy", lambda: ufunc.__name__):
            arrays = [np.asarray(x) if isinstance(x, Foreign) else x for x in inputs]
            named = {k: np.asarray(x) if isinstance(x, Foreign) else x for k, x in kwargs.items()}
        if any(isinstance(x, Foreign) for x in named.get("out", ())):
            return NotImplemented  # A tensor's value never changes.
        return getattr(ufunc, method)(*arrays, **named)

    def __tf_tensor__(self, dtype: Any = None, name: str | None = None) -> Any:
        with _blaming("TensorFlow", _tensorflow_function):
            array = np.asarray(self)
        return sys.modules["tensorflow"].convert_to_tensor(array, dtype, name=name)

    def __dlpack__(self, **options: Any) -> Any:
        return np.array(self).__dlpack__(**options)  # A copy, since the taker may write to it.

    def __dlpack_device__(self) -> tuple[int, int]:
        return np.empty(0).__dlpack_device__()

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        raise _refusal("torch", function.__name__)
