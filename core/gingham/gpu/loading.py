"""Bring a contraction's operands from global memory into panels, by way of registers."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from gingham import dtypes
from gingham.compiler.lowered import Axis, Contract
from gingham.gpu.dialect import TYPES
from gingham.gpu.tiling import Tiling
from gingham.gpu.writer import VECTOR, Writer, linear, power_above

_LINE_BYTES = 128  # Neighbouring threads fetch at least this much of a row, if it has that.


@dataclass(frozen=True)
class Axes:
    """A group of a contraction's axes, as one operand steps through them."""

    extents: tuple[int, ...]
    strides: tuple[int, ...]

    @classmethod
    def of(cls, axes: Sequence[Axis], side: int) -> Axes:
        axes = axes or [Axis(1, 0, 0)]
        return cls(tuple([axis.extent for axis in axes]), tuple([axis[1 + side] for axis in axes]))

    @property
    def span(self) -> int:
        return sum(n * abs(stride) for n, stride in zip(self.extents, self.strides, strict=True))

    def offset(self, writer: Writer, flat: str) -> str:
        coordinates = writer.split(flat, self.extents[1:])
        return writer.position(linear(zip(coordinates, self.strides, strict=True)), "offset")


def operand_axes(product: Contract, side: int) -> list[Axes]:
    """Return an operand's batch, its rows or columns, and its depth."""
    groups = (product.batch, (product.rows, product.columns)[side], product.depth)
    return [Axes.of(group, side) for group in groups]


