"""The caller's x, y and sample weights as a nest of checked arrays."""

from collections.abc import Mapping, Sequence, Set
from dataclasses import replace
from typing import Any

import numpy as np
from keras.src import tree
from keras.src.backend.common import KerasTensor
from keras.src.trainers.data_adapters.data_adapter_utils import (
    pack_x_y_sample_weight,
    unpack_x_y_sample_weight,
)

from gingham.core import dtypes, feeds
from gingham.core.feeds import Checked, FeedError, Source, containers, tables
from keras_gingham.src.internals import inside
from keras_gingham.src.trainer.data import gaps
from keras_gingham.src.trainer.data.class_weights import ClassWeights
from keras_gingham.src.trainer.data.columns import FittedColumns

_PART_NAMES = ("x", "y", "sample_weight")
_UNNAMED = Source("")


class Examples:
    """Checked data, nested as a step receives it."""

    gaps: Sequence[str] = ()
    """Where a stream's batch for training holds NaN or infinity."""

    def __init__(self, nest: Any) -> None:
        self.nest = nest
        self.leaves: list[Checked] = _leaves(nest)
        if not self.leaves:
            raise FeedError("No data was given: x is None, and it is not optional.")

    @property
    def rows(self) -> int:
        return _rows(self.leaves[0])

    def take(self, rows: Any = ...) -> Any:
        """Return a batch: the same nest, of arrays."""
        return _take(self.nest, rows)

    def views(self, rows: slice) -> Any:
        """Return some rows in the dtypes in which they are held."""
        return tree.map_structure(lambda leaf: leaf.array[rows], self.nest, none_is_leaf=False)

    def detached(self) -> "Examples":
        """Return a copy that shares no memory with the caller, who may refill their arrays."""

        def copy(leaf: Checked) -> Checked:
            return replace(leaf, array=leaf.array[...].copy())

        return Examples(tree.map_structure(copy, self.nest, none_is_leaf=False))

    def require_equal_rows(self) -> None:
        first = self.leaves[0]
        for leaf in self.leaves:
            if not leaf.array.ndim:
                raise leaf.source.fault((), "a single value", "an array with a row for each sample")
            if _rows(leaf) != self.rows:
                expected = f"{self.rows} like {first.source.name}"
                fix = "The data cardinality must agree: every array has one row for each sample."
                raise leaf.source.fault((), f"{_rows(leaf)} rows", expected, fix)

    def weighted(self, class_weight: ClassWeights | None) -> "Examples":
        """Return these examples with each one weighted by its class."""
        if class_weight is None:
            return self
        x, y, sample_weight = unpack_x_y_sample_weight(self.nest)
        if sample_weight is not None:
            raise ValueError("Pass `class_weight` or `sample_weight`, but not both at once.")
        if not isinstance(y, Checked):
            raise ValueError("`class_weight` is only supported for Models with a single output.")
        targets, weights = class_weight.apply(y.take(...))
        y = y if targets.shape == y.array.shape else replace(y, array=targets)
        return Examples((x, y, feeds.check(weights, Source("class_weight"))))


