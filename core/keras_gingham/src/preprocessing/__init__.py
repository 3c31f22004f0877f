"""Keras's text, lookup and hashing layers, `adapt` and the dataset loaders, without TensorFlow.

The classes stay Keras's, with their argument checks, configs and files. Only the methods that
would compute in TensorFlow are replaced, and `patches` lists them.
"""

from keras_gingham.src import patches
from keras_gingham.src.preprocessing import (
    features,
    hashing,
    loaders,
    lookups,
    saving,
    stand_in,
    statistics,
    words,
)


def install() -> None:
    """Call this once, when Keras has defined its layers."""
    patches.ASK_FOR_TENSORFLOW.replace(lambda _: stand_in.NotNeeded("tensorflow"))
    patches.SERIALIZED_SHAPES.replace(lambda _: patches.IfImported("tensorflow"))
    patches.LOOKUP_BOOKKEEPING.replace(lambda _: stand_in.Bookkeeping("tensorflow"))
    patches.LOOKUP_METHODS.wrap_each(lookups)
    patches.LOOKUP_FILES.wrap_each(saving)
    patches.TEXT_METHODS.wrap_each(words)
    patches.HASHING_METHODS.wrap_each(hashing)
    patches.ADAPT_NUMBERS.wrap_each(statistics)
    patches.SUMMARIZE_BINS.wrap(statistics.update_summary)
    patches.FEATURE_SPACE.wrap_each(features)
    patches.LOADERS.wrap_each(loaders)
