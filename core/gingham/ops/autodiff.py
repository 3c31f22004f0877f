"""Reverse-mode differentiation, from nodes to nodes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from gingham import dtypes
from gingham.ops import views
from gingham.ops.graph import ancestors
from gingham.ops.node import Constant, Fusion, Node, Result, on_behalf_of


def backpropagate(
    outputs: Sequence[Node], upstreams: Sequence[Node | None], sources: Sequence[Node]
) -> list[Node | None]:
    """Return the gradient for each source, or None where the outputs do not depend on it."""
    return [total(terms) for terms in gradient_terms(outputs, upstreams, sources)]


def gradient_terms(
    outputs: Sequence[Node], upstreams: Sequence[Node | None], sources: Sequence[Node]
) -> list[list[Node]]:
    """As `backpropagate`, but leave each source's gradient as the terms of a sum."""
    stops = set(sources)
    oldest = min((source.serial for source in sources), default=0)
    nodes = ancestors(outputs, lambda node: node in stops or node.serial < oldest)
    active = {source for source in sources if dtypes.is_float(source.dtype)}
    for node in nodes:
        differentiable = node.has_several_results or dtypes.is_float(node.dtype)
        if differentiable and not active.isdisjoint(node.inputs):
            active.add(node)

    terms: dict[Node | tuple[Node, int], list[Node]] = {}
    for output, given in zip(outputs, upstreams, strict=True):
        if given is not None and output in active:
            terms.setdefault(output, []).append(given)
    for node in reversed(nodes):
        if node in stops or node not in active:
            continue
        upstream: Any
        if isinstance(node.op, Result):
            terms.setdefault((node.inputs[0], node.op.index), []).extend(terms.pop(node, []))
            continue
        if node.has_several_results:
            upstream = [total(terms.pop((node, index), [])) for index in range(len(node.spec))]
            if all(part is None for part in upstream):
                continue
        elif (upstream := total(terms.pop(node, []))) is None:
            continue
        gradients = on_behalf_of(node, node.op.gradient, upstream, node, *node.inputs)
        for source, gradient in zip(node.inputs, gradients, strict=True):
            if gradient is not None and source in active:
                if node.op.fusion is Fusion.ELEMENTWISE:
                    gradient = views.sum_to(views.broadcast(gradient, node.shape), source.shape)
                terms.setdefault(source, []).append(gradient)
    return [terms.get(source, []) for source in sources]


def or_zeros(gradients: Sequence[Node | None], like: Sequence[Node]) -> list[Node]:
    return [found or views.zeros_like(node) for found, node in zip(gradients, like, strict=True)]


def total(terms: Sequence[Node]) -> Node | None:
    """Add gradients. Those of slices that tile an axis are joined, not padded and added."""
    if len(terms) < 2:
        return terms[0] if terms else None
    tiles: dict[int, dict[int, Node]] = {}
    rest = []
    for term in terms:
        axis = _zero_padded_axis(term)
        if axis is None or term.op.starts[axis] in tiles.setdefault(axis, {}):
            rest.append(term)
        else:
            tiles[axis][term.op.starts[axis]] = term
    for axis, by_start in tiles.items():
        parts, end = [], 0
        for start, term in sorted(by_start.items()):
            if start < end:
                rest.append(term)
                continue
            part = term.inputs[0]
            if start > end:
                gap = views.replaced(part.shape, axis, start - end)
                parts.append(views.full(gap, 0, part.dtype))
            parts.append(part)
            end = start + part.shape[axis]
        rest.append(views.place(views.concatenate(parts, axis), [0] * term.rank, term.shape))
    return sum(rest[1:], rest[0])


def _zero_padded_axis(term: Node) -> int | None:
    if not isinstance(term.op, views.Pad):
        return None
    fill = term.inputs[1].op
    padded = [axis for axis, pair in enumerate(term.op.widths) if any(pair)]
    is_zero = isinstance(fill, Constant) and fill.value == 0
    return padded[0] if is_zero and len(padded) == 1 else None
