"""Put `keras_hook` into this Python environment, and take it out again.

Keras's own keras.json is no place for the choice: every environment reads it, and those without
gingham would then fail at `import keras`.
"""

from __future__ import annotations

import site
import sysconfig
from pathlib import Path

from gingham.cli.environment import keras_hook
from gingham.errors import SettingsError
from gingham.support.files import replacing

_NAME = "_gingham_keras_default"


def hook_path() -> Path:
    user_site = Path(site.getusersitepackages())
    is_users_own = Path(__file__).is_relative_to(user_site)
    return (user_site if is_users_own else Path(sysconfig.get_path("purelib"))) / f"{_NAME}.pth"


def is_installed() -> bool:
    return hook_path().exists()


def install() -> None:
    path = hook_path()
    try:
        with replacing(path) as draft:
            draft.with_suffix(".py").write_bytes(Path(keras_hook.__file__).read_bytes())
            draft.with_suffix(".start").write_text(f"{_NAME}:install\n")  # From Python 3.15.
            draft.write_text(f"import {_NAME}; {_NAME}.install()\n")
    except OSError as error:
        raise SettingsError(
            f"Could not write {path}: {error.strerror}. Use a virtual environment, or start "
            "programs with `gingham run script.py`."
        ) from error


def uninstall() -> None:
    path = hook_path()
    files = [path.with_suffix(suffix) for suffix in (".pth", ".start", ".py")]
    for each in (*files, *path.parent.glob(f"__pycache__/{_NAME}.*.pyc")):
        if each.exists():
            each.unlink()