class Loader:
    """Moves one operand from global memory to registers, and from there to its panel.

    Rows past the end repeat the first, since their sums are dropped. Depth past the end is zero.
    """

    def __init__(self, writer: Writer, tiling: Tiling, product: Contract, side: int) -> None:
        self._writer, self._tiling, self._side = writer, tiling, side
        self._batch, self._own, self._depth = operand_axes(product, side)
        self._start = (product.left_offset, product.right_offset)[side]
        self._is_ragged = product.sizes[3] % tiling.tile.depth != 0
        extent, depth = tiling.tile[side], tiling.tile.depth

        # Half floats that are staged as they are travel in pairs, eight to a vector.
        is_narrow = tiling.inner.staged_dtype(tiling.dtype) == "uint16"

        def merit(axes: Axes, other: Axes) -> tuple[int, float]:
            steps = (self._start, axes.extents[-1], *axes.strides[:-1], *other.strides)
            width = writer.width_at(side, (*steps, *self._batch.strides), VECTOR << is_narrow)
            stride = abs(axes.strides[-1]) or float("inf")
            return width if axes.strides[-1] == 1 else 1, -stride

        by_depth, by_own = merit(self._depth, self._own), merit(self._own, self._depth)
        self._along_depth = by_depth >= by_own
        width = max(by_depth, by_own)[0]
        self._is_paired = is_narrow and width >= VECTOR
        self._dtype = "uint32" if self._is_paired else writer.operands[side].dtype
        self.panel = tiling.inner.panel(extent, depth, self._along_depth)
        # Where only the panel lies along the depth, a thread transposes a run of four vectors.
        self._run = run = VECTOR if self.panel.depth_stride == 1 and not self._along_depth else 1

        # Threads form a grid, in which as few as can be have several depths to locate.
        fast, slow = (depth, extent) if self._along_depth else (extent, depth)
        lines = power_above(slow // run)
        wanted = max(tiling.threads // lines, _LINE_BYTES // dtypes.itemsize(tiling.dtype) // width)
        across = min(power_above(fast // width), wanted, tiling.threads)
        down = min(tiling.threads // across, lines)
        self._is_needed = f"lane < {down * across}" * (down * across < tiling.threads)
        line, vector = writer.split("lane", [across])
        fasts = writer.position(f"{vector} * {width}"), range(0, fast, across * width)
        slows = writer.position(f"{line} * {run}"), range(0, slow, down * run)
        (self._own_lane, self._own_steps), (self._depth_lane, self._depth_steps) = (
            (slows, fasts) if self._along_depth else (fasts, slows)
        )
        self._bases: dict[int, str] = {}
        type, count = TYPES[self._dtype], width >> self._is_paired
        self._registers = {
            (own, deep + turn): [writer.let(type, "0", "next") for _ in range(count)]
            for own in self._own_steps
            for deep in self._depth_steps
            for turn in range(self._run)
        }

    def aim(self, batch: str, first: str, count: str) -> None:
        """Locate this thread's rows or columns, in a tile that starts at `first`."""
        writer = self._writer
        start = f"{self._start} + {self._batch.offset(writer, batch)}"
        for step in self._own_steps:
            own = writer.position(f"{first} + {self._own_lane} + {step}")
            offset = self._own.offset(writer, f"{own} < {count} ? {own} : 0")
            self._bases[step] = writer.position(f"{start} + {offset}", "base")

    def _is_in_tile(self, own: int) -> str:
        """Return the condition for a step that only some threads have, in a trimmed tile."""
        left = self._own_steps.stop - own
        return f"{self._own_lane} < {left}" * (left < self._own_steps.step)

    def fetch(self, first: str, stop: str) -> None:
        writer, axes = self._writer, self._depth
        inner_extent = axes.extents[-1] if axes.extents[1:] else 0
        is_straight = inner_extent % self._tiling.tile.depth == 0
        common = axes.offset(writer, first) if is_straight else ""
        together = self._run if axes.extents[-1] % self._run == 0 else 1
        for deep in sorted({deep // together * together for _, deep in self._registers}):
            within = f"({self._depth_lane} + {deep})"
            is_inside = f"{first} + {within} < {stop}" * self._is_ragged
            places = [(own, turn) for turn in range(together) for own in self._own_steps]
            for own, turn in places if is_inside else ():
                writer.line(" = ".join([*self._registers[own, deep + turn], "0;"]))
            with writer.only_if(self._is_needed, is_inside):
                if is_straight:
                    offset = f"{common} + {within} * {axes.strides[-1]}"
                else:
                    offset = axes.offset(writer, f"{first} + {within}")
                for own, turn in places:
                    at = f"{self._bases[own]} + {offset}"
                    with writer.only_if(self._is_in_tile(own)):
                        self._load(self._registers[own, deep + turn], at, turn * axes.strides[-1])

    def _load(self, names: list[str], at: str, further: int) -> None:
        writer, pointer = self._writer, linear([(f"p{self._side}", 1)], further)
        values = writer.load(
            writer.dialect.global_space, self._dtype, f"({pointer})", at, len(names)
        )
        for name, value in zip(names, values, strict=True):
            writer.line(f"{name} = {value};")

    def stage(self, pointer: str) -> None:
        writer, inner, dtype = self._writer, self._tiling.inner, self._tiling.dtype
        staged = self._dtype if self._is_paired else inner.staged_dtype(dtype)
        for own in self._own_steps:
            with writer.only_if(self._is_needed, self._is_in_tile(own)):
                for own_step, depth_step, names in self._vectors(own):
                    at = self.panel.at(self._own_lane, own_step, self._depth_lane, depth_step)
                    values = [inner.staged(writer, dtype, name) for name in names]
                    writer.store(writer.dialect.local_space, staged, pointer, at, values)

    def _vectors(self, own: int) -> Iterator[tuple[int, int, list[str]]]:
        """Yield the registers that are neighbours in the panel, with the steps to the first."""
        for deep in self._depth_steps:
            if self._run > 1:
                run = [self._registers[own, deep + turn] for turn in range(self._run)]
                for lane, names in enumerate(zip(*run, strict=True)):
                    yield own + lane, deep, [*names]
            elif self._along_depth and self.panel.depth_stride != 1:
                for lane, name in enumerate(self._registers[own, deep]):
                    yield own, deep + lane, [name]
            else:
                yield own, deep, self._registers[own, deep]
