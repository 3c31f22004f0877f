"""Functions of functions: `jit`, gradients, `vmap`, loops and branches."""

from gingham.transforms.batching import vmap
from gingham.transforms.control import cond, custom_gradient, remat, scan, switch, while_loop
from gingham.transforms.gradients import grad, value_and_grad
from gingham.transforms.jacobians import jacobian, jvp, vjp
from gingham.transforms.jit import jit
from gingham.transforms.tracing import Trace

__all__ = [
    "Trace",
    "cond",
    "custom_gradient",
    "grad",
    "jacobian",
    "jit",
    "jvp",
    "remat",
    "scan",
    "switch",
    "value_and_grad",
    "vjp",
    "vmap",
    "while_loop",
]
