"""The base of every layer: it announces edits, and puts the layer's name in tracing errors."""

import os
from typing import Any

from keras.src.backend.common import global_state

from gingham.core.extents import is_open
from gingham.errors import TracingError
from gingham.tensor import is_tracing
from gingham.tensor.foreign import ForeignCallError
from gingham.transforms.changes import note_edit
from keras_gingham.src import patches
from keras_gingham.src.internals import inside

_NAMED = "In layer "
_OWN_PATHS = (__file__, os.path.join(os.path.dirname(__file__), "trainer"))

patches.HIDDEN_FRAMES.replace(lambda paths: (*paths, *_OWN_PATHS))
patches.INPUT_SHAPE.wrap(
    lambda stock, shape: shape if type(shape) is tuple and is_open(shape) else stock(shape)
)


def in_layer_call() -> bool:
    return is_tracing() or global_state.get_global_attribute("current_call_ctx") is not None


class BackendLayer:
    name: str

    def __setattr__(self, name: str, value: Any) -> None:
        attributes = object.__getattribute__(self, "__dict__")
        old = attributes.get(name, attributes)
        super().__setattr__(name, value)
        if value is not old or is_tracing():
            note_edit(self, name, may_be_scratch=attributes.get("built", False))

    def __delattr__(self, name: str) -> None:
        super().__delattr__(name)
        note_edit(self, name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        try:
            return super().__call__(*args, **kwargs)  # type: ignore[misc]
        except Exception as error:
            cause = _tracing_error_behind(error)
            if cause is None or (cause is error and str(error).startswith(_NAMED)):
                raise
            place = "" if str(cause).startswith(_NAMED) else f"{_NAMED}{self.name!r}: "
            named: Any = type(cause)(f"{place}{cause}")
            inside(
                named
            ).keras_call_info_injected = True  # Or each outer layer would bury it again.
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
