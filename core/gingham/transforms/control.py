"""Loops and branches over Python functions.

What a body closes over becomes an operand, and what it assigns becomes a result or a carry.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from gingham.core import dtypes, ops
from gingham.core.extents import as_index
from gingham.core.ops import Graph, Node, Spec, control
from gingham.core.ops.graph import ancestors
from gingham.core.ops.node import Parameter, next_serial, parameter
from gingham.errors import GradientError, ShapeError
from gingham.numerics import arithmetic
from gingham.numerics.arrays import clip
from gingham.tensor import trees
from gingham.tensor.callbacks import refused
from gingham.tensor.checks import Alarm, armed
from gingham.tensor.context import context
from gingham.tensor.nans import debugging_nans
from gingham.tensor.state import State
from gingham.tensor.storage import Stored
from gingham.tensor.tensor import Tensor, adopt, as_tensor, flush
from gingham.transforms.tracing import Trace

_PYTHON_SCALARS = (bool, int, float)


@dataclass(frozen=True)
class _Body:
    parameters: list[Node]
    outputs: list[Node]
    reads: dict[State, Node]
    writes: dict[State, Node]
    captured: list[Node]

    @classmethod
    def trace(cls, function: Callable[..., Sequence[Any]], specs: Sequence[Spec]) -> _Body:
        with Trace().running() as trace:
            placeholders = [trace.placeholder(spec) for spec in specs]
            parameters = [tensor.node for tensor in placeholders]
            outputs = [as_tensor(value).node for value in function(*placeholders)]
            writes = trace.writes()

        is_outside = partial(_is_outside, trace.first_serial)
        needed = ancestors([*outputs, *writes.values()], is_outside)
        return cls(parameters, outputs, trace.reads, writes, list(filter(is_outside, needed)))

    def as_loop(self, carries: int) -> tuple[Graph, list[Node], list[Node]]:
        """Return the graph, which also carries assigned variables, their values, and invariants."""
        fixed = [state for state in self.reads if state not in self.writes]
        inputs = [
            *self.parameters[:carries],
            *map(self.reads.__getitem__, self.writes),
            *self.parameters[carries:],
            *map(self.reads.__getitem__, fixed),
            *self.captured,
        ]
        outputs = [*self.outputs[:carries], *self.writes.values(), *self.outputs[carries:]]
        return Graph.between(inputs, outputs), _values(self.writes), _values(fixed) + self.captured


def _is_outside(first_serial: int, node: Node) -> bool:
    """Whether a body that began at `first_serial` takes the node as an operand."""
    older = node.serial < first_serial and not isinstance(node.op, ops.Constant)
    return older or isinstance(node.op, Stored)


def _values(states: Any) -> list[Node]:
    return [state.read().node for state in states]


def _finish(nodes: Sequence[Node], written: Any, start: int) -> list[Tensor]:
    """Assign the results from `start` on to the written variables, and return the others."""
    tensors = adopt(nodes, context.trace, context.tape)
    values = dict(zip(written, tensors[start:], strict=False))
    if context.trace is None and context.alarm is not None:  # Before any variable changes.
        if alarms := values.keys() & context.alarm.states:
            flush(*map(values.__getitem__, alarms))  # Together, so that callbacks run once.
        for state in alarms:
            state.write(values[state])
        context.alarm.raise_if_set()
    for state, value in values.items():
        state.write(value)
    return tensors[:start] + tensors[start + len(written) :]


def _as_carried(value: Any, first: Tensor, dtype: dtypes.DType) -> Tensor:
    """Give a loop's first value the dtype of the later ones, if that is what promotion does."""
    if value.__class__ in _PYTHON_SCALARS:
        return as_tensor(value, dtype)
    widths = {(first.dtype, dtype), (dtype, first.dtype)} & dtypes.NARROWER.items()
    return first.astype(dtypes.promote(first.dtype, dtype)) if widths else first


