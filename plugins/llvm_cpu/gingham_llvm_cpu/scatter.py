"""Scatter. Each task owns some rows of the target and reads every index, so no two collide."""

from __future__ import annotations

from gingham.plugin import DType
from gingham.plugin.compiler import COMBINERS, Scattering
from gingham_llvm_cpu.body import load, store
from gingham_llvm_cpu.costs import Costs
from gingham_llvm_cpu.functions import FUNCTIONS
from gingham_llvm_cpu.ir import INDEX, Module, Value
from gingham_llvm_cpu.tasks import KERNEL, Job


def scatter_job(kernel: Scattering, costs: Costs) -> Job:
    is_large = kernel.outer * kernel.count * kernel.inner >= costs.task_cycles
    tasks = costs.threads if is_large and kernel.inner >= 16 else 1
    settings = kernel.kind, kernel.dtype, kernel.index_dtype, costs.lanes
    return Job(
        scatter_source,
        settings,
        [kernel.outer, kernel.rows, kernel.count, kernel.inner, tasks],
        tasks,
    )


def scatter_source(kind: str, dtype: DType, index_dtype: DType, lanes: int) -> str:
    module = Module()
    function = module.function("kernel", *KERNEL)
    pointers, numbers, _, task = function.arguments
    target, indices, updates = map(pointers.pointer, range(3))
    outer, rows, count, inner, tasks = (numbers[index] for index in range(5))
    first, last = rows * task // tasks, rows * (task + 1) // tasks

    def apply(
        destination: Value, source: Value, start: Value | int, end: Value, width: int
    ) -> None:
        with function.loop(start, end, width) as column:
            value, place = (
                load(source.at(column, dtype), dtype, width),
                destination.at(column, dtype),
            )
            if kind != "replace":
                value = FUNCTIONS[COMBINERS[kind]](load(place, dtype, width), value)
            store(place, value)

    with function.loop(0, outer) as block, function.loop(0, count) as number:
        row = indices.at(number, index_dtype).load(index_dtype).resized(INDEX)
        with function.when((row >= first) & (row < last)):
            destination = target.at((block * rows + row) * inner, dtype)
            source = updates.at((block * count + number) * inner, dtype)
            apply(destination, source, 0, inner & -lanes, lanes)
            apply(destination, source, inner & -lanes, inner, 1)
    return str(module)
