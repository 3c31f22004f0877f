"""The compiled functions that a model keeps, and the way in for calling it directly."""

import types
from collections.abc import Callable
from functools import cache, partial
from typing import Any

from keras.src.backend.common import KerasTensor

import gingham
from gingham.support.collector import collections_skipped
from gingham.transforms.changes import Tracked
from keras_gingham.src import patches, widths
from keras_gingham.src.layer import in_layer_call
from keras_gingham.src.trainer.compiling.calls import DirectCalls
from keras_gingham.src.trainer.compiling.programs import Step
from keras_gingham.src.trainer.compiling.stretches import run_graph
from keras_gingham.src.trainer.compiling.watching import watch_keras
from keras_gingham.src.trainer.data.columns import FittedColumns
from keras_gingham.src.trainer.data.lookups import LookedUp
from keras_gingham.src.trainer.steps import Steps

watch_keras()


@cache
def _patch_models() -> None:
    """Keras defines these after it imports this module, so this waits for the first model."""

    def run(stock: Callable[..., Any], graph: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        is_plain_call = isinstance(graph, Steps) and not args and not kwargs
        outputs = run_graph(graph, inputs) if is_plain_call else None
        return stock(graph, inputs, *args, **kwargs) if outputs is None else outputs

    patches.RUN_GRAPH.wrap(run)
    widths.patch_models()
    patches.DELETE_VARIABLE.replace(collections_skipped())


class Functions(Steps):
    _step_type = Step

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        _patch_models()  # Before Keras binds the model's `build`.
        return super().__new__(cls, *args, **kwargs)

    def __init__(self) -> None:
        super().__init__()
        self.train_function: Any = None
        self.test_function: Any = None
        self.predict_function: Any = None
        # One opaque attribute, so that Keras neither tracks nor saves what is in it.
        self._gingham = types.SimpleNamespace(
            steps={},
            stretches=None,
            generate=None,
            columns=FittedColumns(),
            calls=Tracked.made_by(partial(DirectCalls, self)),
        )

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        call = super().__call__
        if args and not isinstance(x := args[0], gingham.Tensor | KerasTensor):
            if isinstance(x, LookedUp):
                self._clear_losses()
                return x.cut.back(x.tensors, **kwargs)
            if not in_layer_call():
                alone = len(args) == 1 and kwargs.keys() <= {"training"}
                x = self._gingham.calls.current().checked(x, call if alone else None)
                args = (x, *args[1:])
        return call(*args, **kwargs)

    def save_assets(self, dir_path: str) -> None:
        self._gingham.columns.save(dir_path)

    def load_assets(self, dir_path: str | None) -> None:
        self._gingham.columns.load(dir_path)

    def make_train_function(self, force: bool = False) -> Callable[..., Any]:
        return _function(self, "train", force)

    def make_test_function(self, force: bool = False) -> Callable[..., Any]:
        return _function(self, "test", force)

    def make_predict_function(self, force: bool = False) -> Callable[..., Any]:
        return _function(self, "predict", force)

    @property
    def generate_function(self) -> Callable[..., Any] | None:
        """KerasHub sets this to its plain `generate_step`, which is then compiled."""
        return self._gingham.generate

    @generate_function.setter
    def generate_function(self, function: Callable[..., Any] | None) -> None:
        if function is not None and function == getattr(self, "generate_step", None):
            function = _compiled_generation(self, function)
        self._gingham.generate = function


def _function(model: Any, phase: str, force: bool) -> Callable[..., Any]:
    name = f"{phase}_function"
    if force or getattr(model, name) is None:
        step = model._gingham.steps[phase] = model._step_type(model, phase)
        setattr(model, name, step)
    return getattr(model, name)


def _compiled_generation(model: Any, step: Callable[..., Any]) -> Callable[..., Any]:
    compiled = gingham.jit(step)
    return lambda *args, **kwargs: (step if model.run_eagerly else compiled)(*args, **kwargs)