def _trace_loop(
    step: Callable[..., list[Any]], first: list[Any], others: Sequence[Spec]
) -> tuple[_Body, list[Node]]:
    """Trace a loop's body. A Python number among the carries takes the dtype of its partner."""
    carries = [as_tensor(value) for value in first]

    def typed_step(*tensors: Tensor) -> list[Any]:
        values = step(*tensors)
        for index, (value, carry) in enumerate(zip(values, carries, strict=False)):
            if value.__class__ in _PYTHON_SCALARS:
                values[index] = as_tensor(value, carry.dtype)
        return values

    body = _Body.trace(typed_step, [*[carry.spec for carry in carries], *others])
    adopted = [
        _as_carried(value, carry, output.dtype)
        for value, carry, output in zip(first, carries, body.outputs, strict=False)
    ]
    if [carry.dtype for carry in adopted] != [carry.dtype for carry in carries]:
        return _trace_loop(step, adopted, others)
    return body, [carry.node for carry in carries]


@armed()
def scan(
    function: Callable[[Any, Any], tuple[Any, Any]],
    first: Any,
    sequences: Any = None,
    length: int | None = None,
    reverse: bool = False,
) -> tuple[Any, Any]:
    """Loop `carry, y = function(carry, x)` over axis 0. Return the last carry and all ys."""
    carries, carry_structure = trees.flatten(first)
    leaves, slice_structure = trees.flatten(sequences)
    stepped = [as_tensor(leaf) for leaf in leaves]
    if any(not each.ndim for each in stepped) or (length is None and not stepped):
        raise ShapeError("scan needs a length, or sequences that have a first axis.")
    steps = stepped[0].shape[0] if length is None else as_index(length)
    stack_structure = None

    def step(*tensors: Tensor) -> list[Any]:
        nonlocal stack_structure
        carry, y = function(
            trees.unflatten(carry_structure, tensors),
            trees.unflatten(slice_structure, tensors[len(carries) :]),
        )
        ys, stack_structure = trees.flatten(y)
        return trees.flatten_like(carry_structure, carry, "The values that a loop carries on") + ys

    body, starts = _trace_loop(step, carries, [Spec(x.shape[1:], x.dtype) for x in stepped])
    graph, states, invariants = body.as_loop(len(carries))
    nodes = control.scan(
        graph, starts + states, [x.node for x in stepped], invariants, steps, reverse
    )
    results = _finish(nodes, body.writes, len(carries))
    last = trees.unflatten(carry_structure, results)
    return last, trees.unflatten(stack_structure, results[len(carries) :])


def _truth(value: Any) -> Tensor:
    tensor = as_tensor(value)
    if tensor.size != 1:
        raise ShapeError(f"A condition must be one value, but has the shape {tensor.shape}.")
    return arithmetic.reshape(tensor.astype("bool"), ())


def while_loop(condition: Callable[[Any], Any], function: Callable[[Any], Any], first: Any) -> Any:
    """Loop `carry = function(carry)` while `condition(carry)`. Outside a trace, Python loops."""
    carries, structure = trees.flatten(first)
    carry = trees.unflatten(structure, map(as_tensor, carries))
    if context.trace is None:
        while _truth(condition(carry)):
            carry = function(carry)
        return carry

    def step(_: Tensor, *tensors: Tensor) -> list[Any]:
        following = function(trees.unflatten(structure, tensors))
        leaves = trees.flatten_like(structure, following, "The values that a loop carries on")
        goes_on = _truth(condition(trees.unflatten(structure, leaves)))
        if context.alarm is not None and context.alarm.states:  # Or it might never end.
            goes_on = goes_on & context.alarm.is_silent()
        return [goes_on, *leaves]

    body, starts = _trace_loop(step, [_truth(condition(carry)), *carries], [])
    graph, states, invariants = body.as_loop(len(starts))
    nodes = control.while_loop(graph, starts + states, invariants)
    return trees.unflatten(structure, _finish(nodes, body.writes, len(starts))[1:])


def switch(index: Any, branches: Sequence[Callable[[], Any]]) -> Any:
    """Call the branch that `index` picks, or the nearest. If its value is known, only that one."""
    chooser = as_tensor(index)
    chooser = clip(chooser, 0, len(branches)) if chooser.dtype in dtypes.NARROWER else chooser
    chooser = arithmetic.reshape(chooser.astype("int32"), ())
    if chooser.traced_by is None:
        return branches[min(max(as_index(chooser), 0), len(branches) - 1)]()
    return _apply_case(chooser.node, branches)


