"""Make Keras choose gingham."""

import os
import sys

KERAS_ENVIRONMENT = {"KERAS_BACKEND": "gingham", "KERAS_ALLOW_UNOFFICIAL_BACKEND": "1"}


def install_backend() -> None:
    """Make the coming `import keras` use gingham. If Keras already does, nothing changes."""
    if (keras := sys.modules.get("keras")) is None:
        # An import that failed, as for want of TensorFlow, leaves its choice in these.
        for name in [name for name in sys.modules if name.startswith("keras.")]:
            del sys.modules[name]
        os.environ.update(KERAS_ENVIRONMENT)
    elif (backend := keras.backend.backend()) != "gingham":
        raise RuntimeError(
            f"Keras is already imported, with the backend {backend!r}. Restart Python and call "
            "gingham.install_backend() before `import keras`, or use `gingham run script.py`."
        )
