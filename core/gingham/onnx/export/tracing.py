"""Trace a function at given sizes of its open axes, and find which of those must be equal."""

from __future__ import annotations

import itertools
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from gingham.core.ops import Graph, Spec
from gingham.core.ops.graph import ancestors, substitute
from gingham.core.ops.pruning import prune
from gingham.errors import OnnxError, TracingError
from gingham.onnx.export.indices import FileAlarm
from gingham.onnx.structure import Declared
from gingham.tensor import State, as_tensor, flush
from gingham.tensor.context import context, opening
from gingham.tensor.storage import Storage, Stored
from gingham.transforms import Trace

Axis = tuple[int, int]
"""An input's position, and one of its axes."""
Sizes = Sequence[int]
"""One for each group of open axes."""

# The first of these at which the function runs is its example. Some suit an image network's five
# halvings, and the smaller a short table of positions.
_USUAL_SIZES = (128, 96, 224, 256, 64, 32, 16, 8, 4)
_USUAL_ROWS = 8
_MOST_SPLITS = 64  # Tries at parting one group of axes. All the subsets of six fit.


class Tracer:
    def __init__(
        self,
        function: Callable[..., Mapping[str, Any]],
        inputs: Sequence[Declared],
        variable_names: Mapping[State, str],
    ) -> None:
        self._function, self._inputs, self._variable_names = function, inputs, variable_names
        self._error: Exception | None = None
        self._constants: dict[Any, Storage] = {}
        self.output_names: list[str] = []
        self.weight_names: dict[Storage, str] = {}
        shapes = [each.shape or () for each in inputs]
        axes = [(i, axis) for i, s in enumerate(shapes) for axis, n in enumerate(s) if n is None]
        self._usual = self._find_usual(axes) if axes else {}
        firsts, others = [a for a in axes if not a[1]], [a for a in axes if a[1]]
        self._groups = [*self._parted(firsts), *self._parted(others)]
        self.usual: Sizes = tuple([self._usual[group[0]] for group in self._groups])

    @property
    def axis_names(self) -> list[str]:
        firsts = [group[0] for group in self._groups]
        names = [f"{self._inputs[position].name}_axis{axis}" for position, axis in firsts]
        return ["batch", *names[1:]] if firsts and not firsts[0][1] else names

    @property
    def input_names(self) -> list[str]:
        return [each.name for each in self._inputs]

    @property
    def remedy(self) -> str:
        """Fix the axes after the first, or if there are none, the first."""
        fixes_rows = not any(None in (each.shape or ())[1:] for each in self._inputs)
        specs = []
        for each in self._inputs:
            fixed = [1 if fixes_rows else None, *[64] * 32]
            shape = tuple([b if a is None else a for a, b in zip(each.shape or (), fixed)])  # noqa: B905
            specs.append(f"keras.InputSpec(shape={shape}, dtype={each.dtype!r})")
        return (
            "Or give the axis a fixed size: in the model's Input, or as in "
            f"input_signature=[{', '.join(specs)}]."
        )

    def trace(self, sizes: Sizes) -> Graph:
        """Return the graph for a file: it fails where an index is out of range."""
        return self._trace(self._by_axis(sizes), checks=True)

    def attempt(self, sizes: Sizes) -> Graph | None:
        """Return a plain trace, or None if the function does not take these sizes."""
        return self._try(self._by_axis(sizes))

    def _by_axis(self, sizes: Sizes) -> dict[Axis, int]:
        return {axis: n for group, n in zip(self._groups, sizes, strict=True) for axis in group}

    def _find_usual(self, axes: list[Axis]) -> dict[Axis, int]:
        errors = []
        for size in _USUAL_SIZES if any(axis for _, axis in axes) else _USUAL_SIZES[:1]:
            sizes = {axis: size if axis[1] else _USUAL_ROWS for axis in axes}
            if self._try(sizes) is not None:
                return sizes
            errors.append(self._error)
        assert errors[0] is not None
        listed = ", ".join(f"axis {a} of the input {self._inputs[i].name!r}" for i, a in axes)
        raise OnnxError(
            f"The model runs at none of the sizes tried for {listed}. Mend this failure: "
            f"{errors[0]}\n{self.remedy}"
        ) from errors[0]

    def _parted(self, axes: list[Axis]) -> list[list[Axis]]:
        """Return the smallest groups of `axes` whose size can change apart from the rest."""
        subsets = (c for n in range(1, len(axes) // 2 + 1) for c in itertools.combinations(axes, n))
        for subset in itertools.islice(subsets, _MOST_SPLITS):
            usual = self._usual[subset[0]]
            if any(
                self._try(self._usual | dict.fromkeys(subset, n))
                for n in (usual * 3 // 4, usual * 2)
            ):
                return [list(subset), *self._parted([a for a in axes if a not in subset])]
        return [axes] if axes else []

    def _try(self, sizes: dict[Axis, int]) -> Graph | None:
        try:
            return self._trace(sizes, checks=False)
        except (OnnxError, TracingError):  # The model takes these sizes, but no file could.
            raise
        except Exception as error:  # A model may refuse a size in any way that it likes.
            self._error = error
            return None

    def _trace(self, sizes: dict[Axis, int], checks: bool) -> Graph:
        """Return a graph of the inputs alone, whose weights are `Stored` leaves."""
        flush()
        # Any warning would be of sizes that the user never chose.
        with warnings.catch_warnings(action="ignore"), Trace().running() as trace, opening():
            arguments = []
            for position, each in enumerate(self._inputs):
                shape: Any = [sizes.get((position, a), n) for a, n in enumerate(each.shape or ())]
                arguments.append(trace.placeholder(Spec(tuple(shape), each.dtype or "float32")))
            inputs, outer, alarm = [x.node for x in arguments], context.alarm, FileAlarm(trace)
            context.is_exporting, context.alarm = True, alarm if checks else None
            try:
                results = self._function(*arguments)
                outputs = alarm.guarding([as_tensor(value).node for value in results.values()])
            finally:
                context.is_exporting, context.alarm = False, outer
            written = trace.writes()
        needed, weights = ancestors(outputs), {}
        for node in needed:  # One storage for equal constants, so that equal traces are equal.
            if isinstance(node.op, Stored):
                key = node.spec, node.op.storage.array().tobytes()
                weights[node] = Stored(self._constants.setdefault(key, node.op.storage))()
        for state, node in trace.reads.items():
            name = self._variable_names.get(state, "weight")
            if state in written and node in needed:
                raise OnnxError(
                    f"Each call of the model changes its variable {name!r}, as a stateful RNN or a "
                    "layer that draws random numbers does, and an ONNX file keeps no state. Make "
                    "the state, or the noise, an input of the model."
                )
            storage = state.read_now().computed()
            weights[node], self.weight_names[storage] = Stored(storage)(), name
        self.output_names = list(results)
        return prune(Graph(inputs, substitute(outputs, weights | {node: node for node in inputs})))
