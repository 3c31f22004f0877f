"""Makes a plain `import keras` choose gingham, unless KERAS_BACKEND says otherwise.

`gingham setup` copies this into an environment, and `gingham setup --undo` removes it. It does
nothing once gingham is uninstalled. It runs as Python starts, so it imports next to nothing.
"""

import os
import sys


class KerasDefault:
    """An import hook that finds nothing, and only watches for Keras."""

    has_chosen = False

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        if name == "keras" and not os.environ.get("KERAS_BACKEND"):
            allowed = os.environ.get("KERAS_ALLOW_UNOFFICIAL_BACKEND") or "1"
            if allowed.lower() not in ("1", "true", "yes"):
                return
            from importlib.util import find_spec

            # An uninstall can leave an empty folder behind, which is found but has no origin.
            if getattr(find_spec("keras_gingham"), "origin", None):
                os.environ.update(KERAS_BACKEND="gingham", KERAS_ALLOW_UNOFFICIAL_BACKEND="1")
                self.has_chosen = True
        elif name == "keras_gingham.src" and self.has_chosen:
            # Keras has read it. A child process in another environment must not inherit it.
            os.environ.pop("KERAS_BACKEND", None)
            self.has_chosen = False


def install() -> None:
    if not any(isinstance(finder, KerasDefault) for finder in sys.meta_path):
        sys.meta_path.insert(0, KerasDefault())
