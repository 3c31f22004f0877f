"""The template for a product of few rows, which reads each weight once, as it is stored.

A group owns a strip of columns for their whole depth, so it can run the epilogue. Its threads take
blocks of weights straight into registers, and add up their sums at the end in a fixed order.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from gingham import dtypes
from gingham.compiler.kernels import Anchored, View
from gingham.compiler.lowered import Anchor
from gingham.dtypes import DType
from gingham.gpu.sizes import ceiling, power_below
from gingham.gpu.templates.evaluation import Evaluation, reach_of
from gingham.gpu.templates.numbers import Numbers, bytes_for
from gingham.gpu.traits import GpuTraits
from gingham.kernel import functions
from gingham.kernel.builder import Builder
from gingham.kernel.statements import Array, Routine
from gingham.kernel.values import Value, Variable, call, constant, minimum
from gingham.ops import Node, Spec

BLOCK = 8
"""A thread's columns, and the fewest depths that it takes at a time: 16 bytes of half floats."""

_TWO_TO_23 = 0x4B000000  # As float32. Or-ing a code into it is quicker than converting the code.
_Sums = list[list[Variable]]


@dataclass(frozen=True)
class Gemv(Anchor):
    """`x @ weights`, in float32 or int32. `stored` and `packed_axis` are as in `QuantizedDot`."""

    rows: int
    depth: int
    columns: int
    width: int  # Of a group's strip.
    packed_axis: int | None
    stored: tuple[View, ...]

    @property
    def groups(self) -> int:
        return ceiling(self.columns, self.width)

    def infer(self, x: Node, *stored: Node) -> Spec:
        return Spec((self.rows, self.columns), "int32" if x.dtype == "int8" else "float32")


def argument_bytes(kernel: Anchored) -> int:
    return 4 + bytes_for(kernel.epilogue, are_fixed=True)


def write_gemv(kernel: Anchored, arrays: Sequence[Array], traits: GpuTraits) -> Routine:
    return _GemvWriter(kernel, arrays, traits.group_size).routine()


def read_run(code: Builder, array: Array, index: Value, count: int, *steps: int) -> list[Value]:
    """Return neighbours. `index` is a sum of multiples of `count` and of `steps`."""
    width = min(count, array.widest(*steps))
    return [
        x for first in range(0, count, width) for x in code.load_vector(array, index + first, width)
    ]


def as_float(value: Value, dtype: DType) -> Value:
    return functions.unpack(dtype, value) if dtype in dtypes.HALVES else value.cast("float32")