class Reader:
    """Checks data against what one model declares."""

    def __init__(
        self,
        graph: Any,
        takes_text: bool,
        columns: FittedColumns,
        is_training: bool = False,
        wide: Set[str] = frozenset(),
    ) -> None:
        """`graph` is a functional model, or None. `wide` has the 64-bit dtypes of its layers."""
        self._columns, self._is_training, self._wide = columns, is_training, wide
        self._inputs = None if graph is None else inside(graph).inputs_struct
        self._outputs = None if graph is None else inside(graph).outputs_struct
        self._takes_text = takes_text

    def inputs_of(self, x: Any, source: Source) -> Any:
        """Return `x` as a nest of checked arrays."""
        return self._read(x, self._inputs, source, None)

    def arguments(
        self, x: Any, y: Any = None, sample_weight: Any = None, origin: Source = _UNNAMED
    ) -> Examples:
        """Check the arguments of `fit` and its relatives. `origin.name` prefixes their names."""
        parts = (x,) if y is None else (x, y, sample_weight)
        return Examples(pack_x_y_sample_weight(*self._parts(parts, origin)))

    def batch(self, batch: Any, origin: Source) -> Examples:
        """Check what a stream yielded, keeping its form."""
        if isinstance(batch, list | tuple):
            return Examples(tuple(self._parts(batch, origin)))
        return Examples(self._parts([batch], origin)[0])

    def require_declared_shapes(self, examples: Examples) -> None:
        """Refuse inputs of another shape than declared, to explain a model that failed on them."""
        if isinstance(x := unpack_x_y_sample_weight(examples.nest)[0], dict):
            pairs = [(x.get(name), spec) for name, spec in _named(self._inputs).items()]
        else:
            pairs = list(zip(tree.flatten(x), tree.flatten(self._inputs), strict=False))
        for leaf, spec in pairs:
            if not isinstance(leaf, Checked) or not isinstance(spec, KerasTensor):
                continue
            shape, expected = leaf.array.shape, (None, *spec.shape[1:])
            if not any(_fits(option, expected) for option in (shape, (*shape, 1))):
                fix = leaf.source.list_columns()
                if _fits((1, *shape), expected):
                    fix = "To pass a single sample, add a batch axis with x[None]."
                wanted = f"shape {expected}, as the model's Input declares"
                raise leaf.source.fault((), f"shape {shape}", wanted, fix) from None

    def _parts(self, parts: Sequence[Any], origin: Source) -> list[Any]:
        names = [*_PART_NAMES, *(f"item {number}" for number in range(3, len(parts)))]
        sources = [replace(origin, name=origin.name + name) for name in names[: len(parts)]]
        results = [self.inputs_of(parts[0], sources[0])]
        if len(parts) > 1:
            rows = Examples(results[0]).rows
            for part, source in zip(parts[1:], sources[1:], strict=True):
                results.append(self._read(part, self._outputs, source, rows))
        gaps.refuse_what_is_empty(*[_leaves(part) for part in results[:2]])
        if len(results) == 3 and isinstance(results[2], Checked) and tree.is_nested(results[1]):
            results[2] = tree.map_structure(lambda _: results[2], results[1])
        return results

    def _read(self, value: Any, declared: Any, source: Source, rows: int | None) -> Any:
        """Check x if `rows` is None, and otherwise what goes with an x of so many rows."""
        is_input = rows is None

        def read(key: Any, part: Any, spec: Any) -> Any:
            return self._read(part, spec, replace(source, name=f"{source.name}[{key!r}]"), rows)

        if value is None:
            return None
        if not isinstance(value, np.ndarray):
            specs = _named(declared)
            if isinstance(value, Mapping):
                keys = specs if is_input and specs and specs.keys() <= value.keys() else value
                return {key: read(key, value[key], specs.get(key)) for key in keys}
            by_name = len(specs) > 1 or isinstance(declared, Mapping)
            columns = containers.describe(value, source).columns if by_name else ()
            if len(columns) and (specs.keys() <= set(columns) or (is_input and len(specs) > 1)):
                return tables.read_by_name(
                    value,
                    specs,
                    source,
                    lambda key, part: self._read(part, specs[key], source, rows),
                )
            if isinstance(value, list | tuple) and _is_nest(value, declared, rows):
                parts = _children(declared)
                parts = parts if len(parts) == len(value) else [None] * len(value)
                items = list(map(read, range(len(value)), value, parts))
                return getattr(type(value), "_make", tuple if type(value) is tuple else list)(items)
        spec = _sole(declared) if is_input else None
        dtype = None if spec is None else spec.dtype
        may_be_text = self._takes_text and dtype is None
        checked = feeds.check(
            value,
            source,
            dtype,
            may_be_text=may_be_text,
            is_quantity=not is_input,
            wide=self._wide_for(_sole(declared)),
        )
        if dtype == "int64" and not self._takes_text:  # The model widens it again.
            checked = checked.in_32_bits_if_it_fits()
        width = len(checked.source.columns)
        if width < 2:  # A lone column has no order, and targets go by many names.
            return checked
        fits = spec is None or spec.shape[1:2] in ((None,), (width,))
        argument = source.name.removeprefix("validation ")
        return self._columns.aligned(argument, checked, learns=self._is_training and fits)

    def _wide_for(self, spec: KerasTensor | None) -> Set[str]:
        """A target is as wide as its output. Other data is as wide as any part of the model."""
        return self._wide if spec is None else {spec.dtype} & dtypes.NARROWER.keys()


def _leaves(nest: Any) -> list[Checked]:
    return [nest] if type(nest) is Checked else [x for x in tree.flatten(nest) if x is not None]


def _rows(leaf: Checked) -> int:
    return len(leaf.array) if leaf.array.ndim else 1


def _take(nest: Any, rows: Any) -> Any:
    if type(nest) is Checked:
        return nest.batch(rows)
    if type(nest) is tuple:  # Keras's tree functions would cost more than the slicing.
        return tuple([_take(part, rows) for part in nest])
    return tree.map_structure(lambda leaf: leaf.batch(rows), nest, none_is_leaf=False)


def _fits(shape: tuple[int, ...], expected: tuple[int | None, ...]) -> bool:
    return len(shape) == len(expected) and all(
        wanted in (None, size) for size, wanted in zip(shape, expected, strict=True)
    )


def _named(declared: Any) -> Mapping[str, Any]:
    if isinstance(declared, Mapping):
        return declared
    return {spec.name: spec for spec in tree.flatten(declared) if spec is not None}


def _children(declared: Any) -> Sequence[Any]:
    return declared if isinstance(declared, list | tuple) else tree.flatten(declared)


def _sole(declared: Any) -> KerasTensor | None:
    if declared is None or isinstance(declared, KerasTensor):
        return declared
    specs = tree.flatten(declared)
    return specs[0] if len(specs) == 1 else None


def _is_nest(items: Sequence[Any], declared: Any, rows: int | None) -> bool:
    """Return whether a list holds several inputs or targets, rather than the rows of one."""
    if len(_children(declared)) == len(items) > 0 and (len(items) > 1 or items[0] is None):
        return True
    first: Any = items
    depth = 0
    while isinstance(first, list | tuple):
        first, depth = next((item for item in first if item is not None), None), depth + 1
    if isinstance(first, Mapping):
        return True
    if not (shape := tuple(getattr(first, "shape", ()))):
        return False
    spec = _sole(declared)
    if rows is not None:
        return len(items) != rows or (shape[0] == rows and (spec is None or rows == 1))
    if spec is None or depth + len(shape) != len(spec.shape):
        return True
    return len(items) == 1 and not _fits(shape, spec.shape[depth:])