def cond(condition: Any, if_true: Callable[[], Any], if_false: Callable[[], Any]) -> Any:
    return switch(_truth(condition), [if_false, if_true])


class Procedures(dict[Hashable, tuple[_Body, ops.Remat]]):
    """What `traced_once` has traced for one compiled function."""


def traced_once(key: Hashable, procedure: Callable[..., Any], *tensors: Tensor) -> None:
    """Call a procedure that assigns variables, or reuse what an earlier trace made of it.

    For the part of a compiled function that is the same whatever its arguments' shapes, such as an
    optimizer's update. `key` tells procedures apart.
    """
    trace = context.trace
    is_outermost = trace is not None and context.scope is trace and not trace.created
    if trace is None or trace.notes is None or not is_outermost or debugging_nans():
        procedure(*tensors)
        return
    specs = [tensor.spec for tensor in tensors]
    procedures = trace.notes.of(Procedures)
    if (known := procedures.get((key, *specs))) is None:
        body = _Body.trace(lambda *given: procedure(*given) or (), specs)
        inputs = [*body.parameters, *body.reads.values(), *body.captured]
        # As one node, which the compiler opens, it costs a later trace almost nothing.
        known = body, ops.Remat(Graph.between(inputs, list(body.writes.values())))
        is_checked = not body.writes.keys().isdisjoint(context.alarm.states)
        is_closed = all(isinstance(node.op, Stored) for node in body.captured)
        if is_closed and not is_checked and not trace.created:
            procedures[key, *specs] = known
    body, op = known
    operands = [*[tensor.node for tensor in tensors], *_values(body.reads), *body.captured]
    _finish(op(*operands).results(), body.writes, 0)


def remat(function: Callable[..., Any]) -> Callable[..., Any]:
    """Return `function`, made to run again in the backward pass instead of keeping its values.

    It runs in the caller's trace, so what it leaves elsewhere, such as a layer's loss, stays valid.
    """

    def rematerialized(*args: Any, **kwargs: Any) -> Any:
        first_serial = next_serial()
        result = function(*args, **kwargs)
        leaves, structure = trees.flatten(result)
        tensors = {id(leaf): leaf for leaf in leaves if isinstance(leaf, Tensor)}
        if context.tape is None or not tensors:
            return result

        def is_outside(node: Node) -> bool:
            return _is_outside(first_serial, node) or isinstance(node.op, Parameter)

        outputs = [tensor.node for tensor in tensors.values()]
        inputs = list(filter(is_outside, ancestors(outputs, is_outside)))
        nodes = ops.Remat(Graph.between(inputs, outputs))(*inputs).results()
        replacements = dict(zip(tensors, adopt(nodes, context.trace, context.tape), strict=True))
        for key, tensor in replacements.items():
            vars(tensor).update(vars(tensors[key]))  # Such as Keras's mask.
        return trees.unflatten(structure, [replacements.get(id(leaf), leaf) for leaf in leaves])

    return rematerialized


def _apply_case(index: Node, functions: Sequence[Callable[[], Any]]) -> Any:
    """Trace functions of no arguments into graphs with one signature, and choose among them."""
    structures: list[trees.Structure] = []

    def flat(function: Callable[[], Any]) -> list[Any]:
        result = function()
        structures.append(trees.flatten(result)[1])
        return trees.flatten_like(structures[0], result, "The results of every branch")

    bodies = [_Body.trace(partial(flat, function), []) for function in functions]
    states = list({state: None for body in bodies for state in body.reads})
    written = list({state: None for body in bodies for state in body.writes})
    captured = list({node: None for body in bodies for node in body.captured})
    common = [
        nodes[0].dtype if len({node.dtype for node in nodes}) == 1 else _common_dtype(nodes)
        for nodes in zip(*[body.outputs for body in bodies], strict=True)
    ]
    graphs = []
    for body in bodies:
        before = {state: body.reads.get(state) or parameter(state.spec) for state in states}
        after = [body.writes.get(state) or before[state] for state in written]
        outputs = list(map(ops.elementwise.cast, body.outputs, common))
        graphs.append(Graph.between([*before.values(), *captured], outputs + after))
    node = ops.Case(tuple(graphs))(index, *_values(states), *captured)
    return trees.unflatten(structures[0], _finish(node.results(), written, len(common)))


