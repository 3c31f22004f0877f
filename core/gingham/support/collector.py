"""Keep Python's cycle collector out of work that makes many objects and frees few."""

import contextlib
import gc
from collections.abc import Iterator

_IMMORTAL = 1000  # Python 3.12 starts with 375 frozen objects. A program would freeze over 4,000.


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    """With Keras loaded, one full collection takes longer than compiling a small model."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@contextlib.contextmanager
def collections_skipped() -> Iterator[None]:
    """Hide the objects that exist from a block's own calls of `gc.collect`."""
    was_frozen = gc.get_freeze_count() > _IMMORTAL  # Then the program has its own plans for them.
    if not was_frozen:
        gc.freeze()
    try:
        yield
    finally:
        if not was_frozen:
            gc.unfreeze()
