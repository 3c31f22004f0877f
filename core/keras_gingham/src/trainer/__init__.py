"""`fit`, `evaluate` and `predict`: data is checked, then each step is traced once and replayed."""

from typing import TYPE_CHECKING

from gingham.distributed import current_world
from keras_gingham.src import corrections, losses, metrics, preprocessing, saving, widths

if TYPE_CHECKING or current_world() is None:
    from keras_gingham.src.trainer.loops import Trainer

    metrics.install()  # In a job, `parallel` does this before it wraps them.
else:
    from keras_gingham.src.trainer.parallel import Trainer

# Keras imports its trainer once it has defined what these replace.
corrections.install()
losses.install()
preprocessing.install()
saving.install()
widths.patch_ops_and_losses()

__all__ = ["Trainer"]
