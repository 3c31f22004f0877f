"""Lets KERAS_BACKEND=gingham work, by allowing Keras an outside backend when it names this one.

Installing gingham puts this module beside its packages, with a .start file that names `install`,
and a .pth file that calls it before Python 3.15. So it runs whenever Python starts, and imports
nothing that is not loaded by then. Under `gingham run`, it also watches for errors.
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


def advise_on_errors() -> None:
    """Have an error that ends the script gain a line, if the script was written for Keras 2."""
    show = sys.excepthook

    def show_with_advice(kind: type, error: BaseException, traceback: object) -> None:
        if isinstance(error, ImportError | AttributeError | TypeError | ValueError):
            from gingham.cli.environment.porting import advice_for

            if advice := advice_for(error):
                error.add_note(advice)
        show(kind, error, traceback)  # type: ignore[arg-type]

    sys.excepthook = show_with_advice


def install() -> None:
    sys.meta_path.insert(0, AllowGingham())
    if os.environ.get("GINGHAM_RUN") and sys.excepthook.__module__ != __name__:
        advise_on_errors()
