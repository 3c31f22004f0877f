"""A model's graph as plain data, so that the protobuf and its copy of the weights can be freed."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from gingham.core.dtypes import DType
from gingham.support.lru import cached_property
from gingham.tensor import Tensor

Value = Tensor | list[Tensor] | None
"""A tensor, a sequence, or an optional that is empty."""


@dataclass(frozen=True)
class Declared:
    """An input or an output of a graph. An axis of any length is None, or a name for its length."""

    name: str
    dtype: DType | None
    shape: tuple[int | str | None, ...] | None  # None if even the rank is open.
    kind: Literal["tensor", "sequence"] = "tensor"
    is_optional: bool = False
    narrow: int = 0  # The element type, if it has under eight bits.

    def __str__(self) -> str:
        extents = ["..."] if self.shape is None else ["?" if n is None else n for n in self.shape]
        return f"{self.name!r}: {self.dtype}[{', '.join(map(str, extents))}]"


@dataclass(frozen=True)
class Metadata:
    """What a file says of itself, under ONNX Runtime's names."""

    producer_name: str
    graph_name: str
    domain: str
    description: str
    graph_description: str
    version: int
    custom_metadata_map: dict[str, str]


@dataclass(frozen=True)
class Call:
    """One node of the file. An input or an output that is left out has an empty name."""

    op: str
    name: str
    opset: int
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    attributes: dict[str, Any]

    @property
    def bodies(self) -> list[Body]:
        return [value for value in self.attributes.values() if isinstance(value, Body)]

    @cached_property
    def reads(self) -> list[str]:
        """Its inputs, and what its subgraphs take from outside."""
        captured = [name for body in self.bodies for name in body.captured]
        return [name for name in dict.fromkeys([*self.inputs, *captured]) if name]

    def __str__(self) -> str:
        return f"the {self.op} node {self.name!r}"


@dataclass(frozen=True)
class Body:
    """The main graph, a branch, a loop's body or a function. Each call follows those it needs."""

    inputs: tuple[Declared, ...]
    outputs: tuple[Declared, ...]
    constants: dict[str, Tensor]
    calls: tuple[Call, ...]
    narrow: dict[str, int] = field(default_factory=dict)
    """The element types of the inputs and constants that have under eight bits."""

    @cached_property
    def captured(self) -> list[str]:
        own = {*self.constants, *[each.name for each in self.inputs]}
        own.update(name for call in self.calls for name in call.outputs)
        return [name for name in self.needed_from(0) if name not in own]

    def needed_from(self, position: int) -> list[str]:
        """Return the names that the outputs, and the calls from `position` on, read."""
        names = [name for call in self.calls[position:] for name in call.reads]
        return list(dict.fromkeys([*names, *[each.name for each in self.outputs]]))

    def walk(self) -> Iterator[Call]:
        """Yield every call, those in subgraphs too."""
        for call in self.calls:
            yield call
            for body in call.bodies:
                yield from body.walk()


def needed_for(outputs: Iterable[str], calls: Sequence[Call]) -> tuple[Call, ...]:
    """Return those of some sorted calls that `outputs` need."""
    needed, kept = set(filter(None, outputs)), []
    for call in reversed(calls):
        if needed.intersection(call.outputs):
            needed.update(call.reads)
            kept.append(call)
    return tuple(reversed(kept))
