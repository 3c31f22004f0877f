"""`GINGHAM_DEBUG_NANS=1`: stop at the first result that holds NaN, and say where it was made.

Only results are watched, so a NaN that a `where` throws away raises nothing. The op to blame is
found by running the same inputs through the references.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from gingham.core import dtypes
from gingham.core.devices import Buffer, Device, Executable, Roles, Run
from gingham.core.ops import Graph, Node
from gingham.core.ops.callback import muted
from gingham.core.ops.control import HigherOrder
from gingham.core.ops.graph import run_reference
from gingham.core.ops.pruning import prune
from gingham.errors import NanError


def debugging_nans() -> bool:
    return os.environ.get("GINGHAM_DEBUG_NANS", "0") not in ("", "0")


def watched(executable: Executable, device: Device, graph: Graph, roles: Roles) -> Executable:
    """Return `executable`, made to raise `NanError` if that is asked for."""
    return _Watched(executable, device, graph, roles) if debugging_nans() else executable


@dataclass(frozen=True)
class _Watched(Executable):
    inner: Executable
    device: Device
    graph: Graph
    roles: Roles

    def bind(self, prepared: Sequence[Buffer], updated: Sequence[Buffer]) -> Run:
        ready = self.inner.prepare(prepared)
        run = self.inner.bind(ready, updated)
        specs = [node.spec for node in self.roles.split(self.graph.inputs)[2]]

        def checked(arguments: Sequence[Buffer]) -> list[Buffer]:
            # A rehearsal on copies, so that a bad step leaves the variables as they were.
            copies = list(map(self.device.copy, updated, specs))
            with muted(bool(updated)):  # A step's callbacks run once: below, or in the account.
                results = (self.inner.bind(ready, copies) if updated else run)(arguments)
            if _holds(np.isnan, self._download([*results, *copies], self.graph.outputs)):
                arrays = self._download([*arguments, *prepared, *updated], self.graph.inputs)
                with muted(not updated):
                    raise NanError(self._account(arrays))
            return run(arguments) if updated else results

        return checked

    def _download(self, buffers: Sequence[Buffer], nodes: Sequence[Node]) -> list[np.ndarray]:
        return [self.device.download(b, node.spec) for b, node in zip(buffers, nodes, strict=True)]

    def _account(self, arrays: list[np.ndarray]) -> str:
        try:
            _Suspect.of(prune(self.graph)).evaluate(arrays)
        except NanError as error:
            return str(error)
        return (
            f"The device {self.device.name} gave NaN where the NumPy references give none, so the "
            f"fault may be the device's. Run `gingham check --device {self.device.name}`."
        )


def _holds(test: Callable[[np.ndarray], np.ndarray], value: Any) -> bool:
    if isinstance(value, list):
        return any(_holds(test, part) for part in value)
    return dtypes.is_float(dtypes.name_of(value.dtype)) and bool(test(value).any())


class _Suspect(Graph):
    """A graph whose evaluation raises if an output holds NaN, naming the op that made it."""

    @classmethod
    def of(cls, graph: Graph) -> _Suspect:
        return cls(graph.inputs, graph.outputs)

    def evaluate(self, arrays: Sequence[np.ndarray], compute: Any = None) -> list[np.ndarray]:
        nans, infinities = _Trail(np.isnan), _Trail(np.isinf)
        operands: dict[Node, list[Any]] = {}

        def follow(node: Node, given: list[Any]) -> Any:
            value = run_reference(node, given)
            infinities.note(node, value)
            if nans.note(node, value) is node:
                operands[node] = given
            return value

        for node, array in zip(self.inputs, arrays, strict=True):
            nans.note(node, array)
            infinities.note(node, array)
        outputs = super().evaluate(arrays, follow)
        culprit = nans.first_behind(self.outputs)
        if culprit is None:
            return outputs
        if culprit in self.inputs:
            readers = (node for node in self.nodes if nans.first_behind([node]) is culprit)
            reader = next((node for node in readers if node.origin), None)
            raise NanError(
                f"NaN came in with the data or a variable, of {culprit.spec}."
                + (f" It is first read by {_place(reader)}." if reader else "")
            )
        if isinstance(culprit.op, HigherOrder):
            inside = culprit.op.with_graphs(*map(_Suspect.of, culprit.op.graphs))
            with np.errstate(all="ignore"), muted():
                inside.reference(*operands[culprit])
        message = f"NaN was first made by {_place(culprit)}{_ranges(culprit, operands[culprit])}."
        if (overflow := infinities.first_behind(culprit.inputs)) is not None:
            maker = "was given" if overflow in self.inputs else f"came from {_place(overflow)}"
            message += f" The infinity {maker}."
        raise NanError(message)


class _Trail:
    """For each value that holds something, such as NaN, the earliest node that it came from."""

    def __init__(self, test: Callable[[np.ndarray], np.ndarray]) -> None:
        self._test = test
        self._sources: dict[Node, Node] = {}

    def note(self, node: Node, value: Any) -> Node | None:
        if _holds(self._test, value):
            self._sources[node] = self.first_behind(node.inputs) or node
        return self._sources.get(node)

    def first_behind(self, nodes: Sequence[Node]) -> Node | None:
        sources = [self._sources[node] for node in nodes if node in self._sources]
        return min(sources, key=lambda node: node.serial, default=None)


def _place(node: Node) -> str:
    return f"the op {node.op.name!r}" + (f" in {node.origin!r}" if node.origin else "")


def _ranges(node: Node, operands: list[Any]) -> str:
    ranges = [
        f"{source.spec} between {float(array.min()):.3g} and {float(array.max()):.3g}"
        for source, array in zip(node.inputs, operands, strict=True)
        if source.dtype and source.size
    ]
    return f", from {', and '.join(ranges)}" if ranges else ""
