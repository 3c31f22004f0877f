"""What a GPU asks of the compiler."""

from __future__ import annotations

from collections.abc import Sequence

from gingham.compiler import Target
from gingham.compiler.costs import CostModel
from gingham.compiler.kernels import Nest
from gingham.compiler.lowered import Contract
from gingham.compiler.program import Step
from gingham.devices import Device
from gingham.dtypes import DType
from gingham.gpu import nests, tiling
from gingham.gpu.merging import merge
from gingham.gpu.traits import GpuTraits


class GpuTarget(Target):
    # A block is far longer work than its launches, in a small part of any GPU's memory.
    costs = CostModel(most_scores=2**27)
    alignment = 256  # A whole number of cache lines on any GPU.

    def __init__(self, device: Device, traits: GpuTraits) -> None:
        super().__init__(device)
        self._traits = traits

    def split_k(self, product: Contract, dtype: DType) -> int:
        batch, rows, columns, depth = product.sizes
        problem = tiling.Problem(batch, rows, columns, depth, 1, dtype)
        return tiling.split_k(problem, self._traits)

    def reduction_parts(self, nest: Nest) -> int:
        return nests.reduction_parts(nest, self._traits)

    def arrange(self, steps: Sequence[Step]) -> Sequence[Step]:
        return merge(steps, self._traits)
