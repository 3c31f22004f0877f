"""Keras writes straight into the file that it replaces. These have it write a draft."""

import copy
import os
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

from keras.src.utils import file_utils

from gingham.support.files import replacing
from keras_gingham.src import patches


def install() -> None:
    patches.SAVE.wrap(_save)
    patches.SAVE_EDITED.wrap(_save)
    patches.BACK_UP.wrap(_back_up)


def _is_local(path: Any) -> bool:
    is_path = isinstance(path, str | os.PathLike)
    return is_path and "://" not in str(path) and not file_utils.is_remote_path(path)


def _save(original: Callable[..., Any], model: Any, filepath: Any, *args: Any, **kw: Any) -> Any:
    if not _is_local(filepath):
        return original(model, filepath, *args, **kw)
    with replacing(filepath) as draft:
        return original(model, str(draft), *args, **kw)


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
