"""Arithmetic on the sizes of tiles and groups."""


def ceiling(count: int, unit: int) -> int:
    return -(-count // unit)


def rounded_up(count: int, unit: int) -> int:
    return ceiling(count, unit) * unit


def power_above(count: int) -> int:
    return 1 << max(count - 1, 0).bit_length()


def power_below(count: int) -> int:
    return 1 << max(count.bit_length() - 1, 0)
