"""Arithmetic on the sizes of tiles and groups."""

from gingham.core.extents import deferred, example_of, is_open


def ceiling(count: int, unit: int) -> int:
    return -(-count // unit)


def rounded_up(count: int, unit: int) -> int:
    return ceiling(count, unit) * unit


def power_above(count: int) -> int:
    return 1 << max(count - 1, 0).bit_length()


def typical(extent: int) -> int:
    """Return the number to choose a tile by. An open extent's is round, to fit no one example."""
    return power_above(example_of(extent)) if is_open([extent]) else extent


def highest(*numbers: int) -> int:
    """`max`, which leaves no guard."""
    return deferred(max, 0, *dict.fromkeys(numbers))


def hold_below(size: int, limit: float) -> None:
    """Keep a plan from the sizes at which an open number would pass a limit, by leaving a guard."""
    if is_open([size]):
        bool(size <= limit)


def power_below(count: int) -> int:
    return 1 << max(count.bit_length() - 1, 0)
