"""What the user declares as 64-bit stays so, and nothing else becomes so."""

import functools
import os
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import numpy as np
from keras.src import tree
from keras.src.backend import config

from gingham.core import dtypes
from gingham.tensor import Tensor
from gingham.tensor.widths import is_wide
from keras_gingham.src import patches
from keras_gingham.src.internals import inside

Function = Callable[..., Any]

_forced_mode: ContextVar[str | None] = ContextVar("gingham_x64_mode", default=None)


def choose_mode() -> None:
    """Keras has settled on "off" by now, whether or not anybody asked for that."""
    patches.X64_BACKENDS.replace(lambda names: names | {"gingham"})
    if not os.environ.get("KERAS_X64_MODE") and "x64_mode" not in getattr(
        inside(config), "config", ()
    ):
        config.set_x64_mode("explicit_x64")
    patches.X64_MODE.wrap(_mode)
    dtypes.follow_wide_results(lambda: config.x64_mode() != "off")
    dtypes.follow_default_float(config.floatx)


def _mode(original: Function) -> str:
    return "explicit_x64" if config.floatx() == "float64" else _forced_mode.get() or original()


def patch_ops_and_losses() -> None:
    patches.SYMBOLIC_CALL.wrap(_symbolic_call)
    patches.CONVERT_INPUT.wrap(_convert_input)
    patches.METRIC_UPDATE.wrap(_update_metric)
    patches.LOSS_CALL.wrap(_call_loss)
    patches.LOSS_DTYPE.replace(lambda _: property(_loss_dtype))
    patches.DISCRETIZATION_DTYPE.replace(lambda _: property(_discretization_dtype))


def patch_models() -> None:
    def input_dtype(stock: property, model: Any) -> str:
        is_wide = any(layer.input_dtype == "float64" for layer in inside(model).layers[:1])
        return "float64" if is_wide else "float32" if _takes_ids(model) else stock.__get__(model)

    patches.SEQUENTIAL_BUILD.replace(_building_for_ids)
    patches.SEQUENTIAL_DTYPE.replace(lambda stock: property(lambda x: input_dtype(stock, x)))


def _building_for_ids(stock: Function) -> Function:
    from keras.src.layers.core.input_layer import InputLayer  # Keras has its layers only by now.

    @functools.wraps(stock)
    def build(model: Any, input_shape: Any = None) -> Any:
        is_flat = isinstance(input_shape, tuple | list) and not any(
            map(tree.is_nested, input_shape)
        )
        if is_flat and _takes_ids(model):
            entry = InputLayer(batch_shape=input_shape, dtype="float32")
            inside(model).layers = [entry, *inside(model).layers]
        return stock(model, input_shape)

    return build


def _takes_ids(model: Any) -> bool:
    """Whether a Sequential begins with a half-float layer that wants its input as it comes."""
    first = inside(model).layers[:1]
    return any(not layer.autocast and layer.compute_dtype in dtypes.HALVES for layer in first)


def declared_in(model: Any) -> frozenset[str]:
    """Return the 64-bit dtypes that a model's inputs and layers have."""
    return frozenset(
        {layer.dtype for layer in inside(model).flatten_layers()} & dtypes.NARROWER.keys()
    )


def _symbolic_call(original: Function, op: Any, *args: Any, **kwargs: Any) -> Any:
    """Infer the dtype that the op will really give, as of `x * np.sqrt(2)`."""
    if hasattr(op, "dtype_policy"):  # A layer is traced to find out.
        return original(op, *args, **kwargs)
    leaves = tree.flatten((args, kwargs))
    has_numpy = any(isinstance(x, np.ndarray | np.generic) for x in leaves)
    is_narrow = has_numpy and not any(map(is_wide, leaves)) and dtypes.narrow("int64") != "int64"
    token = _forced_mode.set("off" if is_narrow else None)
    try:
        return original(op, *args, **kwargs)
    finally:
        _forced_mode.reset(token)


def _convert_input(original: Function, policy: Any, x: Any, autocast: bool, dtype: Any) -> Any:
    if type(x) is Tensor:
        return original(policy, x, autocast, dtype)
    with dtypes.computing_in(dtype):
        return original(policy, x, autocast, dtype)


def _has_float64(*values: Any) -> bool:
    return any(is_wide(x) and x.dtype == "float64" for x in tree.flatten(values))


def _update_metric(
    original: Function, metric: Any, y_true: Any, y_pred: Any, *args: Any, **kw: Any
) -> Any:
    if inside(metric).dtype == "float32" and _has_float64(y_true, y_pred) and not dtypes.narrows():
        inside(metric).dtype = "float64"
    return original(metric, y_true, y_pred, *args, **kw)


def _call_loss(
    original: Function, loss: Any, y_true: Any, y_pred: Any, *args: Any, **kw: Any
) -> Any:
    is_widened = not inside(loss).initial_dtype and _has_float64(y_true, y_pred)
    with dtypes.computing_in("float64" if is_widened else inside(loss).dtype):
        return original(loss, y_true, y_pred, *args, **kw)


def _loss_dtype(loss: Any) -> str:
    is_widened = (
        not inside(loss).initial_dtype and dtypes.default_float() == "float64" != config.floatx()
    )
    return "float64" if is_widened else inside(loss).dtype


def _discretization_dtype(layer: Any) -> str:
    return "float64" if layer.compute_dtype == "float64" else config.floatx()
