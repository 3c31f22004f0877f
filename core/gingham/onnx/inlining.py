"""Replace the calls of functions by their nodes, each in the opset that it was written in."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from gingham.onnx.limits import MOST_DEPTH, MOST_INLINED, TooLarge
from gingham.onnx.structure import Body, Call, needed_for

_next_number = itertools.count().__next__


class Reference(NamedTuple):
    """An attribute that has the value of one of its function's."""

    name: str


@dataclass(frozen=True)
class Function:
    body: Body
    defaults: dict[str, Any]

    def applied(self, call: Call) -> list[Call]:
        """Return the calls that give the outputs of `call` from its inputs."""
        names: dict[str, str] = defaultdict(lambda: f"inlined value {_next_number()}", {"": ""})
        given = itertools.chain(call.inputs, itertools.repeat(""))
        names.update(zip([each.name for each in self.body.inputs], given, strict=False))
        copies = []
        for inner, outer in zip(self.body.outputs, call.outputs, strict=False):
            if outer and names.setdefault(inner.name, outer) != outer:
                copies.append(Call("Identity", call.name, 1, (names[inner.name],), (outer,), {}))
        attributes = self.defaults | call.attributes
        return [*[_renamed(each, names, attributes) for each in self.body.calls], *copies]


def _renamed(call: Call, names: dict[str, str], given: dict[str, Any]) -> Call:
    attributes = {}
    for name, value in call.attributes.items():
        if isinstance(value, Body):
            attributes[name] = Body(
                tuple([replace(each, name=names[each.name]) for each in value.inputs]),
                tuple([replace(each, name=names[each.name]) for each in value.outputs]),
                {names[own]: tensor for own, tensor in value.constants.items()},
                tuple([_renamed(each, names, given) for each in value.calls]),
                {names[own]: number for own, number in value.narrow.items()},
            )
        elif not isinstance(value, Reference):
            attributes[name] = value
        elif value.name in given:
            attributes[name] = given[value.name]
    inputs, outputs = (tuple([names[n] for n in side]) for side in (call.inputs, call.outputs))
    return Call(call.op, call.name, call.opset, inputs, outputs, attributes)


def inlined(body: Body, functions: Mapping[str, Function]) -> Body:
    """Return `body` with no call of `functions`. What would be too large is refused unbuilt."""
    nodes = _Sizes(functions).of(body, 0).nodes
    if not functions:
        return body
    if nodes - _Sizes({}).of(body, 0).nodes > MOST_INLINED:
        raise TooLarge(
            f"Written out, the model's functions would make {nodes:,} nodes. gingham lets them add "
            f"{MOST_INLINED:,}."
        )

    def flat(calls: Iterable[Call]) -> Iterable[Call]:
        for call in calls:
            if call.op in functions:
                yield from flat(functions[call.op].applied(call))
            else:
                own = {n: whole(x) for n, x in call.attributes.items() if isinstance(x, Body)}
                yield replace(call, attributes=call.attributes | own) if own else call

    def whole(body: Body) -> Body:
        wanted = [each.name for each in body.outputs]
        return replace(body, calls=needed_for(wanted, list(flat(body.calls))))

    return whole(body)


class _Size(NamedTuple):
    nodes: int
    depth: int


class _Sizes:
    """Bounds on what inlining makes, found in one visit to each function."""

    def __init__(self, functions: Mapping[str, Function]) -> None:
        self._functions = functions
        self._known: dict[int, _Size] = {}

    def of(self, body: Body, outer_depth: int) -> _Size:
        if id(body) not in self._known and outer_depth <= MOST_DEPTH:
            sizes = [self._of_call(call, outer_depth + 1) for call in body.calls]
            depth = max([each.depth for each in sizes], default=0)
            self._known[id(body)] = _Size(sum(each.nodes for each in sizes), depth)
        if outer_depth > MOST_DEPTH or outer_depth + self._known[id(body)].depth > MOST_DEPTH:
            raise TooLarge(
                f"The model's functions, loops and branches lie more than {MOST_DEPTH} deep within "
                "each other, which is gingham's limit, or one of its functions calls itself."
            )
        return self._known[id(body)]

    def _of_call(self, call: Call, outer_depth: int) -> _Size:
        function = self._functions.get(call.op)
        defaults = function.defaults.values() if function else ()
        bodies = [*call.bodies, *[each for each in defaults if isinstance(each, Body)]]
        inner = [self.of(body, outer_depth) for body in bodies]
        nodes = 1 + len(call.inputs + call.outputs) // 16 + sum(each.nodes for each in inner)
        depth = max([1 + each.depth for each in inner], default=0)
        if function is None:
            return _Size(nodes, depth)
        own = self.of(function.body, outer_depth)  # Each of its nodes may take the given graphs.
        return _Size(nodes * max(own.nodes, 1), depth + 1 + own.depth)
