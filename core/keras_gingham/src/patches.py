"""Questions that Keras answers wrongly or slowly for an outside backend."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any

from keras.src.backend import config
from keras.src.backend.common import standardization
from keras.src.utils import jax_utils
from keras.src.utils.module_utils import LazyModule

from gingham import dtypes
from gingham.tensor import Tensor
from gingham.tensor.context import context


def _x64_mode() -> str:
    """Keras holds outside backends to "off", which makes floatx="float64" compute in float32."""
    return "explicit_x64" if config.floatx() == "float64" else "off"


def _is_traced(x: Any = None) -> bool:
    """AugMix asks before it reads a value. With no `x`, Keras asks whether state would be lost."""
    return isinstance(x, Tensor) and x.traced_by is not None


class _IfImported(LazyModule):
    """Keras imports TensorFlow, which takes seconds, to ask whether a list is a TensorShape."""

    @property
    def available(self) -> bool:
        return self.name in sys.modules and super().available


@functools.cache
def run_graphs_with(run_graph: Callable[[Any, list[Any]], Any]) -> None:
    """Keras has no hook in a functional model's call, where `run_graph` compiles what it can."""
    from keras.src.models import Functional  # Defined after the backend is imported.

    stock = Functional._run_through_graph

    def run_through_graph(self: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        outputs = None if args or kwargs else run_graph(self, inputs)
        return stock(self, inputs, *args, **kwargs) if outputs is None else outputs

    Functional._run_through_graph = run_through_graph


def export_with(wrap: Callable[[Any], Any], over_time: Callable[..., Any]) -> None:
    """`Model.export` has no hook: it knows its backends by name, and refuses the others.

    `TimeDistributed` writes out every step of a length that it can see, as it can in any trace.
    """
    from keras.src.layers import TimeDistributed  # Defined after the backend is imported.
    from keras.src.models import Model

    stock = TimeDistributed.call

    @functools.wraps(stock)
    def call(*args: Any, **kwargs: Any) -> Any:
        return (over_time if context.is_exporting else stock)(*args, **kwargs)

    Model.export, TimeDistributed.call = wrap(Model.export), call


def apply_to_keras() -> None:
    standardization.tf = _IfImported("tensorflow")
    config.x64_mode = _x64_mode
    jax_utils.is_in_jax_tracing_scope = _is_traced
    dtypes.follow_default_float(config.floatx)
