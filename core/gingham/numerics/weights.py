"""Tell what a model learns from what is fixed in its code."""

from __future__ import annotations

from typing import Any

from gingham.core.ops.graph import ancestors
from gingham.tensor.state import state_of
from gingham.tensor.tensor import Tensor


def is_weight(kernel: Any) -> bool:
    """Whether a filter is learnt. Others, such as a box of ones, often look for exact zeros."""
    if not isinstance(kernel, Tensor):
        return state_of(kernel) is not None
    if kernel.is_taped or kernel.traced_by is None:
        return kernel.is_taped
    return kernel.traced_by.any_is_read(ancestors([kernel.node]))
