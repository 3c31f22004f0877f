"""Write a routine: the function that one group of threads runs for a kernel description."""

from __future__ import annotations

import contextlib
import hashlib
import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from gingham import dtypes
from gingham.dtypes import DType
from gingham.gpu.dialect import Dialect, stored_type

VECTOR = 4  # The widest that every dialect has.
SCRATCH_UNIT = 16  # Local memory is declared as float4, which aligns it for vectors.


class Operand(NamedTuple):
    dtype: DType
    is_written: bool
    alignment: int  # In bytes.
    is_aliased: bool  # Whether another operand is the same memory.


class Scalar(NamedTuple):
    type: str
    value: int


@dataclass(frozen=True)
class Routine:
    """It takes `group`, `lane`, `scratch` and `turn` if it needs them, operands, and scalars."""

    name: str
    text: str
    pointer_types: tuple[str, ...]
    scalars: tuple[Scalar, ...]
    groups: int
    threads: int
    scratch_bytes: int
    takes_turn: bool


def ceiling(count: int, unit: int) -> int:
    return -(-count // unit)


def power_above(count: int) -> int:
    return 1 << max(count - 1, 0).bit_length()


def power_below(count: int) -> int:
    return 1 << max(count.bit_length() - 1, 0)


def digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def linear(terms: Iterable[tuple[str, int]], offset: int = 0) -> str:
    """Return the sum of names times numbers, and `offset`."""
    parts = [name if scale == 1 else f"{name} * {scale}" for name, scale in terms if scale]
    return " + ".join(parts + [str(offset)] * bool(offset)) or "0"


class Lines:
    """Indented text."""

    def __init__(self) -> None:
        self._lines: list[str] = []
        self._indent = "  "

    def __str__(self) -> str:
        return "\n".join(self._lines)

    def line(self, text: str) -> None:
        self._lines.append(self._indent + text)

    @contextlib.contextmanager
    def block(self, head: str = "") -> Iterator[None]:
        self.line(f"{head} {{".lstrip())
        self._indent += "  "
        yield
        self._indent = self._indent[:-2]
        self.line("}")

    def only_if(self, *conditions: str) -> contextlib.AbstractContextManager[None]:
        """Open a block for the conditions that are not empty."""
        joined = " && ".join(filter(None, conditions))
        return self.block(f"if ({joined})" if joined else "")


class Writer(Lines):
    """A routine's body. `reach` bounds its positions, and so decides their type, `index`."""

    def __init__(self, dialect: Dialect, operands: Sequence[Operand], reach: int) -> None:
        super().__init__()
        self.dialect, self.operands = dialect, operands
        self.index = "int" if reach < 2**31 - 2**24 else "long"  # Loops overshoot by a step.
        self._numbers = itertools.count()
        self._scalars: dict[str, Scalar] = {}
        self._scratch_bytes, self._takes_turn = 0, False

    def name(self, hint: str) -> str:
        return f"{hint}_{next(self._numbers)}"

    def let(self, type: str, value: str, hint: str = "v") -> str:
        name = self.name(hint)
        self.line(f"{type} {name} = {value};")
        return name

    def position(self, value: str, hint: str = "i") -> str:
        return self.let(self.index, value, hint)

    def argument(self, value: int, hint: str, type: str = "") -> str:
        """Return a name for a number that stays out of the text, so that others can reuse it."""
        name = self.name(hint)
        self._scalars[name] = Scalar(type or self.index, value)
        return name

    def turn(self) -> str:
        """Return a name for the finished turns of the loop that the routine's launch runs."""
        self._takes_turn = True
        return "turn"

    def split(self, flat: str, inner_extents: Sequence[int | str]) -> list[str]:
        """Return the coordinates of a row-major position, given all extents but the first."""
        coordinates = []
        for extent in reversed(inner_extents):
            outer = self.position(f"(u{self.index})({flat}) / (u{self.index}){extent}")
            coordinates.append(self.position(f"({flat}) - {outer} * {extent}"))
            flat = outer
        return [flat if flat.isidentifier() else self.position(flat), *coordinates[::-1]]

    @contextlib.contextmanager
    def loop(
        self, start: int | str, stop: int | str, step: int = 1, unroll: int = 1
    ) -> Iterator[str]:
        name = self.name("i")
        self.line(self.dialect.unroll.format(count=unroll))
        with self.block(f"for ({self.index} {name} = {start}; {name} < {stop}; {name} += {step})"):
            yield name

    def scratch(self, dtype: DType, count: int, after: int = 0) -> str:
        """Return a pointer to `count` elements of local memory, `after` bytes into it."""
        self._scratch_bytes = max(self._scratch_bytes, after + count * dtypes.itemsize(dtype))
        pointer = f"{self.dialect.local_space} {stored_type(dtype)}*"
        return self.let(pointer, f"({pointer})(scratch + {after // SCRATCH_UNIT})", "shared")

    def width_at(self, operand: int, steps: Iterable[int], widest: int = VECTOR) -> int:
        """Return the widest vector that is aligned at every sum of multiples of `steps`."""
        dtype, _, alignment, _ = self.operands[operand]
        width = min(widest, alignment // dtypes.itemsize(dtype))
        for step in steps:
            while step % width:
                width //= 2
        return width

    def _outgrows_scratch(self, space: str, dtype: DType, width: int) -> bool:
        """Whether a vector needs more alignment than local memory has."""
        return space == self.dialect.local_space and width * dtypes.itemsize(dtype) > SCRATCH_UNIT

    def load(self, space: str, dtype: DType, pointer: str, at: str, width: int) -> list[str]:
        """Return the `width` neighbours that start at an aligned position."""
        type = stored_type(dtype)
        if width == 1:
            return [self.let(type, f"{pointer}[{at}]")]
        if self._outgrows_scratch(space, dtype, width):
            half = width // 2
            first = self.load(space, dtype, pointer, at, half)
            return first + self.load(space, dtype, pointer, f"{at} + {half}", half)
        name = self.let(f"{type}{width}", f"*({space} const {type}{width}*)({pointer} + ({at}))")
        return [f"{name}.{component}" for component in "xyzw"[:width]]

    def store(self, space: str, dtype: DType, pointer: str, at: str, values: Sequence[str]) -> None:
        type = stored_type(dtype)
        if len(values) == 1:
            self.line(f"{pointer}[{at}] = {values[0]};")
            return
        if self._outgrows_scratch(space, dtype, len(values)):
            half = len(values) // 2
            self.store(space, dtype, pointer, at, values[:half])
            self.store(space, dtype, pointer, f"{at} + {half}", values[half:])
            return
        items = ", ".join(f"({type}){value}" for value in values)
        vector = self.dialect.vector.format(type=f"{type}{len(values)}", items=items)
        self.line(f"*({space} {type}{len(values)}*)({pointer} + ({at})) = {vector};")

    def finish(self, kind: str, groups: int, threads: int) -> Routine:
        dialect = self.dialect
        types = [
            f"{dialect.global_space} {'const ' * (not each.is_written)}{stored_type(each.dtype)}*"
            for each in self.operands
        ]
        parameters = [f"{self.index} group", "int lane"]
        parameters += [f"{dialect.local_space} float4* scratch"] * bool(self._scratch_bytes)
        parameters += ["int turn"] * self._takes_turn
        for number, (type, operand) in enumerate(zip(types, self.operands, strict=True)):
            parameters.append(f"{type} {'' if operand.is_aliased else dialect.restrict} p{number}")
        parameters += [f"{scalar.type} {name}" for name, scalar in self._scalars.items()]
        rest = f"({', '.join(parameters)}) {{\n{self}\n}}\n"
        name = f"{kind}_{digest(rest)}"
        text, scalars = f"{dialect.routine} void {name}{rest}", tuple(self._scalars.values())
        needs = self._scratch_bytes, self._takes_turn
        return Routine(name, text, tuple(types), scalars, groups, threads, *needs)
