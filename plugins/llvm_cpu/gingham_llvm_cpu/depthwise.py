"""Depthwise convolutions with large windows, which use each loaded vector for a whole row of taps.

A task copies a block of the image, with its padding, into one plane for each vector of channels.
Pixels whose channels are a multiple of the page size apart would otherwise evict each other.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple, SupportsIndex

from gingham.plugin import Node, Shape, Spec, nodes, ops
from gingham.plugin.compiler import Anchor, Dense
from gingham.plugin.nodes import cast
from gingham_llvm_cpu.body import first_lanes, load
from gingham_llvm_cpu.costs import Costs
from gingham_llvm_cpu.gemm.tiles import Tiles
from gingham_llvm_cpu.ir import INDEX, POINTER, Function, Module, Value, ceil_divide
from gingham_llvm_cpu.system import CACHE_LINE, InstructionSet
from gingham_llvm_cpu.tasks import Job, TaskWriter
from gingham_llvm_cpu.units import unit_for

FLOAT = "float32"
# Within these limits, a block fits a thread's scratch memory.
_LONGEST_REACH, _LONGEST_STRIDE, _MOST_DOWN, _MOST_ACROSS = 64, 4, 32, 64
_RUNS = (8, 7)  # Results side by side in registers: enough to hide latency, and to divide 56.


class Window(NamedTuple):
    """A convolution along one axis."""

    taps: int
    stride: int
    dilation: int

    def reach(self, results: Any) -> Any:
        """Return how many pixels some neighbouring results read."""
        return (results - 1) * self.stride + (self.taps - 1) * self.dilation + 1


@dataclass(frozen=True)
class Depthwise(Anchor):
    """Of an image that is not padded, by filters that are `(plane, tap, lane)`."""

    image: Shape
    result: Shape
    down: Window
    across: Window
    top: int
    left: int

    def infer(self, image: Node, filters: Node) -> Spec:
        return Spec(self.result, FLOAT)


def lower(node: Node, costs: Costs) -> Node | None:
    """Return a convolution as a `Depthwise`, if it is one and has taps enough to repay the copy."""
    conv, (image, kernel), channels = node.op, node.inputs, node.shape[-1]
    assert isinstance(conv, ops.Conv)
    if not (conv.groups == image.shape[-1] == channels >= costs.lanes and node.rank <= 4):
        return None
    flat = (1,) * (4 - node.rank)  # A signal is an image of one row.
    windows = [*map(Window, flat + kernel.shape[:-2], flat + conv.strides, flat + conv.dilations)]
    taps = kernel.size // channels
    if (
        taps < costs.fewest_depthwise_taps
        or {*conv.spread} != {1}
        or node.dtype not in (FLOAT, "float16", "bfloat16")
        or not (node.size and image.size)
        or any(each.reach(1) > _LONGEST_REACH or each.stride > _LONGEST_STRIDE for each in windows)
    ):
        return None
    planes = ceil_divide(channels, costs.lanes)
    filters = nodes.reshape(cast(kernel, FLOAT), (taps, channels))
    filters = nodes.place(filters, (0, 0), (taps, planes * costs.lanes))
    filters = nodes.transpose(nodes.reshape(filters, (taps, planes, costs.lanes)), (1, 0, 2))
    shapes = [(x.shape[0], *flat, *x.shape[1:]) for x in (image, node)]
    top, left = [0] * len(flat) + [low for low, _ in conv.padding]
    op = Depthwise(shapes[0], shapes[1], windows[0], windows[1], top, left)
    return cast(nodes.reshape(op(cast(image, FLOAT), Dense()(filters)), node.shape), node.dtype)


class _Numbers(NamedTuple):
    epilogue: Any
    epilogue_numbers: Any
    height: Any
    width: Any
    channels: Any
    result_height: Any
    result_width: Any
    top: Any
    left: Any
    block_height: Any
    block_width: Any  # In whole runs.
    block_channels: Any  # In whole vectors.


def depthwise_job(op: Depthwise, costs: Costs, epilogue: tuple[SupportsIndex, ...]) -> Job:
    batch, height, width, channels = op.result
    run = min(_RUNS, key=lambda run: ceil_divide(width, run) * (run + 1))
    across = ceil_divide(width, _MOST_ACROSS)
    wide = ceil_divide(width, across * run) * run
    beside = batch * ceil_divide(width, wide) * ceil_divide(channels, costs.depthwise_channels)
    cycles = batch * height * width * channels * op.down.taps * op.across.taps
    wanted = ceil_divide(costs.task_count(cycles // costs.multiply_adds(FLOAT)), 2 * beside)
    tallest = min(_MOST_DOWN, costs.depthwise_pixels // wide)
    tall = ceil_divide(height, max(wanted, ceil_divide(height, tallest)))
    sizes = *op.image[1:], height, width, op.top, op.left
    numbers = [*epilogue, *sizes, tall, wide, costs.depthwise_channels]
    settings = costs.instructions, op.down, op.across, run
    return Job(depthwise_source, settings, numbers, beside * ceil_divide(height, tall))


def depthwise_source(instructions: InstructionSet, down: Window, across: Window, run: int) -> str:
    module = Module()
    _Writer(Tiles(module, unit_for(instructions, FLOAT)), down, across, run).write()
    return str(module)


class _Writer(TaskWriter):
    def __init__(self, tiles: Tiles, down: Window, across: Window, run: int) -> None:
        super().__init__(tiles, _Numbers)
        self.down, self.across, self.run = down, across, run
        self.vector_bytes = tiles.instructions.vector_bytes
        self.channel, self.deep, rest = self._own(self.task, "channels", "block_channels")
        self.x, self.wide, rest = self._own(rest, "result_width", "block_width")
        self.y, self.tall, self.sample = self._own(rest, "result_height", "block_height")
        given = self.given
        self.line_bytes = across.reach(given.block_width) * self.vector_bytes
        lines = ceil_divide(down.reach(given.block_height) * self.line_bytes, CACHE_LINE)
        self.plane_bytes = (lines | 1) * CACHE_LINE
        self.planes = self.take(given.block_channels // tiles.lanes * self.plane_bytes)

    def _own(self, task: Value, extent: str, block: str) -> tuple[Value, Value, Value]:
        """Return the task's start and length along an axis, and its number among the outer axes."""
        whole, size = getattr(self.given, extent), getattr(self.given, block)
        first = task % ceil_divide(whole, size) * size
        return first, self.function.least(whole - first, size), task // ceil_divide(whole, size)

    def write(self) -> None:
        function, given, lanes = self.function, self.given, self.tiles.lanes
        self._copy_block()
        convolve, stride, sums = self._write_convolve(), given.block_channels, self.take(0)
        filter_bytes = self.down.taps * self.across.taps * self.vector_bytes
        with function.loop(0, ceil_divide(self.deep, lanes)) as plane:
            taps = self.pointers.pointer(1).at((self.channel // lanes + plane) * filter_bytes)
            with function.loop(0, self.tall) as row:
                line = plane * self.plane_bytes + row * self.down.stride * self.line_bytes
                place = sums.at(row * given.block_width * stride + plane * lanes, FLOAT)
                pixels = self.planes.at(line), self.line_bytes
                function.call(convolve, *pixels, taps, self.wide, place, stride)
        with function.loop(0, self.tall) as row:
            top = (self.sample * given.result_height + self.y + row) * given.result_width + self.x
            line = sums.at(row * given.block_width * stride, FLOAT)
            self.finish(top, self.wide, self.channel, self.deep, line, stride)

    def _copy_block(self) -> None:
        function, given, lanes = self.function, self.given, self.tiles.lanes
        zero, whole = function.constant(0, FLOAT, lanes), self.deep & -lanes
        length, left = (
            self.across.reach(given.block_width),
            self.x * self.across.stride - given.left,
        )
        with function.loop(0, self.down.reach(self.tall)) as row:
            y = self.y * self.down.stride - given.top + row
            end = function.greatest(function.least(given.width - left, length), 0)
            end = function.select((y >= 0) & (y < given.height), end, 0)
            start = function.least(function.greatest(0 - left, 0), end)
            pixel = (self.sample * given.height + y) * given.width + left
            source = self.pointers.pointer(0).at(pixel * given.channels + self.channel, FLOAT)
            with function.loop(0, self.deep, lanes) as channel:
                line = self.planes.at(channel // lanes * self.plane_bytes + row * self.line_bytes)
                for first, last in ((0, start), (end, length)):
                    with function.loop(first, last) as x:
                        line.at(x * self.vector_bytes).store(zero)
                tail = first_lanes(self.deep - channel, lanes)
                for applies, mask in ((channel < whole, None), (channel >= whole, tail)):
                    with function.when(applies), function.loop(start, end) as x:
                        place = source.at(x * given.channels + channel, FLOAT)
                        line.at(x * self.vector_bytes).store(load(place, FLOAT, lanes, mask))

    def _write_convolve(self) -> Function:
        """One row of results of one plane, a run at a time."""
        parameters = POINTER, INDEX, POINTER, INDEX, POINTER, INDEX
        function = self.tiles.module.function("convolve", *parameters)
        pixels, line_bytes, filters, count, sums, stride = function.arguments
        (taps, step, dilation), lanes = self.across, self.tiles.lanes
        uses = sorted((n * step + t * dilation, n, t) for n in range(self.run) for t in range(taps))
        with function.loop(0, count, self.run) as first:
            totals = [
                function.variable(function.constant(0, FLOAT, lanes)) for _ in range(self.run)
            ]
            with function.loop(0, self.down.taps) as row:
                line = pixels.at(row * self.down.dilation * line_bytes)
                line = line.at(first * step * lanes, FLOAT)
                weights = filters.at(row * taps * lanes, FLOAT)
                for pixel, result, tap in uses:  # LLVM merges the repeated loads.
                    value = line.at(pixel * lanes, FLOAT).load(FLOAT, lanes)
                    weight = weights.at(tap * lanes, FLOAT).load(FLOAT, lanes)
                    totals[result].set(function.fma(value, weight, totals[result].get()))
            for result, total in enumerate(totals):
                sums.at((first + result) * stride, FLOAT).store(total.get())
        return function
