"""Evenly spaced positions along an axis. A `range` would pin the extents that it is made of."""

from __future__ import annotations

from typing import NamedTuple

from gingham.core.extents.extent import as_index, joins_cases, larger, smaller


class Span(NamedTuple):
    start: int
    length: int
    step: int = 1

    @classmethod
    def between(cls, start: int, stop: int, step: int = 1) -> Span:
        if step == 0:
            raise ValueError("A step must not be zero.")
        return cls(start, larger(-((start - stop) // step), 0), step)

    @classmethod
    def of_slice(cls, key: slice, extent: int) -> Span:
        """Return what `range(extent)[key]` has."""
        step = 1 if key.step is None else as_index(key.step)
        low, high = (0, extent) if step > 0 else (-1, extent - 1)

        def placed(bound: int | None, default: int) -> int:
            if bound is None:
                return default
            is_negative = smaller(larger(-(bound := as_index(bound)), 0), 1)
            if type(bound) is int and abs(bound) >= 2**59:  # No axis is so long.
                return low if is_negative else high
            return larger(smaller(bound + is_negative * extent, high), low)

        first, last = (low, high) if step > 0 else (high, low)
        taken = cls.between(placed(key.start, first), placed(key.stop, last), step)
        if not joins_cases([taken.length]) and taken.length < 2:
            return cls(taken.start, 1) if taken.length else cls(0, 0)
        return taken._replace(start=larger(taken.start, 0))

    def part(self, inner: Span | None) -> Span:
        if inner is None:
            return self
        return Span(self.start + inner.start * self.step, inner.length, inner.step * self.step)
