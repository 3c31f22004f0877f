"""How much a small file may ask for. Each limit is reached within about a second."""

from __future__ import annotations

from collections.abc import Hashable

from gingham.errors import LimitError, OnnxError

MOST_DEPTH = 32  # Of functions, loops and branches within each other. Protobuf's own is 33.
MOST_INLINED = 50_000  # Nodes that functions add. A language model of 80 layers has about 15,000.
MOST_TURNS = 2048  # Of loops that are written out, and the tensors that one split gives.
MOST_REPEATED = 20_000  # Nodes that the turns after a loop's first add.


class TooLarge(OnnxError, LimitError):
    """A file is past one of these limits."""


class Effort:
    """What one trace has spent on loops, and what it has learnt of them."""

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
