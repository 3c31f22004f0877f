"""A schedule: plain data that says which kernels run, in which order, on which memory."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from gingham.compiler.kernels import Kernel
from gingham.core.ops import Node, Spec
from gingham.core.ops.filling import KEPT


@dataclass(frozen=True, eq=False)
class Block:
    """Memory that has no address yet."""

    size: int


class Place(NamedTuple):
    """Where a dense array starts: `offset` bytes into one of the program's buffers.

    Inside loops, add `steps[depth]` bytes for each finished turn of the loop at that depth, with
    the outermost first. Missing steps are zero.
    """

    buffer: Any
    offset: int = 0
    steps: tuple[int, ...] = ()
    span: tuple[int, int] | None = None
    """In an arena of a known size, the start and the end of the block that the array lies in."""


@dataclass(frozen=True)
class Launch:
    kernel: Kernel
    places: tuple[Place, ...]  # One for each operand.
    nodes: tuple[Node, ...] = field(metadata=KEPT)  # What it computes, for reports.
    refusal: str = field(default="", kw_only=True)
    """Why it is not part of the kernel that makes its last operand."""


@dataclass(frozen=True)
class Loop:
    """Run `body` `count` times, or if that is None, while the bool at `places[0]` is true."""

    body: tuple[Step, ...]
    count: int | None
    places: tuple[Place, ...]


@dataclass(frozen=True)
class Branch:
    """Run the branch that the int32 at `places[0]` picks. It is always in range."""

    branches: tuple[tuple[Step, ...], ...]
    places: tuple[Place, ...]


@dataclass(frozen=True)
class Call:
    """Leave generated code for one node: the device's hand-written kernel, or the reference."""

    node: Node
    places: tuple[Place, ...]  # The inputs, then the results.

    @property
    def input_specs(self) -> list[Spec]:
        return [source.spec for source in self.node.inputs]

    @property
    def result_specs(self) -> list[Spec]:
        return self.node.spec if self.node.has_several_results else [self.node.spec]


Step = Launch | Loop | Branch | Call


@dataclass(frozen=True)
class Program:
    """Its buffers are numbered: the inputs, then the outputs, then arenas for everything else."""

    inputs: tuple[Spec, ...]
    outputs: tuple[Spec, ...]  # Apart from those that overwrite an input.
    arenas: tuple[int, ...]  # In bytes. There is one, unless the target limits an allocation.
    steps: tuple[Step, ...]

    @property
    def arena_bytes(self) -> int:
        return sum(self.arenas)


@dataclass(frozen=True)
class Plan:
    """A compiled graph.

    `prepare` takes the fixed inputs. `main` takes the arguments, the fixed inputs, the outputs of
    `prepare`, and the updated inputs.
    """

    prepare: Program
    main: Program

    @property
    def prepared_bytes(self) -> int:
        return sum(spec.nbytes for spec in self.prepare.outputs)

    @property
    def memory_bytes(self) -> int:
        """What a run needs besides its inputs."""
        held = sum(spec.nbytes for spec in self.prepare.outputs + self.main.outputs)
        return held + max(self.prepare.arena_bytes, self.main.arena_bytes)


def bodies_of(step: Step) -> tuple[tuple[Step, ...], ...]:
    """Return a loop's body, or a branch's alternatives. Other steps have none."""
    if isinstance(step, Loop):
        return (step.body,)
    return step.branches if isinstance(step, Branch) else ()


def with_bodies(step: Step, change: Callable[..., tuple[Step, ...]], *others: Any) -> Step:
    """Return the step with `change(body, *others)` in place of each of its bodies."""
    if isinstance(step, Loop):
        return replace(step, body=change(step.body, *others))
    if isinstance(step, Branch):
        return replace(step, branches=tuple([change(each, *others) for each in step.branches]))
    return step


def walk(steps: Sequence[Step]) -> Iterator[Step]:
    """Yield every step, those inside loops and branches too."""
    for step in steps:
        yield step
        for body in bodies_of(step):
            yield from walk(body)


def relocated(steps: Sequence[Step], move: Callable[[Place], Place]) -> tuple[Step, ...]:
    inner = (with_bodies(step, relocated, move) for step in steps)
    return tuple([replace(step, places=tuple(map(move, step.places))) for step in inner])
