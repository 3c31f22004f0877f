"""The kernel IR: a `Builder` writes a routine with `Value`s, and a renderer reads `statements`."""

from gingham.kernel import statements
from gingham.kernel.builder import Builder
from gingham.kernel.functions import apply, pack, unpack
from gingham.kernel.matrices import Fragment, Matrix, MatrixUnit
from gingham.kernel.statements import Argument, Array, Kernel, Routine
from gingham.kernel.values import (
    PORTABLE,
    Value,
    Variable,
    call,
    constant,
    maximum,
    minimum,
    select,
)

__all__ = [
    "PORTABLE",
    "Argument",
    "Array",
    "Builder",
    "Fragment",
    "Kernel",
    "Matrix",
    "MatrixUnit",
    "Routine",
    "Value",
    "Variable",
    "apply",
    "call",
    "constant",
    "maximum",
    "minimum",
    "pack",
    "select",
    "statements",
    "unpack",
]
