"""Ops and layers that Keras writes once for all backends, in a way that spoils some results."""

from functools import partial

from keras_gingham.src import patches
from keras_gingham.src.ops.image.patches import extract, reconstruct


def install() -> None:
    patches.EXTRACT_PATCHES.replace(lambda _: partial(extract, 2))
    patches.EXTRACT_VOLUMES.replace(lambda _: partial(extract, 3))
    patches.RECONSTRUCT_PATCHES.replace(lambda _: reconstruct)
