"""Small matrices that the lanes of a subgroup hold between them, for a GPU's matrix unit."""

from __future__ import annotations

from typing import Literal, NamedTuple

from gingham.core.dtypes import HALVES, DType
from gingham.kernel.values import Variable

MatrixRole = Literal["left", "right", "sum"]


class MatrixUnit(NamedTuple):
    """What a device multiplies at once: `lanes` neighbouring threads, all on the same path."""

    rows: int
    columns: int
    depth: int
    lanes: int

    def fragment(self, role: MatrixRole, dtype: DType) -> Fragment:
        if dtype != "float32" and (role == "sum" or dtype not in HALVES):
            raise TypeError(f"A matrix unit has no {role} of {dtype}.")
        return Fragment(self, role, dtype)


class Fragment(NamedTuple):
    """The type of a matrix: one of a unit's two factors, or its sums."""

    unit: MatrixUnit
    role: MatrixRole
    dtype: DType

    @property
    def rows(self) -> int:
        return self.unit.depth if self.role == "right" else self.unit.rows

    @property
    def columns(self) -> int:
        return self.unit.depth if self.role == "left" else self.unit.columns

    @property
    def share(self) -> int:
        """How many elements fall to each lane."""
        return self.rows * self.columns // self.unit.lanes


class Matrix(Variable):
    """A variable that only the statements for matrices can use."""

    __slots__ = ("fragment",)

    def __init__(self, name: str, fragment: Fragment) -> None:
        super().__init__("name", "matrix", name)
        self.fragment = fragment
