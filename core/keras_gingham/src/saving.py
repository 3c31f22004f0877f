"""Keras writes straight into the file, or the model, that it replaces. These make failure safe."""

import contextlib
import copy
import os
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from keras.src.utils import file_utils

from gingham.errors import ShapeError
from gingham.support.files import replacing
from keras_gingham.src import patches
from keras_gingham.src.hub.imports import wrap_on_import
from keras_gingham.src.undoing import all_or_nothing


def install() -> None:
    patches.SAVE.wrap(_save)
    patches.SAVE_EDITED.wrap(_save)
    patches.SAVE_IMAGE.wrap(_save_image)
    wrap_on_import(patches.HUB_SAVE_LORA, _save)
    patches.BACK_UP.wrap(_back_up)
    patches.LOAD_WEIGHTS.wrap(_load)
    patches.LOAD_LEGACY_WEIGHTS.wrap(_load_legacy)
    patches.SET_WEIGHTS.wrap(_set_weights)


def _is_local(path: Any) -> bool:
    is_path = isinstance(path, str | os.PathLike)
    return is_path and "://" not in str(path) and not file_utils.is_remote_path(path)


@contextlib.contextmanager
def _draft_of(target: Any) -> Iterator[Any]:
    """An open file or a remote path is written as it is."""
    if not _is_local(target):
        yield target
        return
    with replacing(target) as draft:
        yield str(draft)


def _save(original: Callable[..., Any], model: Any, filepath: Any, *args: Any, **kw: Any) -> Any:
    with _draft_of(filepath) as draft:
        return original(model, draft, *args, **kw)


def _save_image(original: Callable[..., Any], path: Any, *args: Any, **kw: Any) -> Any:
    with _draft_of(path) as draft:
        return original(draft, *args, **kw)


def _back_up(original: Callable[..., Any], callback: Any) -> Any:
    if not _is_local(callback.backup_dir):
        return original(callback)
    with replacing(callback.backup_dir) as draft:
        draft.mkdir()
        drafter = copy.copy(callback)
        drafter.double_checkpoint = False
        for name in ("_weights_path", "_training_metadata_path"):
            path = Path(getattr(callback, name))
            setattr(drafter, name, str(draft / path.name))
            if callback.double_checkpoint and path.exists():
                shutil.copy(path, draft / Path(getattr(callback, f"_prev{name}")).name)
        return original(drafter)


def _load(original: Callable[..., Any], model: Any, *args: Any, **kw: Any) -> Any:
    with all_or_nothing(model):
        return original(model, *args, **kw)


def _load_legacy(original: Callable[..., Any], group: Any, model: Any, *a: Any, **kw: Any) -> Any:
    with all_or_nothing(model):
        return original(group, model, *a, **kw)


def _set_weights(original: Callable[..., Any], layer: Any, weights: Any) -> Any:
    if len(variables := layer.weights) == len(weights):
        for variable, value in zip(variables, weights, strict=True):
            if variable.shape != value.shape:
                raise ShapeError(
                    f"Layer {layer.name} weight shape {variable.shape} is not compatible with "
                    f"provided weight shape {value.shape}, for {variable.path}."
                )
    return original(layer, weights)
