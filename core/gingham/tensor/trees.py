"""Nests of lists, tuples and dicts. None is an empty nest, and anything else is a leaf.

optree takes subclasses, such as the lists and dicts that Keras's layers hold, for leaves. It
flattens a call's arguments in 2 us, as this does, so converting those first would double the cost.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Iterator, Mapping
from typing import Any

from gingham.errors import ShapeError

Structure = Hashable
_LEAF = "*"


def flatten(tree: Any) -> tuple[list[Any], Structure]:
    leaves: list[Any] = []
    return leaves, _collect(tree, leaves)


def _collect(tree: Any, leaves: list[Any]) -> Structure:
    if tree is None:
        return None
    if isinstance(tree, list | tuple):
        kind = type(tree) if hasattr(tree, "_fields") else list if isinstance(tree, list) else tuple
        return kind, None, tuple([_collect(item, leaves) for item in tree])
    if isinstance(tree, dict):
        return dict, tuple(tree), tuple([_collect(item, leaves) for item in tree.values()])
    leaves.append(tree)
    return _LEAF


def unflatten(structure: Structure, leaves: Iterable[Any]) -> Any:
    return _rebuild(structure, iter(leaves))


def _rebuild(structure: Any, leaves: Iterator[Any]) -> Any:
    if structure is None:
        return None
    if structure is _LEAF:
        return next(leaves)
    kind, keys, children = structure
    items = [_rebuild(child, leaves) for child in children]
    if kind is dict:
        return dict(zip(keys, items, strict=True))
    return kind(items) if kind in (list, tuple) else kind(*items)


def flatten_like(structure: Any, tree: Any, what: str) -> list[Any]:
    """Return the leaves in the order of `structure`. Lists pass for tuples, and keys may move."""
    nested = isinstance(tree, list | tuple | dict)
    if structure is None or structure is _LEAF:
        if not nested and (tree is None) == (structure is None):
            return [] if tree is None else [tree]
    else:
        kind, keys, children = structure
        items = None
        if kind is dict and isinstance(tree, Mapping) and set(tree) == set(keys):
            items = [tree[key] for key in keys]
        elif kind is not dict and isinstance(tree, list | tuple) and len(tree) == len(children):
            items = list(tree)
        if items is not None:
            pairs = zip(children, items, strict=True)
            return [leaf for child, item in pairs for leaf in flatten_like(child, item, what)]
    wanted, found = (
        _rebuild(each, iter(lambda: _LEAF, None)) for each in (structure, flatten(tree)[1])
    )
    raise ShapeError(f"{what} must be nested as {wanted}, but are nested as {found}.")
