"""Reverse-mode differentiation, from nodes to nodes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from gingham.core import dtypes
from gingham.core.extents import same
from gingham.core.ops import views
from gingham.core.ops.graph import ancestors
from gingham.core.ops.node import Constant, Fusion, Node, Op, Result, next_serial, on_behalf_of
from gingham.core.ops.terms import Patch, Term, Terms, anywhere, either, guarded, is_guard, total


class Termwise(Op):
    """An op with several results, whose gradient says which paths exist and what they touch."""

    def gradient_terms(self, upstream: list[Terms], result: Node, *inputs: Any) -> list[Terms]:
        """Return the terms for each input, from those for each result."""
        raise NotImplementedError


def backpropagate(
    outputs: Sequence[Node], upstreams: Sequence[Node | None], sources: Sequence[Node]
) -> list[Node | None]:
    """Return the gradient for each source, or None where the outputs do not depend on it."""
    given = [[] if node is None else [Term(node)] for node in upstreams]
    return [_value_of(terms) for terms in gradient_terms(outputs, given, sources)]


def gradient_terms(
    outputs: Sequence[Node], upstreams: Sequence[Terms], sources: Sequence[Node]
) -> list[Terms]:
    """As `backpropagate`, but leave each gradient as the terms of a sum."""
    stops = set(sources)
    oldest = min((source.serial for source in sources), default=0)
    nodes = ancestors(outputs, lambda node: node in stops or node.serial < oldest)
    active = {source for source in sources if dtypes.is_float(source.dtype)}
    for node in nodes:
        differentiable = node.has_several_results or dtypes.is_float(node.dtype)
        if differentiable and not active.isdisjoint(node.inputs):
            active.add(node)

    terms: dict[Node | tuple[Node, int], Terms] = {}
    for output, given in zip(outputs, upstreams, strict=True):
        if output in active:
            terms.setdefault(output, []).extend(given)
    for node in reversed(nodes):
        if node in stops or node not in active:
            continue
        if isinstance(node.op, Result):
            terms.setdefault((node.inputs[0], node.op.index), []).extend(terms.pop(node, []))
            continue
        several = node.has_several_results
        keys = [(node, index) for index in range(len(node.spec))] if several else [node]
        upstream = [terms.pop(key, []) for key in keys]
        if any(upstream):
            found = on_behalf_of(node, _through, node, upstream, active)
            for source, more in zip(node.inputs, found, strict=True):
                if source in active:
                    terms.setdefault(source, []).extend(more)
    return [terms.get(source, []) for source in sources]


def or_zeros(gradients: Sequence[Node | None], like: Sequence[Node]) -> list[Node]:
    return [found or views.zeros_like(node) for found, node in zip(gradients, like, strict=True)]


def _value_of(terms: Terms) -> Node | None:
    return total([term.value for term in terms])


def _through(node: Node, upstream: list[Terms], active: set[Node]) -> list[Terms]:
    """Return the terms for each of a node's inputs."""
    op, is_elementwise = node.op, node.op.fusion is Fusion.ELEMENTWISE
    if isinstance(op, Termwise):
        return op.gradient_terms(upstream, node, *node.inputs)
    if isinstance(op, views.Reshape) and any(Patch.of(term.value) for term in upstream[0]):
        shape = node.inputs[0].shape  # The patches stay apart, for a loop to add in place.
        return [[Term(views.reshape(value, shape), anywhere(when)) for value, when in upstream[0]]]

    terms = [term for each in upstream for term in each]
    when = either(terms if is_elementwise else [Term(v, anywhere(w)) for v, w in terms])
    values, first_serial = list(map(_value_of, upstream)), next_serial()
    gradients = op.gradient(values if node.has_several_results else values[0], node, *node.inputs)
    found: list[Terms] = []
    for source, gradient in zip(node.inputs, gradients, strict=True):
        if gradient is None or source not in active:
            found.append([])
            continue
        if when is not None and not _keeps_zeros(gradient, values, first_serial):
            gradient = guarded(gradient, when)
        own = _both(when, node.inputs[0]) if is_guard(node) else when
        if is_elementwise:
            gradient = views.sum_to(views.broadcast(gradient, node.shape), source.shape)
        fits = own is None or not own.rank or same(source.shape, node.shape)
        found.append([Term(gradient, own if fits else anywhere(own))])
    return found


def _keeps_zeros(gradient: Node, upstream: Sequence[Node | None], first_serial: int) -> bool:
    """Whether a rule only moves and adds the upstream, and so meets no infinite slope."""
    return all(
        node.serial > first_serial
        or node in upstream
        or isinstance(node.op, Constant)
        or not (node.has_several_results or dtypes.is_float(node.dtype))
        for node in ancestors([gradient], lambda node: node.serial < first_serial)
    )


def _both(first: Node | None, second: Node) -> Node:
    return second if first is None else first & second
