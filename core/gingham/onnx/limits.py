"""How much a small file may ask for. Each limit is reached within about a second."""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence

from gingham.core.extents import example_of
from gingham.errors import LimitError, OnnxError

MOST_DEPTH = 32  # Of functions, loops and branches within each other. Protobuf's own is 33.
MOST_INLINED = 50_000  # Nodes that functions add. A language model of 80 layers has about 15,000.
MOST_TURNS = 2048  # Of loops that are written out, and the tensors that one split gives.
MOST_REPEATED = 20_000  # Nodes added by a loop's later turns, and by the standard's definitions.
MOST_ELEMENTS = 2**36  # Of any tensor. The scores of 32 heads on 32,768 tokens are half of this.
MOST_TABULATED = 2**25  # Elements that NumPy fills in from a few numbers: 256 MB of float64.
MOST_GROWTH = 1000  # Past that, elements for each that they stem from, as for an hour of sound.
MOST_CORNERS = 256  # Pixels that one sample of a grid weighs, each with ops of its own.


class TooLarge(OnnxError, LimitError):
    """A file is past one of these limits."""


def require_size(shape: Sequence[int], most: int = MOST_ELEMENTS) -> None:
    """Refuse a tensor before it is computed. Whoever applies the node names it."""
    if (size := math.prod(map(example_of, shape))) > most:
        raise LimitError(f"A tensor of {size:,} elements is past gingham's limit of {most:,}.")


def require_table(shape: Sequence[int], sources: int = 0) -> None:
    """Refuse an array that NumPy would fill in from `sources` elements."""
    require_size(shape, max(MOST_TABULATED, MOST_GROWTH * example_of(sources)))


class Effort:
    """What one trace has written out, and what it has learnt of its loops."""

    def __init__(self) -> None:
        self._seen: set[int] = set()
        self._turns = self._nodes = 0
        self.irregular: set[Hashable] = set()
        """Ways to compile a loop that have failed. Trying them again is exponential in a nest."""

    def spend(self, body: object, nodes: int, place: str) -> None:
        """Count one more pass through a body."""
        if id(body) not in self._seen:
            self._seen.add(id(body))
            return
        self._turns, self._nodes = self._turns + 1, self._nodes + nodes
        if self._turns > MOST_TURNS or self._nodes > MOST_REPEATED:
            raise TooLarge(
                f"gingham writes a loop out turn by turn if its shapes change, up to "
                f"{MOST_TURNS:,} turns and {MOST_REPEATED:,} nodes in a model, and {place} needs "
                "more. Export the loop's body alone, and call it from Python."
            )

    def define(self, nodes: int) -> None:
        """Count the nodes of the standard's definition of an op."""
        self._nodes += nodes
        if self._nodes > MOST_REPEATED:
            raise LimitError(
                f"Written out, ops like this add more than {MOST_REPEATED:,} nodes, which is "
                "gingham's limit."
            )
