"""SPIR-V's statements."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from gingham.plugin import dtypes
from gingham.plugin.kernel import Matrix, Value, call
from gingham.plugin.kernel import statements as ir
from gingham_vulkan.spirv.expressions import TYPES, Expressions, type_of, whole
from gingham_vulkan.spirv.memory import GROUP, QUAD, SUBGROUP, Memory

_ORDERS_LOCAL = 0x6108  # It acquires and releases local memory, making writes available and seen.
_ORDERS_GLOBAL = 0x40


class Statements:
    """Writes one function. `most_unrolled` bounds the copies of a loop's body."""

    def __init__(self, values: Expressions, memory: Memory, most_unrolled: int) -> None:
        self.values, self.memory, self.code = values, memory, values.code
        self._most_unrolled = most_unrolled

    def block(self, body: Sequence[ir.Statement]) -> None:
        for statement in body:
            self.statement(statement)

    def statement(self, statement: ir.Statement) -> None:
        code, values = self.code, self.values
        match statement:
            case ir.Assign(variable, value):
                values.assign(variable, values(value))
            case ir.Let(name, value):
                values.declare(name, None if value is None else values(value))
            case ir.Load(names, source):
                self.memory.load(names, source)
            case ir.Store(stored, target):
                self.memory.store(stored, target)
            case ir.When(condition, body, otherwise):
                other = partial(self.block, otherwise) if otherwise else None
                code.branch(values(condition), partial(self.block, body), other)
            case ir.For():
                self._for(statement)
            case ir.Repeat(body, condition):
                code.loop("DontUnroll", None, partial(self.block, body), partial(values, condition))
            case ir.Break():
                code.leave_loop()
            case ir.Barrier(orders_global):
                order = whole(_ORDERS_LOCAL | _ORDERS_GLOBAL * orders_global)
                code.do(f"ControlBarrier {GROUP} {GROUP} {order}")
            case ir.Meet():
                code.do(f"ControlBarrier {SUBGROUP} {SUBGROUP} {whole(_ORDERS_LOCAL)}")
            case ir.Shuffle(name, value, flip):
                operands = SUBGROUP, values(value), whole(flip)
                values.declare(
                    name, code.get("GroupNonUniformShuffleXor", type_of(name), *operands)
                )
            case _:
                self._on_matrices(statement)

    def _on_matrices(self, statement: ir.Statement) -> None:
        code, values = self.code, self.values
        match statement:
            case ir.MakeMatrix(matrix, given):
                values.declare(matrix, self._matrix_of(matrix, given))
            case ir.TakeMatrix(names, matrix):
                for number, name in enumerate(names):
                    element = code.pure("CompositeExtract", "f32", values(matrix), str(number))
                    values.declare(name, element)
            case ir.LoadMatrix(matrix, source, stride, is_transposed):
                lines = self.memory.local(source, QUAD), _layout(source, stride, is_transposed)
                values.declare(
                    matrix, code.get("CooperativeMatrixLoadKHR", type_of(matrix), *lines)
                )
            case ir.StoreMatrix(matrix, target, stride):
                pointer, layout = self.memory.local(target, QUAD), _layout(target, stride, False)
                code.do(f"CooperativeMatrixStoreKHR {pointer} {values(matrix)} {layout}")
            case ir.MultiplyMatrices(total, left, right):
                terms = map(values, (left, right, total))
                values.assign(total, code.get("CooperativeMatrixMulAddKHR", type_of(total), *terms))
            case _:
                raise TypeError(f"SPIR-V has no `{type(statement).__name__}`.")

    def _matrix_of(self, matrix: Matrix, given: Sequence[Value]) -> str:
        pure, type, element = self.code.pure, type_of(matrix), TYPES[matrix.fragment.dtype]
        if element == "bf16" and "bfloat16" not in self.values.features:  # It would be cut off.
            given = [call("round_bfloat16", each) for each in given]
        first, *rest = (
            each if element == "f32" else pure("FConvert", element, each)
            for each in map(self.values, given)
        )
        result = pure("CompositeConstruct", type, first)
        for number, each in enumerate(rest, 1):
            result = pure("CompositeInsert", type, each, result, str(number))
        return result

    def _for(self, loop: ir.For) -> None:
        """Drivers unroll a loop whole or not at all, so the other cases are written out here."""
        start, stop = loop.start.known, loop.stop.known
        turns = None if start is None or stop is None else len(range(start, stop, loop.step))
        copies = min(loop.unroll, self._most_unrolled)
        counter = self.code.variable(type_of(loop.counter))
        self.code.write(counter, self.values(loop.start))
        if turns is not None and turns <= copies:
            self._turns(loop, counter, 1, "Unroll")
            return
        copies = 1 if _leaves(loop.body) else copies
        self._turns(loop, counter, copies, "DontUnroll")
        if copies > 1 and (turns is None or turns % copies):
            self._turns(loop, counter, 1, "DontUnroll")

    def _turns(self, loop: ir.For, counter: str, copies: int, control: str) -> None:
        """Run `copies` turns at a time, for as long as the last of them is within the loop."""
        code, values, type = self.code, self.values, type_of(loop.counter)
        counts: list[str] = []

        def test() -> str:
            counts.append(first := code.read(counter, type))
            steps = range(loop.step, copies * loop.step, loop.step)
            counts.extend(code.pure("IAdd", type, first, whole(step, type)) for step in steps)
            return code.pure("SLessThan", "bool", counts[-1], values(loop.stop))

        def body() -> None:
            for count in counts:
                with code.scope():  # The same values mean something else in each copy.
                    values.declare(loop.counter, count)
                    self.block(loop.body)

        def advance() -> None:
            code.write(counter, code.pure("IAdd", type, counts[-1], whole(loop.step, type)))

        code.loop(control, test, body, advance)


def _layout(address: ir.Address, stride: int, is_transposed: bool) -> str:
    quads = stride * dtypes.itemsize(address.array.dtype) // QUAD
    return f"{whole(is_transposed)} {whole(quads)} NonPrivatePointer"


def _leaves(body: Sequence[ir.Statement]) -> bool:
    return any(
        isinstance(each, ir.Break)
        or (isinstance(each, ir.When) and _leaves([*each.body, *each.otherwise]))
        for each in body
    )
