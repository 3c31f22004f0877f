"""Unroll the loops whose turns are known."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

from gingham.plugin.kernel import Value
from gingham.plugin.kernel import statements as ir

_OPEN, _CLOSE = ir.Intrinsic("{", ()), ir.Intrinsic("}", ())  # Each copy has its own names.


def walk(body: Sequence[ir.Statement]) -> Iterator[ir.Statement]:
    for statement in body:
        yield statement
        if isinstance(statement, ir.When):
            yield from walk([*statement.body, *statement.otherwise])
        elif isinstance(statement, ir.For | ir.Repeat):
            yield from walk(statement.body)


def unrolled(body: Sequence[ir.Statement], most: int) -> Sequence[ir.Statement]:
    """Write out as many turns of each loop as it asks for, up to `most`."""
    if most == 1:
        return body
    flat: list[ir.Statement] = []
    for each in body:
        if isinstance(each, ir.When):
            each = each._replace(otherwise=[*unrolled(each.otherwise, most)])
        if isinstance(each, ir.When | ir.For | ir.Repeat):
            each = each._replace(body=[*unrolled(each.body, most)])
        flat += _written_out(each, most) if isinstance(each, ir.For) else [each]
    return flat


def _written_out(loop: ir.For, most: int) -> list[ir.Statement]:
    if None in (loop.start.known, loop.stop.known):
        return [loop]
    turns, most = len(range(loop.start.known, loop.stop.known, loop.step)), min(most, loop.unroll)
    count = turns if turns <= most else math.gcd(turns, most)
    if count < 2 or any(isinstance(each, ir.Break) for each in walk(loop.body)):
        return [loop]
    first = Value("name", loop.counter.dtype, f"first_{loop.counter.operands[0]}")
    copies: list[ir.Statement] = []
    for turn in range(count):
        counter = (loop.start if count == turns else first) + turn * loop.step
        copies += [_OPEN, ir.Let(loop.counter, counter), *loop.body, _CLOSE]
    if count == turns:
        return copies
    return [loop._replace(counter=first, step=loop.step * count, body=copies)]
