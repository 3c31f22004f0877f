"""Write a form's instructions, and the loops over its rows and columns."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from gingham.plugin import DType, dtypes
from gingham.plugin.compiler import CONTIGUOUS, STRIDED, UNIFORM, Instruction, needed_by
from gingham_llvm_cpu.forms import Form
from gingham_llvm_cpu.functions import compute
from gingham_llvm_cpu.ir import INDEX, Function, Value, suffix
from gingham_llvm_cpu.shuffles import concatenated
from gingham_llvm_cpu.system import InstructionSet

Known = dict[int, Value]
"""The instructions that have been written, by index."""


class Columns(NamedTuple):
    """Some neighbours along the last axis. Lanes outside `mask` must not touch memory."""

    first: Value
    lanes: int
    mask: Value | None = None


class Row(NamedTuple):
    offsets: list[Value]  # For each pattern.
    number: Value | None = None


def lanes_of(instructions: InstructionSet) -> int:
    return instructions.vector_bytes // 4


def load(pointer: Value, dtype: DType, lanes: int = 1, mask: Value | None = None) -> Value:
    """Load neighbouring elements, or through a vector of pointers, scattered ones."""
    if dtype == "bool":
        return load(pointer, "uint8", lanes, mask).differs(0)
    if mask is None and pointer.lanes == 1:
        return pointer.load(dtype, lanes)
    function = pointer.function
    name, rest = _masked("load", "gather", pointer, dtype, lanes, mask)
    return function.call(name, *rest, function.constant(0, dtype, lanes), result=dtype, lanes=lanes)


def store(pointer: Value, value: Value, mask: Value | None = None) -> None:
    value = value.resized("uint8") if value.dtype == "bool" else value
    if mask is None and pointer.lanes == 1:
        pointer.store(value)
    else:
        name, rest = _masked("store", "scatter", pointer, value.dtype, value.lanes, mask)
        pointer.function.call(name, value, *rest)


def _masked(
    dense: str, scattered: str, pointer: Value, dtype: DType, lanes: int, mask: Value | None
) -> tuple[str, list[Value]]:
    function, kind = pointer.function, dense if pointer.lanes == 1 else scattered
    name = f"llvm.masked.{kind}.{suffix(dtype, lanes)}.{suffix(pointer.dtype, pointer.lanes)}"
    alignment = function.constant(dtypes.itemsize(dtype), "int32")
    return name, [pointer, alignment, mask or function.constant(1, "bool", lanes)]


def first_lanes(count: Value, lanes: int) -> Value:
    return count.function.constant([*range(lanes)], "int32", lanes) < count.resized("int32")


class Body:
    def __init__(
        self,
        function: Function,
        form: Form,
        instructions: InstructionSet,
        pointers: Value,
        numbers: Value,
    ) -> None:
        self.function, self.form, self.nest = function, form, form.nest
        self._instructions = instructions
        self.lanes = form.vectors * lanes_of(instructions)
        code, rank = form.nest.code, len(form.nest.extents)
        self.extents = [numbers[axis] for axis in range(rank)]
        self._strides = [
            [numbers[rank * (1 + p) + a] for a in range(rank)] for p in range(form.patterns)
        ]
        self._scalars = numbers.at(rank * (1 + form.patterns), INDEX)
        self._patterns = {each.at.offset: each.at.strides for each in code if each.at}
        slots = {each.detail for each in code if each.function in ("load", "store")}
        self._pointers = {slot: pointers.pointer(slot) for slot in sorted(slots)}
        self._groups = {index: group for group in form.interleaved for index in group}
        self.product: Callable[[Row, Columns], Value] | None = None

        self._along_row: list[bool] = []
        fixed: set[int] = set()
        for index, each in enumerate(code):
            moves = each.function == "product" or (each.at and each.at.strides[-1] != UNIFORM)
            follows = any(self._along_row[argument] for argument in each.arguments)
            self._along_row.append(
                not form.nest.reduced[-1] if each.function == "fold" else bool(moves or follows)
            )
            anywhere = each.function not in ("store", "fold", "product") and not (
                each.at and any(each.at.strides)
            )
            if anywhere and fixed.issuperset(each.arguments):
                fixed.add(index)
        self.origin = Row([function.constant(0)] * form.patterns)
        self.constants: Known = {}
        self.write(sorted(fixed), self.constants, self.origin)

    @contextlib.contextmanager
    def rows(self, axes: Sequence[int], start: Value, end: Value, base: Row) -> Iterator[Row]:
        """Loop over part of the flat index of some outer axes, without dividing as it goes."""
        function = self.function
        if not axes:
            with function.when(start < end):
                yield Row(base.offsets, start)
            return
        counters, rest = {}, start
        for axis in axes[:0:-1]:
            counters[axis] = function.variable(rest % self.extents[axis])
            rest = rest // self.extents[axis]
        counters[axes[0]] = function.variable(rest)
        last, number = axes[-1], function.variable(start)
        with function.repeat(lambda: number.get() < end):
            outer = self._moved(base, {axis: counters[axis].get() for axis in axes[:-1]})
            first = counters[last].get()
            shift = number.get() - first
            stop = function.least(end - shift, self.extents[last])
            with function.loop(first, stop) as index:
                yield Row(self._moved(outer, {last: index}).offsets, index + shift)
            number.set(stop + shift)
            counters[last].set(0)
            carry = function.constant(1)
            for axis in axes[-2::-1]:
                following = counters[axis].get() + carry
                wraps = following.equals(self.extents[axis])
                counters[axis].set(function.select(wraps, 0, following))
                carry = wraps.resized(INDEX)

    def _moved(self, row: Row, indices: dict[int, Value]) -> Row:
        offsets = list(row.offsets)
        for pattern, moves in self._patterns.items():
            for axis, index in indices.items():
                if moves[axis]:
                    offsets[pattern] = offsets[pattern] + index * self._strides[pattern][axis]
        return Row(offsets)

    def in_row(self, wanted: Sequence[int], known: Known, row: Row) -> Callable[[Columns], Known]:
        """Write what is the same all along a row, and return what writes the rest for a vector."""
        needed, known = needed_by(self.nest.code, wanted, known), dict(known)
        self.write([index for index in needed if not self._along_row[index]], known, row)

        def write(columns: Columns) -> Known:
            values = dict(known)
            self.write([index for index in needed if self._along_row[index]], values, row, columns)
            return values

        return write

    def along_row(
        self,
        wanted: Sequence[int],
        known: Known,
        row: Row,
        start: Value,
        end: Value,
        use: Callable[[Known, Columns], None] | None = None,
        given: Callable[[Columns], Known] | None = None,
    ) -> None:
        """Write `wanted` for columns `start` to `end`, and pass each vector's values to `use`."""
        function, lanes, known = self.function, self.lanes, dict(known)
        supplied = self.nest.indices_of("fold") if given else []
        needed = needed_by(self.nest.code, wanted, {*known, *supplied})
        once = [index for index in needed if not self._along_row[index]]
        self.write(once, known, row)
        if len(once) == len(needed) and use is None:
            return

        def write(columns: Columns) -> None:
            values = known | (given(columns) if given else {})
            self.write([index for index in needed if self._along_row[index]], values, row, columns)
            if use:
                use(values, columns)

        whole = start + ((end - start) & -lanes) if self.form.has_tail else end
        with function.loop(start, whole, lanes) as column:
            write(Columns(column, lanes))
        if self.form.has_tail and self._can_mask():
            with function.when(whole < end):
                write(Columns(whole, lanes, first_lanes(end - whole, lanes)))
        elif self.form.has_tail:
            with function.loop(whole, end) as column:
                write(Columns(column, 1))

    def _can_mask(self) -> bool:
        """Whether masks are native for this code. Elsewhere LLVM would branch for each lane."""
        narrowest = self._instructions.masked_bytes
        accesses = [
            each
            for index, each in enumerate(self.nest.code)
            if each.function in ("load", "store") and self._along_row[index]
        ]
        return bool(narrowest) and all(
            dtypes.itemsize(each.dtype) >= narrowest and self._is_dense(each) for each in accesses
        )

    def _moves(self, access: Instruction) -> int | None:
        """Return how an access moves along the row, or None if it gathers."""
        shifts = access.arguments[access.function == "store" :]
        assert access.at is not None
        return None if any(self._along_row[i] for i in shifts) else access.at.strides[-1]

    def _is_dense(self, access: Instruction) -> bool:
        return self._moves(access) == CONTIGUOUS

    def _is_strided(self, access: Instruction) -> bool:
        return self._moves(access) == STRIDED

    def write(
        self, indices: Sequence[int], known: Known, row: Row, columns: Columns | None = None
    ) -> None:
        for index in indices:
            each = self.nest.code[index]
            if index in self._groups and columns and columns.lanes > 1:
                known[index] = self._interleaved(index, known, row, columns)
            else:
                known[index] = self._value(each, [known[i] for i in each.arguments], row, columns)

    def _interleaved(self, index: int, known: Known, row: Row, columns: Columns) -> Value:
        """Move a group's whole stretch of memory at once. LLVM merges the repeated loads."""
        code, group, lanes = self.nest.code, self._groups[index], columns.lanes
        first, count = code[group[0]], len(group)
        start = self._pointers[first.detail].at(
            self._index(first, row, columns, False), first.dtype
        )
        if first.function == "load":
            whole = load(start, first.dtype, count * lanes)
            return whole.shuffled(range(group.index(index), count * lanes, count))
        if index == max(group):
            whole = concatenated([known[code[i].arguments[0]].spread(lanes) for i in group])
            store(
                start,
                whole.shuffled([n % count * lanes + n // count for n in range(count * lanes)]),
            )
        return known[code[index].arguments[0]]

    def _value(
        self, each: Instruction, operands: list[Value], row: Row, columns: Columns | None
    ) -> Value:
        function, dtype = self.function, each.dtype
        lanes, mask = (columns.lanes, columns.mask) if columns else (1, None)
        match each.function:
            case "literal":
                return function.constant(each.detail.value, dtype)
            case "number":
                return load(self._scalars.at(each.detail, INDEX), dtype)
            case "position":
                return (self._index(each, row, columns, True) + self._scalars[each.detail]).resized(
                    dtype
                )
            case "load" if columns and self._is_strided(each):
                places = self._each_lane(each, operands, row, columns)
                return function.vector([load(place, dtype) for place in places])
            case "store" if columns and self._is_strided(each):
                for lane, place in enumerate(self._each_lane(each, operands[1:], row, columns)):
                    store(place, operands[0].lane(lane))
                return operands[0]
            case "load":
                return load(self._address(each, operands, row, columns), dtype, lanes, mask)
            case "store":
                store(
                    self._address(each, operands[1:], row, columns), operands[0].spread(lanes), mask
                )
                return operands[0]
            case "product":
                assert self.product and columns
                return self.product(row, columns)
        return compute(each, operands, self._instructions)

    def _index(
        self, each: Instruction, row: Row, columns: Columns | None, each_lane: bool
    ) -> Value:
        assert each.at is not None
        offset, moves = row.offsets[each.at.offset], each.at.strides[-1]
        if columns is None or moves == UNIFORM:
            return offset
        stride = self._strides[each.at.offset][-1] if moves == STRIDED else 1
        first = offset + columns.first * stride
        if not each_lane:
            return first
        return (
            first + self.function.constant([*range(columns.lanes)], INDEX, columns.lanes) * stride
        )

    def _each_lane(
        self, each: Instruction, shifts: list[Value], row: Row, columns: Columns
    ) -> list[Value]:
        """Return a pointer for each lane. Taking them out of a vector would be twice as slow."""
        assert each.at is not None
        first, stride = self._address(each, shifts, row, columns), self._strides[each.at.offset][-1]
        return [first.at(stride * lane, each.dtype) for lane in range(columns.lanes)]

    def _address(
        self, each: Instruction, shifts: list[Value], row: Row, columns: Columns | None
    ) -> Value:
        index = self._index(each, row, columns, self._moves(each) is None)
        for shift in shifts:
            index = index + shift.resized(INDEX)
        return self._pointers[each.detail].at(index, each.dtype)
