"""Branches, loops, sequences and optionals.

A branch or a loop is compiled as one if its shapes allow. If not, it is decided or written out
while tracing, which needs the values that steer it.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from gingham.errors import GinghamError, LimitError, OutOfRangeError, ShapeError
from gingham.numerics import arrays
from gingham.onnx.elements import constant
from gingham.onnx.limits import MOST_TURNS, TooLarge
from gingham.onnx.operators.indexing import checked
from gingham.onnx.operators.registry import ValueNeeded, integer, integers, operator, values
from gingham.onnx.operators.shapes import concatenate, full, split_by, stack
from gingham.onnx.structure import Call, Value
from gingham.tensor import Tensor, scalar
from gingham.transforms import cond, scan, while_loop

Subgraph = Any  # A function from values to a list of them, with its `body`.
# What a body raises whose shapes change from turn to turn, or that is wrong for a turn never taken.
_IRREGULAR = (ValueNeeded, ShapeError, OutOfRangeError)


@operator("If")
def branch(condition: Tensor, *, then_branch: Subgraph, else_branch: Subgraph) -> tuple[Value, ...]:
    if condition.traced_by is not None:
        try:
            return tuple(cond(condition, then_branch, else_branch))
        except LimitError:
            raise
        except GinghamError:
            pass  # The branches differ in shape, or the one that is not taken cannot run.
    return tuple((then_branch if values(condition).item() else else_branch)())


@operator("Loop")
def loop(count: Tensor | None, goes_on: Tensor | None, *first: Value, body: Subgraph) -> tuple:
    """As in ONNX Runtime, a body can end the loop even if there is no first condition."""

    def turn(index: Tensor, carries: Sequence[Value]) -> tuple[Tensor, list[Value], list[Tensor]]:
        again, *results = body(index, scalar(True, "bool"), *carries)
        return again.reshape(()), results[: len(first)], results[len(first) :]

    starts = scalar(True, "bool") if goes_on is None else goes_on.reshape(())
    limit = scalar(np.iinfo("int64").max, "int64") if count is None else count.reshape(())
    stacked = body.body.outputs[1 + len(first) :]
    attempts: list[Callable[..., list[Any]]] = []
    if all(isinstance(value, Tensor) for value in first):
        is_counted = count is not None and (stacked or not (limit.traced_by or starts.traced_by))
        attempts = [_as_scan] if is_counted else []
        attempts += [] if stacked else [_as_while]
    irregular = body.outer.effort.irregular
    for attempt in attempts:
        if (key := (attempt, id(body.body), *body.signature(count, goes_on, *first))) in irregular:
            continue
        try:
            return tuple(attempt(turn, limit, starts, list(first)))
        except _IRREGULAR:
            irregular.add(key)

    carries, rows = list(first), []
    for index in range(integer(limit)):
        if not values(starts):
            break
        starts, carries, row = turn(scalar(index, "int64"), carries)
        rows.append(row)
    if rows:
        return *carries, *[stack(column, 0) for column in zip(*rows, strict=True)]
    shapes = [[n if isinstance(n, int) else 0 for n in each.shape or ()] for each in stacked]
    return *carries, *[
        full((0, *s), 0, each.dtype) for s, each in zip(shapes, stacked, strict=True)
    ]


def _as_scan(
    turn: Callable[..., Any], limit: Tensor, starts: Tensor, first: list[Any]
) -> list[Any]:
    def step(state: tuple[Tensor, list[Tensor]], _: None) -> tuple[Any, list[Tensor]]:
        again, carries, row = turn(*state)
        if not values(again):
            raise ShapeError("The loop stops early.")
        return (state[0] + 1, carries), row

    length = max(integer(limit), 0) if values(starts) else 0
    (_, last), stacks = scan(step, (scalar(0, "int64"), first), length=length)
    return last + stacks


def _as_while(
    turn: Callable[..., Any], limit: Tensor, starts: Tensor, first: list[Any]
) -> list[Any]:
    def step(state: tuple[Tensor, Tensor, list[Tensor]]) -> tuple[Tensor, Tensor, list[Tensor]]:
        again, carries, _ = turn(state[0], state[2])
        return state[0] + 1, again, carries

    start = scalar(0, "int64"), starts, first
    return while_loop(lambda state: state[1] & (state[0] < limit), step, start)[2]


@operator("Scan", since=9)
def scan_(
    *operands: Tensor,
    body: Subgraph,
    num_scan_inputs: int,
    scan_input_axes: Sequence[int] = (),
    scan_input_directions: Sequence[int] = (),
    scan_output_axes: Sequence[int] = (),
    scan_output_directions: Sequence[int] = (),
) -> tuple[Tensor, ...]:
    def step(carries: list[Tensor], now: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        results = body(*carries, *now)
        return results[:count], results[count:]

    count = len(operands) - num_scan_inputs
    settings: Any = partial(itertools.zip_longest, fillvalue=0)
    given = settings(operands[count:], scan_input_axes, scan_input_directions)
    sequences = [arrays.moveaxis(x, axis, 0)[:: -1 if back else 1] for x, axis, back in given]
    last, stacks = scan(step, list(operands[:count]), sequences)
    made = settings(stacks, scan_output_axes, scan_output_directions)
    return *last, *[arrays.moveaxis(y[:: -1 if back else 1], 0, axis) for y, axis, back in made]


def _at(position: Tensor, count: int) -> int:
    return integer(checked(constant(values(position)), count))


operator("SequenceEmpty")(lambda dtype=0: [])
operator("SequenceConstruct")(lambda *tensors: list(tensors))
operator("SequenceLength")(lambda sequence: constant(np.array(len(sequence), "int64")))
operator("SequenceAt")(lambda sequence, position: sequence[_at(position, len(sequence))])
operator("Optional")(lambda value=None, type=None: value)
operator("OptionalGetElement")(lambda value: value)
operator("OptionalHasElement")(lambda value=None: scalar(value is not None, "bool"))


@operator("SequenceMap")
def map_sequence(*operands: Any, body: Subgraph) -> tuple[list[Tensor], ...]:
    columns = [x if isinstance(x, list) else [x] * len(operands[0]) for x in operands]
    rows = [body(*row) for row in zip(*columns, strict=True)]
    return tuple([row[index] for row in rows] for index in range(len(body.body.outputs)))


@operator("SequenceInsert")
def insert(sequence: list[Tensor], x: Tensor, position: Tensor | None = None) -> list[Tensor]:
    index = len(sequence) if position is None else integer(position)
    if index != len(sequence):
        _at(constant(np.array(index)), len(sequence))
    return [*sequence[:index], x, *sequence[index:]]


@operator("SequenceErase")
def erase(sequence: list[Tensor], position: Tensor | None = None) -> list[Tensor]:
    rest = list(sequence)
    del rest[_at(constant(np.array(-1)) if position is None else position, len(rest))]
    return rest


@operator("ConcatFromSequence")
def join(sequence: list[Tensor], *, axis: int, new_axis: int = 0) -> Tensor:
    return (stack if new_axis else concatenate)(sequence, axis)


@operator("SplitToSequence")
def split_to_sequence(
    x: Tensor, split: Tensor | None = None, *, axis: int = 0, keepdims: int = 1, call: Call
) -> list[Tensor]:
    if split is not None and split.ndim:
        return split_by(x, integers(split), axis)
    each, extent = 1 if split is None else integer(split), x.shape[axis]
    if each < 1:
        raise ShapeError(f"An axis cannot be split into parts of {each}.")
    if extent > each * MOST_TURNS:
        raise TooLarge(f"{call} would give more than {MOST_TURNS:,} tensors, which is the limit.")
    parts = split_by(x, [min(each, extent - start) for start in range(0, extent, each)], axis)
    return parts if keepdims or split is not None else [arrays.squeeze(p, axis) for p in parts]
