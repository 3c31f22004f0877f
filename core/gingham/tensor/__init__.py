"""Tensors, variables' state, tracing, gradients and control flow."""

from gingham.tensor.batching import vmap
from gingham.tensor.context import is_tracing, untraced
from gingham.tensor.control import cond, custom_gradient, remat, scan, switch, while_loop
from gingham.tensor.gradients import grad, value_and_grad
from gingham.tensor.jacobians import jacobian, jvp, vjp
from gingham.tensor.jit import jit
from gingham.tensor.methods import add_to_tensors
from gingham.tensor.state import State
from gingham.tensor.tensor import Tensor, apply, as_tensor, build, flush, scalar
from gingham.tensor.tracing import Trace

__all__ = [
    "State",
    "Tensor",
    "Trace",
    "apply",
    "as_tensor",
    "build",
    "cond",
    "custom_gradient",
    "flush",
    "grad",
    "is_tracing",
    "jacobian",
    "jit",
    "jvp",
    "remat",
    "scalar",
    "scan",
    "switch",
    "untraced",
    "value_and_grad",
    "vjp",
    "vmap",
    "while_loop",
]

add_to_tensors()