class _GemvWriter:
    def __init__(self, kernel: Anchored, arrays: Sequence[Array], threads: int) -> None:
        op = kernel.op
        assert isinstance(op, Gemv)
        self._op, self._epilogue, self._threads = op, kernel.epilogue, threads
        self._x_dtype = kernel.input_dtypes[0]
        self._sums: DType = "int32" if self._x_dtype == "int8" else "float32"
        reaches = [
            view.offset
            + sum(n * stride for n, stride in zip(view.shape, view.strides, strict=True))
            for view in op.stored
        ]
        self._code = code = Builder(arrays, max(reach_of(kernel.epilogue), *reaches))
        self._is_transposed = op.stored[0].strides[1] != 1
        self._across = min(op.width // BLOCK, threads)
        self._down = threads // self._across
        # Neighbouring threads read neighbouring weights.
        if self._is_transposed:
            self._vector, self._line = code.split(code.thread, [self._down])
        else:
            self._line, self._vector = code.split(code.thread, [self._across])
        # Twice the depths of narrow weights keep as many bytes on their way.
        is_narrow = dtypes.itemsize(op.stored[0].dtype) == 1 and op.rows == 1
        is_deep = op.depth % (2 * BLOCK) == 0 and op.depth >= 2 * BLOCK * self._down
        self._deep = 2 * BLOCK if is_narrow and is_deep else BLOCK
        self._partials = code.local(self._sums, threads * BLOCK)
        self._totals = code.local(
            self._sums, max(threads, BLOCK * self._across), 4 * threads * BLOCK
        )

    def routine(self) -> Routine:
        op, code, span = self._op, self._code, self._across * BLOCK
        with code.loop(0, op.width, span) as passed:  # Once, unless groups are very small.
            left = code.position(code.group * op.width + passed, "left")
            column = code.position(left + self._vector * BLOCK, "column")
            totals = self._zeros()
            with (
                code.when(column < op.columns),
                code.loop(self._line * self._deep, op.depth, self._down * self._deep) as k,
            ):
                self._block(totals, k, column)
            for row, sums in enumerate(totals):
                self._finish(row, sums, left)
        return code.finish("gemv", op.groups, self._threads)

    def _zeros(self) -> _Sums:
        rows = range(self._op.rows)
        return [[self._code.variable(self._sums, 0, "sum") for _ in range(BLOCK)] for _ in rows]

    def _block(self, totals: _Sums, k: Value, column: Value) -> None:
        op, code = self._op, self._code
        weights = self._weights(k, column)
        xs = []
        for row in range(op.rows):
            run = read_run(code, code.arrays[0], k + row * op.depth, self._deep, op.depth)
            is_exact = self._sums == "int32"
            xs.append(
                [code.let(x.cast("int32") if is_exact else as_float(x, self._x_dtype)) for x in run]
            )
        if len(op.stored) == 1:
            self._multiply(totals, xs, weights)
            return

        view = op.stored[3]
        if view.strides == (1,):
            groups = read_run(code, code.arrays[4], k + view.offset, self._deep, view.offset)
        else:
            places = [(k + line) * view.strides[0] + view.offset for line in range(self._deep)]
            groups = [code.load(code.arrays[4], place) for place in places]
        scaling = self._scaling(groups[0], column)
        differences = constant(0, "int32")
        for group in groups[1:]:
            differences |= group ^ groups[0]
        with code.when(differences.equals(0)):  # The zero and the scale can wait for the sums.
            sums = self._zeros()
            self._multiply(sums, xs, weights)
            for row, own, x in zip(totals, sums, xs, strict=True):
                whole = code.let(sum(x[1:], x[0]))
                for total, part, (scale, zero) in zip(row, own, scaling, strict=True):
                    code.assign(total, call("fma", call("fma", -zero, whole, part), scale, total))
        with code.otherwise():
            for line, (group, codes) in enumerate(zip(groups, weights, strict=True)):
                pairs = zip(codes, self._scaling(group, column), strict=True)
                scaled = [code.let((each - zero) * scale) for each, (scale, zero) in pairs]
                self._multiply(totals, [x[line : line + 1] for x in xs], [scaled])

    def _multiply(self, totals: _Sums, xs: list[list[Value]], weights: list[list[Value]]) -> None:
        for line, vector in enumerate(weights):
            for index, weight in enumerate(map(self._code.let, vector)):
                for row, x in zip(totals, xs, strict=True):
                    terms = x[line], weight, row[index]
                    is_exact = self._sums == "int32"
                    total = terms[0] * terms[1] + terms[2] if is_exact else call("fma", *terms)
                    self._code.assign(row[index], total)

    def _columns(self, column: Value) -> list[Value]:
        """Past the last column, whose sums are dropped, the last is read again."""
        last, is_whole = self._op.columns - 1, self._op.columns % BLOCK == 0
        return [column + n if is_whole else minimum(column + n, last) for n in range(BLOCK)]

    def _weights(self, k: Value, column: Value) -> list[list[Value]]:
        """Return a block by depth and then by column, before any scaling."""
        view, axis = self._op.stored[0], self._op.packed_axis
        line = k // 2 if axis == 0 else k
        lines = self._deep // 2 if axis == 0 else self._deep
        if self._is_transposed:
            stride = view.strides[1]
            runs = [self._codes(n * stride + line, lines, stride) for n in self._columns(column)]
            return [list(each) for each in zip(*runs, strict=True)]
        stride = view.strides[0]
        start, count = (column // 2, BLOCK // 2) if axis == 1 else (column, BLOCK)
        runs = [self._codes((line + n) * stride + start, count, stride) for n in range(lines)]
        return [run[half::2] for run in runs for half in (0, 1)] if axis == 0 else runs

    def _codes(self, index: Value, count: int, stride: int) -> list[Value]:
        """Return the weights in `count` neighbouring elements."""
        code, view, array = self._code, self._op.stored[0], self._code.arrays[1]
        if dtypes.is_float(view.dtype):
            run = read_run(code, array, index + view.offset, count, view.offset, stride)
            return [as_float(each, view.dtype) for each in run]
        width = min(count, array.widest(view.offset, stride))
        bits = 8 if self._op.packed_axis is None else 4
        bias, weights = 2 ** (bits - 1) if view.dtype == "int8" else 0, []
        for first in range(0, count, width):
            for word in code.load_words(array, index + view.offset + first, width):
                shifts = range(0, 8 * dtypes.itemsize(word.dtype), bits)
                unsigned = code.let(word.cast("uint32") ^ sum(bias << shift for shift in shifts))
                fields = [unsigned >> shift & 2**bits - 1 for shift in shifts]
                if self._sums == "int32":
                    weights += [field.cast("int32") - bias for field in fields]
                else:
                    weights += [
                        (x | _TWO_TO_23).bitcast("float32") - (2**23 + bias) for x in fields
                    ]
        return weights

    def _scaling(self, group: Value, column: Value) -> list[tuple[Value, Value]]:
        """Return each column's scale and zero."""
        code, tables = self._code, []
        for array, view in zip(code.arrays[2:4], self._op.stored[1:3], strict=True):
            start = group.cast(code.index) * view.strides[0] + view.offset
            if view.strides[1] == 1 and self._op.columns % BLOCK == 0:
                run = read_run(code, array, start + column, BLOCK, view.offset, view.strides[0])
            else:
                run = [code.load(array, start + n * view.strides[1]) for n in self._columns(column)]
            tables.append([as_float(each, view.dtype) for each in run])
        return list(zip(*tables, strict=True))

    def _finish(self, row: int, sums: Sequence[Value], left: Value) -> None:
        """Add up the threads' sums in two rounds, and run the epilogue on them."""
        code, threads, span = self._code, self._threads, self._across * BLOCK
        helpers = max(1, threads // span)

        def total_of(array: Array, first: Value, count: int, step: int) -> Value:
            total = code.variable(self._sums, 0, "total")
            with code.loop(0, count, unroll=power_below(min(count, BLOCK))) as turn:
                code.assign(total, total + code.load(array, first + turn * step))
            return code.let(total)

        code.store_vector(self._partials, self._line * span + self._vector * BLOCK, sums)
        code.barrier()
        with code.loop(code.thread, helpers * span, threads) as own:
            part = total_of(self._partials, own, self._down // helpers, helpers * span)
            code.store(self._totals, own, part)
        code.barrier()
        with code.loop(code.thread, minimum(span, self._op.columns - left), threads) as own:
            nest, numbers = self._epilogue, Numbers(code, are_fixed=True)
            outer = code.split(code.position(row), nest.extents[1:-1]) if nest.extents[1:] else []
            coordinates = dict(enumerate([*outer, code.position(left + own)]))
            total = [total_of(self._totals, own, helpers, span)]
            products = dict.fromkeys(nest.indices_of("product"), total)
            Evaluation(numbers, nest, 1, coordinates, {**products}).run(nest.indices_of("store"))
