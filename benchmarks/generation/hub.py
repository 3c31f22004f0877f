"""Keras and KerasHub, on any backend."""

import keras
from keras.src.backend.common import masking

# KerasHub 0.32 imports these from a place that Keras 3.16 emptied. gingham puts them back itself.
keras.src.backend.get_keras_mask = masking.get_keras_mask
keras.src.backend.set_keras_mask = masking.set_keras_mask

from keras_hub import models  # noqa: E402

__all__ = ["keras", "models"]
