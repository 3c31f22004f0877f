"""Notice when Python values that a trace has baked in change.

While a function is traced, `reports` tells of each attribute that is read, and `bytecode` of the
globals and closures that the user's code names. `search` follows both to `places`, each of which
keeps a snapshot of its value. `Tracked` tests them before every use of what was made. What no
place holds is `outside`, and stops a function from being compiled.
"""

from gingham.transforms.changes.libraries import watch
from gingham.transforms.changes.outside import noticing
from gingham.transforms.changes.readings import (
    Outdated,
    Readings,
    Tracked,
    effects_of,
    follow,
    note_edit,
    note_read,
)
from gingham.transforms.changes.search import Effects

__all__ = [
    "Effects",
    "Outdated",
    "Readings",
    "Tracked",
    "effects_of",
    "follow",
    "note_edit",
    "note_read",
    "noticing",
    "watch",
]
