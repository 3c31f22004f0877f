"""The tensor: its values, variables' state, and what a thread is in the middle of."""

from gingham.tensor.context import is_tracing, untraced
from gingham.tensor.state import State
from gingham.tensor.tensor import Tensor, apply, as_tensor, build, flush, scalar

__all__ = [
    "State",
    "Tensor",
    "apply",
    "as_tensor",
    "build",
    "flush",
    "is_tracing",
    "scalar",
    "untraced",
]
