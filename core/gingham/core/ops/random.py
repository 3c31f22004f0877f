"""Counter-based random bits: the same on every device, and free to fuse."""

from typing import Any

import numpy as np

from gingham.core.ops.elementwise import Elementwise
from gingham.core.ops.node import Node, register_op

_ROTATIONS = (13, 15, 26, 6, 17, 29, 16, 24)
_PARITY = 0x1BD11BDA
_ROUNDS = 20


def threefry(key_low: Any, key_high: Any, low: Any, high: Any) -> Any:
    """Mix uint32 words of any type that has the arithmetic and bitwise operators."""
    keys = (key_low, key_high, key_low ^ key_high ^ _PARITY)
    low, high = low + keys[0], high + keys[1]
    for index in range(_ROUNDS):
        rotation = _ROTATIONS[index % len(_ROTATIONS)]
        low = low + high
        high = ((high << rotation) | (high >> (32 - rotation))) ^ low
        if index % 4 == 3:
            injection = index // 4 + 1
            low = low + keys[injection % 3]
            high = high + (keys[(injection + 1) % 3] + injection)
    return low


@register_op
class RandomBits(Elementwise):
    """The first word of Threefry-2x32-20, from two words of key and two of counter."""

    takes, arity = ("uint32",), 4

    def reference(self, *words: np.ndarray) -> np.ndarray:
        return threefry(*words)

    def decompose(self, *words: Node) -> Node:
        return threefry(*words)

    def work(self, result: Node) -> int:
        return result.size  # Counted as one op, so that small initial weights need no compiler.
