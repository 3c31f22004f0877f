"""This rank's share of each batch, and its weight in a mean over the ranks."""

from typing import Any, NamedTuple

import numpy as np

from gingham.core import dtypes
from gingham.core.dtypes import DType
from gingham.distributed import World, current_world
from gingham.distributed.sums import Sums
from gingham.numerics import arithmetic
from gingham.tensor import State, Tensor, as_tensor
from keras_gingham.src.trainer.data.examples import Examples


def _joined_world() -> World:
    joined = current_world()
    assert joined is not None
    return joined


world = _joined_world()
sums = Sums(world)


class Share(NamedTuple):
    """A rank that gets no rows borrows one, to run the same step, and counts for nothing."""

    batch: Any
    rows: int


def cut_share(examples: Examples, rows: Any = ...) -> Share:
    """Return this rank's part of some rows. The first ranks take the odd ones."""
    examples.require_equal_rows()
    if not isinstance(rows, np.ndarray):
        rows = range(examples.rows)[slice(None) if rows is ... else rows]
    each, odd = divmod(len(rows), world.size)
    start = world.rank * each + min(world.rank, odd)
    count = each + (world.rank < odd)
    mine = rows[start : start + count] if count else rows[:1]
    is_range = isinstance(mine, range)
    return Share(examples.take(slice(mine.start, mine.stop) if is_range else mine), count)


def cut_whole(examples: Examples, rows: Any = ...) -> Share:
    """Return all the rows, where the script gives each rank data of its own."""
    count = len(rows if isinstance(rows, np.ndarray) else examples.leaves[0].array[rows])
    return Share(examples.take(rows), count)


class Weight:
    """The rows of this rank and of all. They are a variable, so one program serves any split."""

    def __init__(self) -> None:
        self._counts = (1, 1)
        self._state = State(as_tensor(self._counts, "int32"))

    def agree(self, purpose: str, share: Share) -> None:
        counts = share.rows, sum(world.meet(purpose, share.rows))
        if counts != self._counts:
            self._counts = counts
            self._state.write_now(as_tensor(counts, "int32"))

    def fraction(self, dtype: DType) -> Tensor:
        """Return this rank's fraction of the batch, in 32 bits or more."""
        rows, total = self._state.read().astype(dtypes.promote(dtype, "float32"))
        return self.counted(rows / total)

    def counted(self, value: Tensor) -> Tensor:
        """Return this rank's term of a sum: `value`, unless that comes from a borrowed row."""
        return arithmetic.where(self._state.read()[0] > 0, value, 0).astype(value.dtype)

    def weighted(self, value: Tensor) -> Tensor:
        """Return this rank's term of a mean."""
        return self.counted(value * self.fraction(value.dtype))

    def mean(self, purpose: str, values: list[Any]) -> list[Any]:
        """Return the mean over the ranks of each tensor of floats, and other values as they are."""
        chosen = [i for i, x in enumerate(values) if type(x) is Tensor and dtypes.is_float(x.dtype)]
        totals = sums.of(purpose, [self.weighted(values[index]) for index in chosen])
        means = dict(zip(chosen, totals, strict=True))
        return [means[i].astype(x.dtype) if i in means else x for i, x in enumerate(values)]


weight = Weight()
