"""Find where a mask ends. Most of a cache is not yet filled, and a group need not walk that."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from gingham.compiler.kernels import View
from gingham.gpu.traits import GpuTraits
from gingham.kernel.builder import Builder
from gingham.kernel.statements import Array
from gingham.kernel.values import Number, Value, maximum, select

_IN_FLIGHT = 8


class MaskRows(NamedTuple):
    """The rows of a mask that a group's queries have."""

    array: Array
    view: View
    rows: Number
    at: Callable[[Value, Value], Value]  # From one of these rows, and a key.


def visible_keys(
    code: Builder, mask: MaskRows, keys: Value, threads: int, scratch: int, traits: GpuTraits
) -> Value:
    """Return a count of keys, beyond which all are hidden. The whole group must come here.

    It uses a word of local memory for each thread, from `scratch` bytes on.
    """
    (array, view, count, at), end = mask, code.variable("int32", 0, "end")
    width = (
        array.widest(view.offset, view.shape[3], *view.strides[:3]) if view.strides[3] == 1 else 1
    )
    with code.loop(code.thread * width, keys, threads * width) as key:
        is_seen = code.variable("bool", False, "is_seen")
        with code.loop(0, count if view.strides[2] else 1, unroll=_IN_FLIGHT) as row:
            for word in code.load_words(array, at(row, key), width):
                code.assign(is_seen, is_seen | word.differs(0))
        code.assign(end, select(is_seen, key.cast("int32") + width, end))
    lanes, ends = min(traits.subgroup_size, threads), code.local("int32", threads, scratch)
    code.assign(end, code.across_lanes(end, lanes, maximum))
    with code.when((code.thread % lanes).equals(0)):
        code.store(ends, code.thread // lanes, end)
    code.barrier()
    with code.loop(0, threads // lanes, unroll=_IN_FLIGHT) as other:
        code.assign(end, maximum(end, code.load(ends, other)))
    code.barrier()
    return code.position(end, "keys")
