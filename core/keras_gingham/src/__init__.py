"""What Keras takes from a backend. Every name in `__all__` is copied over `keras.src.backend`."""

from keras.src.backend.common.masking import get_keras_mask, set_keras_mask  # For KerasHub 0.32.

from keras_gingham.src import distribution_lib, hub, ops, patches, random, rnn, widths
from keras_gingham.src.scopes import device_scope, name_scope
from keras_gingham.src.symbolic import compute_output_spec
from keras_gingham.src.variable import Variable

IS_THREAD_SAFE = True
SUPPORTS_COMPLEX_DTYPES = False
SUPPORTS_GRADIENT = True
SUPPORTS_RAGGED_TENSORS = False
SUPPORTS_SPARSE_TENSORS = False

__all__ = [
    "IS_THREAD_SAFE",
    "SUPPORTS_COMPLEX_DTYPES",
    "SUPPORTS_GRADIENT",
    "SUPPORTS_RAGGED_TENSORS",
    "SUPPORTS_SPARSE_TENSORS",
    "Variable",
    "compute_output_spec",
    "device_scope",
    "distribution_lib",
    "get_keras_mask",
    "name_scope",
    "ops",
    "random",
    "rnn",
    "set_keras_mask",
]

patches.apply_to_keras()
widths.choose_mode()
hub.patch_on_import()
