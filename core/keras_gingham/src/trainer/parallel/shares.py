"""This rank's share of each batch, and its weight in a mean over the ranks."""

import zlib
from typing import Any, NamedTuple

import numpy as np
from keras.src import tree

from gingham.core import dtypes
from gingham.core.dtypes import DType
from gingham.distributed import World, current_world
from gingham.distributed.sums import Sums
from gingham.errors import warn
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
    whole: tuple[Examples, Any] | None = None
    """The examples, and the rows of them that the ranks divide."""


def cut_share(examples: Examples, rows: Any = ...) -> Share:
    """Return this rank's part of some rows."""
    examples.require_equal_rows()
    if not isinstance(rows, np.ndarray):
        rows = range(examples.rows)[slice(None) if rows is ... else rows]
    mine, count = _part_of(rows)
    return Share(examples.take(mine), count, (examples, rows))


def _part_of(rows: Any) -> tuple[Any, int]:
    """Return an index of this rank's rows, and their number. The first ranks take the odd ones."""
    each, odd = divmod(len(rows), world.size)
    start = world.rank * each + min(world.rank, odd)
    count = each + (world.rank < odd)
    return _as_index(rows[start : start + count] if count else rows[:1]), count


def _as_index(rows: Any) -> Any:
    return slice(rows.start, rows.stop) if isinstance(rows, range) else rows


def of_one_batch(purpose: str, share: Share) -> Share:
    """Return a share of rank 0's batch, if the ranks have shuffled or split their data apart."""
    if share.whole is None or len(set(world.meet(purpose, _checksum(*share.whole)))) == 1:
        return share
    if world.leads:
        warn(
            "The ranks have different batches, so rank 0 sends its own to all, which is slow. Give "
            "a seed to what shuffles or augments them. If each rank has data of its own, use "
            "keras.distribution.DataParallel(auto_shard_dataset=False)."
        )
    examples, rows = share.whole
    own = examples.take(_as_index(rows)) if world.leads else None
    batch, length = world.broadcast("sending a batch", (own, len(rows)))
    mine, count = _part_of(range(length))
    return Share(tree.map_structure(lambda x: x[mine], batch, none_is_leaf=False), count)


def _checksum(examples: Examples, rows: Any) -> int:
    """Of the first row and the last, so that its cost does not grow with the number of ranks."""
    ends = [examples.take(_as_index(end)) for end in (rows[:1], rows[-1:])]
    checksum = len(rows)
    for array in (x for x in tree.flatten(ends) if x is not None):
        is_text = array.dtype.kind in "OT"  # Its bytes are addresses.
        checksum = zlib.crc32(
            repr(array.tolist()).encode() if is_text else array.tobytes(), checksum
        )
    return checksum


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
