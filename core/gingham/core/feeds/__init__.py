"""Users' data in; checked arrays, or one error that says what is wrong and where, out."""

from gingham.core.feeds.arrays import TEXT, Checked, Wide, check, to_array
from gingham.core.feeds.faults import FeedError, FeedWarning, Source
from gingham.core.feeds.values import IdRange

__all__ = [
    "TEXT",
    "Checked",
    "FeedError",
    "FeedWarning",
    "IdRange",
    "Source",
    "Wide",
    "check",
    "to_array",
]