def _common_dtype(nodes: Sequence[Node]) -> dtypes.DType:
    typed = [node.dtype for node in nodes if not isinstance(node.op, ops.Constant)]
    with dtypes.keeping_operands_wide():
        return dtypes.promote(*(typed or [node.dtype for node in nodes]))


def custom_gradient(function: Callable[..., tuple[Any, Callable[..., Any]]]) -> Callable[..., Any]:
    """`function(*args)` returns its result and `backward(upstream)`, which replaces its gradient.

    `backward` returns a gradient, or None, for each positional argument. Its checks and its
    assignments, such as a seed's, are made in the forward pass, unless they need `upstream`.
    """

    def with_gradient(*args: Any, **kwargs: Any) -> Any:
        result, backward = function(*args, **kwargs)
        if context.tape is None:
            return result
        leaves, structure = trees.flatten(result)
        results = [as_tensor(leaf).node for leaf in leaves]
        receivers: list[Tensor] = []

        def gradients(*upstream: Tensor) -> list[Tensor]:
            found = backward(trees.unflatten(structure, upstream))
            if len(args) == 1 and (
                isinstance(args[0], tuple | list) or not isinstance(found, tuple | list)
            ):
                found = [found]
            if not isinstance(found, tuple | list) or len(found) != len(args):
                raise GradientError(f"A custom gradient must return {len(args)} value(s).")
            pairs = [
                pair
                for argument, gradient in zip(args, found, strict=True)
                for pair in zip(
                    trees.flatten(argument)[0], trees.flatten(gradient)[0], strict=False
                )
                if hasattr(pair[0], "__gingham_tensor__")
            ]
            receivers.extend(argument for argument, _ in pairs)
            return [_shaped_like(as_tensor(argument), gradient) for argument, gradient in pairs]

        with refused("a custom gradient's backward function"), armed() as alarm:
            body = _Body.trace(gradients, [node.spec for node in results])
            arguments = [as_tensor(receiver).node for receiver in receivers]
            return trees.unflatten(structure, _with_backward(results, arguments, body, alarm))

    return with_gradient


def _with_backward(
    results: list[Node], arguments: list[Node], body: _Body, alarm: Alarm
) -> list[Tensor]:
    """Give `results` the gradient that `body` computes, and make the body's assignments."""
    assert context.tape is not None
    outputs, writes, upstream = body.outputs, body.writes, set(body.parameters)
    is_outside = set(body.captured).__contains__
    late = {x for x, node in writes.items() if upstream.intersection(ancestors([node], is_outside))}
    if late.difference(alarm.states):
        raise GradientError(
            "A custom gradient's backward function cannot assign a value that depends on its "
            "upstream gradient to a variable. Return it as the gradient of a further argument."
        )
    if late:
        checks = context.tape.late_checks
        report = checks.report(alarm.faults, [writes[x] for x in alarm.states if x in writes])
        outputs, arguments = [*outputs, report], [*arguments, checks.probe]
        writes = {state: node for state, node in writes.items() if state not in alarm.states}
    inputs, saved = [*body.reads.values(), *body.captured], _values(body.reads) + body.captured
    op = ops.CustomGradient(Graph.between(body.parameters + inputs, outputs), len(results))
    assigned = Graph.between(inputs, list(writes.values())).inline(*saved)
    return _finish([*op(*results, *arguments, *saved).results(), *assigned], writes, len(results))


def _shaped_like(argument: Tensor, gradient: Any) -> Tensor:
    tensor = as_tensor(gradient, argument.dtype)
    shape = ops.elementwise.broadcast_shapes("A custom gradient", tensor.shape, argument.shape)
    summed = ops.views.sum_to(arithmetic.broadcast_to(tensor, shape).node, argument.shape)
    return Tensor(summed, tensor.traced_by)
