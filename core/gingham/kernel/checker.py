"""Find the mistakes that only a whole routine shows. The builder has checked each statement."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from gingham.kernel import statements as ir
from gingham.kernel.values import Value


def check(routine: ir.Routine, given: Iterable[Value]) -> None:
    """Raise a `TypeError` for a name or an array out of its scope, or a stray `Break`."""
    _Checker(routine).block(routine.body, [*given, *[each.name for each in routine.arguments]])


class _Checker:
    def __init__(self, routine: ir.Routine) -> None:
        self._kind, self._loops = routine.kind, list[type]()
        self._arrays = {x.name for x in (*routine.arrays, *[each.array for each in routine.locals])}
        # The names in scope, and the expressions that are known to hold only those, oldest first.
        self._valid: dict[Value, None] = {}

    def block(self, body: Sequence[ir.Statement], names: Iterable[Value] = ()) -> None:
        valid, outer = self._valid, len(self._valid)
        valid.update(dict.fromkeys(names))
        for statement in body:
            if type(statement) is ir.Break and self._loops[-1:] != [ir.For]:
                raise TypeError(f"`leave_loop` is not directly in a `loop`, in {self._kind}.")
            declared = ir.declared_by(statement)
            for field in statement[bool(declared) :]:
                self._use(field)
            if type(statement) is ir.When:
                self.block(statement.body)
                self.block(statement.otherwise)
            elif isinstance(statement, ir.For | ir.Repeat):
                self._loops.append(type(statement))
                self.block(statement.body, declared)
                self._loops.pop()
            else:
                valid.update(dict.fromkeys(declared))
        while len(valid) > outer:
            valid.popitem()

    def _use(self, field: object) -> None:
        if isinstance(field, Value):
            if field.op == "constant" or field in self._valid:
                return
            if field.op == "name":
                raise TypeError(
                    f"{field.operands[0]} is used outside the block that declares it, in "
                    f"{self._kind}. Declare a `builder.variable` before that block, and assign it."
                )
            for operand in field.operands:
                self._use(operand)
            self._valid[field] = None
        elif type(field) is ir.Address:
            if field.array.name not in self._arrays:
                raise TypeError(f"The array {field.array.name} was not given to {self._kind}.")
            self._use(field.at)
        elif type(field) is tuple:
            for each in field:
                self._use(each)
