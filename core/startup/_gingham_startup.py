"""Lets KERAS_BACKEND=gingham work, by allowing Keras an outside backend when it names this one.

Installing gingham puts this module beside its packages, with a .start file that names `install`,
and a .pth file that calls it before Python 3.15. So it runs whenever Python starts, and imports
nothing that is not loaded by then.
"""

import os
import sys

_SWITCH = "KERAS_ALLOW_UNOFFICIAL_BACKEND"


class AllowGingham:
    """An import hook that finds nothing, and only watches for Keras."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        # This module loads a backend. By now Keras has read the environment and keras.json.
        if name == "keras.src.utils.module_utils" and not os.environ.get(_SWITCH):
            config = sys.modules.get("keras.src.backend.config")
            if config is not None and config.backend() == "gingham":
                os.environ[_SWITCH] = "1"


def install() -> None:
    sys.meta_path.insert(0, AllowGingham())
