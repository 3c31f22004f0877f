"""Sums of tensors over the ranks: a host op inside a compiled step, and done at once outside."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from gingham.core import dtypes
from gingham.core.dtypes import DType
from gingham.core.ops import Fusion, Node, Op, Spec, views
from gingham.distributed.world import World
from gingham.tensor import State, Tensor, apply, as_tensor, build, is_tracing, scalar, untraced

# Far past the size at which latency matters, and small enough that malloc reuses the memory.
BUCKET_BYTES = 16 * 2**20


@dataclass(frozen=True)
class AllReduce(Op):
    """A vector's sum over the ranks, and a token that is passed through.

    Each sum takes the token of the one before, so whatever the compilers of different devices
    reorder or drop, all the ranks make the same sums in the same order.
    """

    fusion = Fusion.HOST
    takes_out = True  # Faulting in fresh pages would take longer than the sum.
    world: World
    purpose: str

    def infer(self, vector: Node, token: Node) -> list[Spec]:
        return [vector.spec, token.spec]

    def reference(
        self, vector: np.ndarray, token: np.ndarray, out: list[np.ndarray] | None = None
    ) -> list[np.ndarray]:
        total, passed = out = out or [np.empty(vector.shape, vector.dtype), token.copy()]
        total[...], passed[...] = vector, token
        self.world.sum_in_place(self.purpose, total)
        return out

    def gradient(self, upstream: Any, result: Node, *inputs: Node) -> tuple[None, None]:
        """To each rank the sum is a constant, such as the count by which a loss is divided."""
        return None, None


class Sums:
    def __init__(self, world: World, bucket_bytes: int = BUCKET_BYTES) -> None:
        self._world, self._bucket_bytes = world, bucket_bytes
        with untraced():
            self._token = State(scalar(0, "int32"))  # As a variable, it is carried through loops.

    def of(self, purpose: str, tensors: Sequence[Tensor]) -> list[Tensor]:
        """Return the sum of each tensor over the ranks."""
        totals = list(tensors)
        for dtype, members in buckets([tensor.spec for tensor in tensors], self._bucket_bytes):
            parts = [tensors[member].astype(dtype).reshape([-1]) for member in members]
            total = self._sum(purpose, build(lambda *nodes: views.concatenate(nodes, 0), *parts))
            end = 0
            for member in members:
                spec = tensors[member].spec
                start, end = end, end + spec.size
                totals[member] = total[start:end].reshape(spec.shape).astype(spec.dtype)
        return totals

    def _sum(self, purpose: str, vector: Tensor) -> Tensor:
        if not is_tracing():  # Eager work may be put off, dropped or repeated.
            array = vector.numpy()
            self._world.sum_in_place(purpose, array)
            return as_tensor(array, vector.dtype)
        total, token = apply(AllReduce(self._world, purpose), vector, self._token.read())
        self._token.write(token)
        return total


def buckets(specs: Sequence[Spec], limit: int) -> Iterator[tuple[DType, list[int]]]:
    """Yield the dtype and the members of each bucket. Only a lone member may exceed `limit`."""
    filling: dict[DType, tuple[int, list[int]]] = {}
    for index, spec in enumerate(specs):
        if not spec.size:
            continue
        dtype = _dtype_in_transit(spec.dtype)
        size = spec.size * dtypes.itemsize(dtype)
        held, members = filling.get(dtype, (0, []))
        if members and held + size > limit:
            yield dtype, members
            held, members = 0, []
        members.append(index)
        filling[dtype] = held + size, members
    yield from ((dtype, members) for dtype, (_, members) in filling.items())


def _dtype_in_transit(dtype: DType) -> DType:
    """MPI has no sum of booleans or half floats."""
    if dtypes.itemsize(dtype) >= 4:
        return dtype
    return "float32" if dtypes.is_float(dtype) else "int32"
