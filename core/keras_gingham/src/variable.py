"""Keras's variables, as gingham's state."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

import numpy as np
from keras.src.backend.common import KerasVariable
from keras.src.backend.common.autocast_scope import get_autocast_scope
from keras.src.backend.common.stateless_scope import get_stateless_scope
from keras.src.backend.common.symbolic_scope import in_symbolic_scope

from gingham.numerics import arithmetic
from gingham.tensor import State, Tensor, scalar, untraced
from gingham.tensor.context import context, set_aside
from gingham.transforms.changes import note_edit, note_read
from keras_gingham.src.distribution_lib import require_no_sharding
from keras_gingham.src.ops.core.tensors import convert_to_tensor
from keras_gingham.src.totals import Total
from keras_gingham.src.undoing import journal

_TOTALLED = ("float16", "bfloat16", "float32", "int32", "int64")


class _Setting:
    """An attribute of a variable that decides what a step does with it."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, variable: Any, owner: type | None = None) -> Any:
        if variable is None:
            return self
        note_read(variable, self._name)
        return vars(variable)[self._name]

    def __set__(self, variable: Any, value: Any) -> None:
        vars(variable)[self._name] = value
        note_edit(variable, self._name)


class Variable(KerasVariable):
    """A variable whose reads and assignments become part of whatever is being compiled."""

    __array_priority__ = 100  # So that `array * variable` is a tensor.
    _state: State | None = None  # None until the StatelessScope that made the variable ends.
    _total: Total | None = None  # Of a metric's variable.
    _trainable, _regularizer, _constraint = _Setting(), _Setting(), _Setting()

    def __init__(self, initializer: Any, *args: Any, **kwargs: Any) -> None:
        # Random weights that a saved model's replace are then never computed.
        with set_aside() if callable(initializer) else contextlib.nullcontext():
            super().__init__(initializer, *args, **kwargs)

    def _deferred_initialize(self) -> None:
        with set_aside():
            super()._deferred_initialize()

    @property
    def _value(self) -> Tensor | None:
        return None if self._state is None else self._state.read()

    @_value.setter
    def _value(self, value: Any) -> None:
        self._state = None if value is None else State(convert_to_tensor(value, self._dtype))
        is_total = self.synchronization == "on_read" and self._dtype in _TOTALLED
        self._total = Total(self._state) if self._state and is_total else None

    @property
    def value(self) -> Tensor:
        """The current value, cast to the compute dtype inside a mixed-precision layer."""
        scope = get_stateless_scope()
        value = None if scope is None else scope.get_current_value(self)
        if value is None:
            value = self._value
        if value is None and in_symbolic_scope():
            value = arithmetic.broadcast_to(scalar(0, self._dtype), self._shape)
        if value is None:
            value = convert_to_tensor(self._initializer(self._shape, dtype=self._dtype))
        return self._maybe_autocast(value)

    def _initialize(self, value: Any) -> None:
        require_no_sharding()
        self._value = value

    def _initialize_with_initializer(self, initializer: Callable[..., Any]) -> None:
        with untraced():
            value = convert_to_tensor(initializer(self._shape, dtype=self._dtype), self._dtype)
        self._initialize(value)

    def _direct_assign(self, value: Tensor) -> None:
        if self._state is None:
            self._initialize(value)
            return
        if assignments := journal.get():
            assignments.keep(self._state)
        self._state.write(value)
        if self._total:
            self._total.forget()

    def __add__(self, other: Any) -> Any:
        """Metrics add by `assign(total + x)`, so such a sum remembers its parts."""
        result = super().__add__(other)
        if self._total and type(result) is Tensor and not get_stateless_scope():
            self._total.mark(result, other)
        return result

    def assign(self, value: Any) -> Any:
        if self._total and self._total.has_marked(value) and not get_stateless_scope():
            return self._total.take(value)
        return super().assign(value)

    def _convert_to_tensor(self, value: Any, dtype: Any = None) -> Tensor:
        return convert_to_tensor(value, dtype)

    def numpy(self) -> np.ndarray:
        """Return the value in a new array."""
        if self._state is None or context.scope or get_stateless_scope() or get_autocast_scope():
            return self.value.numpy()
        return self._state.numpy()

    def __array__(self, dtype: Any = None, *, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self.numpy(), dtype)

    def __gingham_tensor__(self) -> Tensor:
        return self.value

    def __gingham_state__(self) -> State | None:
        return self._state
