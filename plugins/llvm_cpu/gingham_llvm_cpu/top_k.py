"""The largest few of each row: a heap of the best so far, and a vector test of what may enter it.

An entry of the heap is a value's rank among int32s in its high half, and in its low half a number
that is larger for earlier positions. So comparing entries settles ties too.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from gingham.plugin import DType, Node, dtypes, nodes, ops
from gingham.plugin.compiler import CompositeKernel, Dense, source_and_layout
from gingham.plugin.nodes import cast
from gingham_llvm_cpu.costs import Costs
from gingham_llvm_cpu.ir import INDEX, POINTER, Function, Module, Value, ceil_divide
from gingham_llvm_cpu.tasks import Job, Task

_LARGEST_HEAP = 2**16  # Its entries fill a second cache.
_LOWEST_ENTRY = -(2**63)
_LAST_POSITION = _SIZE_BITS = 2**31 - 1


class HeapTopK(ops.TopK):
    """Its input is a matrix of float32 or int32 whose rows are contiguous."""


class Numbers(NamedTuple):
    rows: Any
    rows_each: Any
    row_stride: Any
    length: Any
    k: Any


def lower(node: Node, costs: Costs) -> Node | None:
    """Return a `TopK` by a heap, unless a sort or an arg-max is faster."""
    (x,), k = node.inputs, node.op.k
    length = x.shape[-1]
    is_few = 1 < k <= _LARGEST_HEAP and k * costs.heap_ratio <= max(length, costs.sort_overhead)
    if not (is_few and x.size) or dtypes.itemsize(x.dtype) > 4 or x.dtype == "uint32":
        return None
    x = x if source_and_layout(x)[1].strides[-1] == 1 else Dense()(x)
    rows = nodes.reshape(
        cast(x, "float32" if dtypes.is_float(x.dtype) else "int32"), (x.size // length, length)
    )
    return nodes.reshape(HeapTopK(k)(rows), node.shape)


def top_k_job(kernel: CompositeKernel, costs: Costs) -> Job:
    (x,), k = kernel.inputs, kernel.results[0].shape[1]
    rows, length = x.shape
    rows_each = ceil_divide(rows, costs.task_count(rows * (length // 2 + k * costs.heap_cycles)))
    numbers = Numbers(rows, rows_each, x.strides[0], length, k)
    return Job(top_k_source, (x.dtype, costs.lanes), [*numbers], ceil_divide(rows, rows_each))


def top_k_source(dtype: DType, lanes: int) -> str:
    module = Module()
    _TopK(module, dtype, 2 * lanes).write()
    return str(module)


def _write_replace(module: Module) -> Function:
    """`replace(heap, size, entry)` puts an entry in the place of the least, and sifts it down."""
    function = module.function("replace", POINTER, INDEX, INDEX)
    heap, size, entry = function.arguments
    hole = function.variable(0)
    with function.repeat(lambda: 2 * hole.get() + 1 < size):
        left = 2 * hole.get() + 1
        right = function.least(left + 1, size - 1)
        child = left + (heap[right] < heap[left]).resized(INDEX)
        with function.when(heap[child] > entry):
            heap[hole.get()] = entry
            function.return_()
        heap[hole.get()] = heap[child]
        hole.set(child)
    heap[hole.get()] = entry
    return function


class _TopK(Task):
    def __init__(self, module: Module, dtype: DType, lanes: int) -> None:
        super().__init__(module, Numbers)
        self._dtype, self._lanes, self._replace = dtype, lanes, _write_replace(module)
        self._heap = self.table(self.given.k)

    def _ranks(self, row: Value, position: Value, lanes: int) -> Value:
        """Both zeros become 0, and every NaN the largest integer."""
        bits = row.at(position, "int32").load("int32", lanes)
        if self._dtype == "int32":
            return bits
        sign, size = bits >> 31, bits & _SIZE_BITS
        return self.function.select(size > 0x7F800000, _SIZE_BITS, (size ^ sign) - sign)

    def _offer(self, row: Value, position: Value) -> None:
        entry = (self._ranks(row, position, 1).resized(INDEX) << 32) | (_LAST_POSITION - position)
        with self.function.when(entry > self._heap[0]):
            self.function.call(self._replace, self._heap, self.given.k, entry)

    def write(self) -> None:
        function, given, heap = self.function, self.given, self._heap
        top = self.task * given.rows_each
        with function.loop(top, function.least(top + given.rows_each, given.rows)) as number:
            with function.loop(0, given.k) as index:
                heap[index] = _LOWEST_ENTRY
            self._scan(self.pointers.pointer(0).at(number * given.row_stride, "int32"))
            result = self.pointers.pointer(1).at(number * given.k, "int32")
            with function.loop(0, given.k) as index:
                last = given.k - 1 - index
                result.at(last, "int32").store(_LAST_POSITION - heap[0].resized("int32"))
                function.call(self._replace, heap, last, heap[last])

    def _scan(self, row: Value) -> None:
        """The first go one by one, at least until the heap is full, and the rest in vectors."""
        function, given, lanes = self.function, self.given, self._lanes
        start = given.k + ((given.length - given.k) & (lanes - 1))
        with function.loop(0, start) as position:
            self._offer(row, position)
        with function.loop(start, given.length, lanes) as first:
            least = (self._heap[0] >> 32).resized("int32")
            pending = function.variable((self._ranks(row, first, lanes) > least).lane_bits())
            with function.repeat(lambda: pending.get().differs(0)):
                bits = pending.get()
                lane = function.call(
                    "llvm.cttz.i64", bits, function.constant(1, "bool"), result=INDEX
                )
                self._offer(row, first + lane)
                pending.set(bits & (bits - 1))
