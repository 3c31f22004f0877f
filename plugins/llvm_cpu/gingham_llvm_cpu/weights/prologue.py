"""Fill the panels of a GEMM from weights as they are stored."""

from __future__ import annotations

from collections.abc import Callable

from gingham_llvm_cpu.functions import pack
from gingham_llvm_cpu.ir import INDEX, POINTER, Module, Value
from gingham_llvm_cpu.shuffles import as_words
from gingham_llvm_cpu.units import RIGHT, Unit
from gingham_llvm_cpu.weights.formats import Format, Matrix, Reader

_LINES = 16  # Decoded a vector of columns at a time, while as many more are fetched.


def prologue_source(format: Format, unit: Unit) -> str:
    """It takes a range of words of depth, one of columns, and the panels with their stride."""
    module = Module()
    function = module.function("kernel", POINTER, POINTER, *[INDEX] * 4, POINTER, INDEX)
    pointers, numbers, first, deep, left, wide, panels, panel_stride = function.arguments
    matrix = Matrix(*[numbers[index] for index in range(len(Matrix._fields))])
    reader = Reader(format, unit.instructions, pointers, matrix)
    width, lanes, depths = unit.width, reader.lanes, unit.depths
    step, end = max(format.step, depths), (first + deep) * depths
    block = deep * depths + step if format.is_transposed else _LINES * format.step
    ahead = matrix.stride * (lanes if format.is_transposed else _LINES)
    with (
        function.loop(first * depths & -step, end, block) as top,
        function.loop(0, wide, lanes) as vector,
    ):
        # A vector that would pass the last column is read and written further left. Lanes that then
        # fall before their line land on lanes past the last column, or between panels.
        column = function.least(left + vector, matrix.columns - lanes)
        panel = panels.at(vector // width * panel_stride)
        lines = panel.at(column - left - (vector & -width) - first * width, format.sums)
        scaled = _scaler(reader, column)
        with function.loop(top, function.least(top + block, end), step) as depth:
            codes = []
            for skipped in range(0, step, format.step):
                reader.prefetch(depth + skipped, column, lanes, ahead)
                codes += reader.factors(reader.address(depth + skipped, column), depth + skipped)
            for offset in range(0, step, depths):
                word = (depth + offset) >> (depths - 1)
                with function.when((word - first).bits_as("uint64") < deep):
                    weights = [scaled(codes[n], depth + n) for n in range(offset, offset + depths)]
                    if (
                        format.packed_axis == 0 and offset % 2
                    ):  # Padding may have an infinite scale.
                        weights = [function.select(depth + offset < matrix.depth, weights[0], 0)]
                    lines.at(word * width, unit.sums).store(_word(weights, unit))
    return str(module)


def _word(weights: list[Value], unit: Unit) -> Value:
    if unit.depths == 1:
        return weights[0]
    return as_words([pack(x, unit.factors[RIGHT], unit.instructions) for x in weights], unit.sums)


def _scaler(reader: Reader, column: Value) -> Callable[[Value, Value], Value]:
    """Return what turns codes into weights. It keeps a group's scales until the group changes."""
    if not reader.format.scaling:
        return lambda codes, depth: codes
    function = reader.function
    current = function.variable(function.constant(-1, "int32"))
    scale, zero = (
        function.variable(function.constant(0, "float32", reader.lanes)) for _ in range(2)
    )

    def scaled(codes: Value, depth: Value) -> Value:
        group = reader.groups(depth).load("int32")
        with function.when(group.differs(current.get())):
            for variable, value in zip(
                (scale, zero), reader.scale_and_zero(group, column), strict=True
            ):
                variable.set(value)
            current.set(group)
        return (codes - zero.get()) * scale.get()

    return scaled
