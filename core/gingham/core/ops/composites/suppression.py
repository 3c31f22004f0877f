"""The greedy choice of boxes that detectors end with."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from gingham.core.ops.composites.base import Composite
from gingham.core.ops.node import Fusion, Node, Op, Spec
from gingham.errors import ShapeError

_BLOCK = 32  # Boxes of each class that the host settles at once. The work grows with its square.


@dataclass(frozen=True)
class Suppress(Composite):
    """For each image and class, the best `most` boxes that no better survivor overlaps, then -1s.

    | input  | float32 of shape         | holds                                             |
    |--------|--------------------------|---------------------------------------------------|
    | boxes  | (images, 5, boxes)       | The two low ends, the two high ends, and the area |
    | scores | (images, classes, boxes) | Minus infinity for a box that is no candidate     |
    | limit  | ()                       | The greatest intersection over union of survivors |

    Of equal scores the earliest comes first. A device without a kernel leaves it to the host.
    """

    most: int

    def infer(self, boxes: Node, scores: Node, limit: Node) -> Spec:
        self.require_dtype(("float32",), boxes, scores, limit)
        if scores.rank != 3 or boxes.shape != (scores.shape[0], 5, scores.shape[2]) or limit.rank:
            raise ShapeError(f"The boxes {boxes.shape} do not fit the scores {scores.shape}.")
        return Spec((*scores.shape[:2], self.most), "int32")

    def decompose(self, *inputs: Node) -> Node:
        return _OnHost(self)(*inputs)


@dataclass(frozen=True)
class _OnHost(Op):
    whole: Suppress
    fusion = Fusion.HOST

    def infer(self, *inputs: Node) -> Spec:
        return self.whole.infer(*inputs)

    def reference(self, boxes: np.ndarray, scores: np.ndarray, limit: np.ndarray) -> np.ndarray:
        chosen = np.full((*scores.shape[:2], self.whole.most), -1, "int32")
        for corners, marks, result in zip(boxes, scores, chosen, strict=True):
            passing = marks > -np.inf
            columns = np.flatnonzero(passing.any(0))
            order = columns[np.argsort(-marks[:, columns], kind="stable")]
            kept = _survivors(corners, order, passing.sum(1), self.whole.most, limit)
            result[np.arange(self.whole.most) < kept.sum(1)[:, None]] = order[kept]
        return chosen


def _overlap(one: np.ndarray, other: np.ndarray, limit: np.ndarray) -> np.ndarray:
    """Each has two low corners, two high ones and the area, as `[5, class, box]`."""
    one, other = one[..., None], other[:, :, None]
    sides = np.minimum(one[2:4], other[2:4])
    sides -= np.maximum(one[:2], other[:2])
    np.maximum(sides, 0, out=sides)
    shared = sides[0] * sides[1]
    with np.errstate(invalid="ignore", divide="ignore"):  # Boxes of no area suppress nothing.
        return shared / (one[4] + other[4] - shared) > limit


def _survivors(
    corners: np.ndarray, order: np.ndarray, counts: np.ndarray, most: int, limit: np.ndarray
) -> np.ndarray:
    """Return, by class and rank, whether a box is one that no better survivor overlaps."""
    kept, totals = np.zeros(order.shape, bool), np.zeros(len(order), int)
    for start in range(0, order.shape[1], _BLOCK):
        if not len(rows := np.flatnonzero((totals < most) & (counts > start))):
            break
        block = corners[:, order[rows, start : start + _BLOCK]]
        free = np.arange(start, start + block.shape[2]) < counts[rows, None]
        if start:  # Each class's survivors so far, and to fill its row, its first one again.
            ranks = np.sort(kept[rows, :start] * np.arange(start))[:, -totals[rows].max() :]
            free &= ~_overlap(corners[:, order[rows[:, None], ranks]], block, limit).any(1)
        beats, alive = np.triu(_overlap(block, block, limit), 1), free
        while not np.array_equal(alive, settled := free & ~(beats & alive[..., None]).any(1)):
            alive = settled  # Each round settles at least the next box.
        alive = alive & (alive.cumsum(1) + totals[rows, None] <= most)
        kept[rows, start : start + _BLOCK] = alive
        totals[rows] += alive.sum(1)
    return kept
