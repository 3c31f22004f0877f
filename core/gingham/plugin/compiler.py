"""The compiler: a `Target` steers `plan`, which gives programs of steps that launch kernels."""

from gingham.compiler import Target, plan
from gingham.compiler.affine import Affine
from gingham.compiler.costs import CostModel, decided
from gingham.compiler.forms import CONTIGUOUS, STRIDED, UNIFORM, Form, separate
from gingham.compiler.kernels import (
    COMBINERS,
    Anchored,
    CompositeKernel,
    Instruction,
    Kernel,
    Nest,
    Scattering,
    View,
    carried_as,
    needed_by,
)
from gingham.compiler.lowered import (
    Anchor,
    Axis,
    Contract,
    Dense,
    MatrixProduct,
    Strided,
    source_and_layout,
    strided,
    unreshaped,
)
from gingham.compiler.program import Branch, Call, Launch, Loop, Place, Plan, Program, Step, walk
from gingham.compiler.report import profiles

__all__ = [
    "COMBINERS",
    "CONTIGUOUS",
    "STRIDED",
    "UNIFORM",
    "Affine",
    "Anchor",
    "Anchored",
    "Axis",
    "Branch",
    "Call",
    "CompositeKernel",
    "Contract",
    "CostModel",
    "Dense",
    "Form",
    "Instruction",
    "Kernel",
    "Launch",
    "Loop",
    "MatrixProduct",
    "Nest",
    "Place",
    "Plan",
    "Program",
    "Scattering",
    "Step",
    "Strided",
    "Target",
    "View",
    "carried_as",
    "decided",
    "needed_by",
    "plan",
    "profiles",
    "separate",
    "source_and_layout",
    "strided",
    "unreshaped",
    "walk",
]
