"""Open extents, for a device that `takes_open_extents`."""

from gingham.core.extents import Sizes, deferred, divides, example_of, is_open, larger, smaller
from gingham.core.ops.filling import Filler

__all__ = ["Filler", "Sizes", "deferred", "divides", "example_of", "is_open", "larger", "smaller"]
