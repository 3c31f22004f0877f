"""The base of every layer: it notices edits, and puts the layer's name in tracing errors."""

import os
from collections.abc import Hashable
from typing import Any

from keras.src.backend.common import global_state

from gingham.errors import TracingError
from gingham.tensor import is_tracing
from gingham.tensor.attributes import follow
from gingham.tensor.foreign import ForeignCallError
from keras_gingham.src import patches

PLAIN_TYPES = frozenset({bool, int, float, str, type(None)})

# Attributes that Keras and KerasHub keep on layers, and that no step reads.
BOOKKEEPING = frozenset(
    {
        *("history", "stop_training", "stop_evaluating", "stop_predicting", "_initial_epoch"),
        *("train_function", "test_function", "predict_function", "generate_function"),
        *("built", "_called", "_path", "_parent_path", "_losses_override", "_jit_compile"),
        *("_compiled_trainable_state", "_build_shapes_dict", "_loaded_initial_epoch"),
        "_gingham_edits",
    }
)
_EDITS = "_gingham_edits"
_NAMED = "In layer "
_OWN_PATHS = (__file__, os.path.join(os.path.dirname(__file__), "trainer"))

patches.HIDDEN_FRAMES.replace(lambda paths: (*paths, *_OWN_PATHS))


class Edits:
    """The attributes of one layer that were set after it was built. Keras does not save it."""

    so_far = 0
    """Moves with every edit to any layer, so that no change costs one comparison to rule out."""

    def __init__(self) -> None:
        self._first: dict[str, Hashable] = {}
        self.changed: dict[str, Hashable] = {}

    @staticmethod
    def of(layer: Any) -> "Edits":
        attributes = vars(layer)
        return attributes.get(_EDITS) or attributes.setdefault(_EDITS, Edits())

    def record(self, name: str, old: Any, new: Any) -> None:
        first = self._first.setdefault(name, _token(old))
        self.changed[name] = _token(new)
        if self.changed[name] == first:
            del self.changed[name]
        Edits.so_far += 1


def _token(value: Any) -> Hashable:
    """Return something that equals another token only if the values are surely the same."""
    return (type(value), value) if type(value) in PLAIN_TYPES else object()


def in_layer_call() -> bool:
    return is_tracing() or global_state.get_global_attribute("current_call_ctx") is not None


class BackendLayer:
    name: str
    activity_regularizer: Any

    def _setattr_hook(self, name: str, value: Any) -> tuple[str, Any]:
        attributes = vars(self)
        if (attributes.get("built") or _EDITS in attributes) and name not in BOOKKEEPING:
            old = attributes.get(name, BOOKKEEPING)
            is_property = isinstance(getattr(type(self), name, None), property)
            if value is not old and not is_property and not in_layer_call():
                Edits.of(self).record(name, old, value)
        return name, value

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self.activity_regularizer is not None:  # It may be any callable.
            follow(self.activity_regularizer)
        try:
            return super().__call__(*args, **kwargs)  # type: ignore[misc]
        except Exception as error:
            cause = _tracing_error_behind(error)
            if cause is None or (cause is error and str(error).startswith(_NAMED)):
                raise
            place = "" if str(cause).startswith(_NAMED) else f"{_NAMED}{self.name!r}: "
            named: Any = type(cause)(f"{place}{cause}")
            named._keras_call_info_injected = True  # Or each outer layer would bury it again.
            raise named.with_traceback(cause.__traceback__) from None


def _tracing_error_behind(error: BaseException) -> BaseException | None:
    """Return the error to show. Shape inference and other libraries wrap it in their own."""
    found: BaseException | None = None
    if isinstance(error, TracingError):  # Keras has added a listing of the arguments to it.
        found = error.__context__ if type(error.__context__) is type(error) else error
    cause: BaseException | None = error
    while cause is not None:
        if isinstance(cause, TracingError) and str(cause).startswith(_NAMED):
            return cause if found or isinstance(cause, ForeignCallError) else None
        if isinstance(cause, ForeignCallError):
            found = cause
        cause = cause.__context__
    return found
