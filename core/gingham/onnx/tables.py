"""Arrays that NumPy works out from extents, such as the positions that a resize reads."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from gingham.core.extents import is_open
from gingham.core.ops import Fusion, Op, Spec
from gingham.onnx.elements import constant
from gingham.onnx.limits import require_table
from gingham.tensor import Tensor, apply

Maker = Callable[..., list[np.ndarray]]


@dataclass(frozen=True)
class Tables(Op):
    make: Maker
    arguments: tuple[Hashable, ...]
    specs: tuple[Spec, ...]
    fusion = Fusion.HOST

    def infer(self) -> list[Spec]:
        return list(self.specs)

    def reference(self) -> list[np.ndarray]:
        given: tuple[Any, ...] = self.arguments
        return _made(self.make, *[x.__class__(x) if is_open([x]) else x for x in given])


@functools.lru_cache(16)
def _made(make: Maker, *arguments: Hashable) -> list[np.ndarray]:
    return make(*arguments)


def tables(specs: Sequence[Spec], make: Maker, old: int, *others: Hashable) -> list[Tensor]:
    """Return `make(old, *others)`: as constants, or if an extent is open, as each run's own.

    `old` is the extent of the axis that the tables read.
    """
    arguments = old, *others
    for spec in specs:
        require_table(spec.shape, old)
    if is_open(arguments):
        return apply(Tables(make, arguments, tuple(specs)))
    return list(map(constant, make(*arguments)))
