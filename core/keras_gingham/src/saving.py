"""Keras writes straight into the file that it replaces. These have it write a draft."""

import os
from collections.abc import Callable
from typing import Any

from keras.src.utils import file_utils

from gingham.files import replacing
from keras_gingham.src import patches


def install() -> None:
    patches.SAVE.wrap(_save)


def _is_local(path: Any) -> bool:
    is_path = isinstance(path, str | os.PathLike)
    return is_path and "://" not in str(path) and not file_utils.is_remote_path(path)


def _save(original: Callable[..., Any], model: Any, filepath: Any, *args: Any, **kw: Any) -> Any:
    if not _is_local(filepath):
        return original(model, filepath, *args, **kw)
    with replacing(filepath) as draft:
        return original(model, str(draft), *args, **kw)
