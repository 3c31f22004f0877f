"""Trace a function once for each signature, compile it, and replay it."""

from __future__ import annotations

import functools
import types
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from gingham.core import dtypes
from gingham.core.devices import (
    Buffer,
    Device,
    Executable,
    Notes,
    Roles,
    Run,
    compile_on,
    current_device,
)
from gingham.core.feeds import to_array
from gingham.core.ops import Graph, Spec
from gingham.core.ops.control import HigherOrder, While
from gingham.core.ops.elementwise import select
from gingham.core.ops.node import next_serial
from gingham.errors import ImpureError, TracingError, warn
from gingham.support.collector import collector_paused
from gingham.support.interrupts import Uninterrupted
from gingham.tensor import timing, trees
from gingham.tensor.checks import Checks, armed
from gingham.tensor.context import context
from gingham.tensor.evaluation import close_over
from gingham.tensor.nans import watched
from gingham.tensor.state import State, ledger, state_of
from gingham.tensor.storage import Storage
from gingham.tensor.tensor import Tensor, as_tensor, flush
from gingham.transforms.changes import Effects, Readings, Tracked
from gingham.transforms.changes.places import Place
from gingham.transforms.control import Procedures
from gingham.transforms.signatures import Shared, Signatures
from gingham.transforms.static import Static, StaticArguments
from gingham.transforms.tracing import Trace

# Bounds, from measurements, on what any signature holds and on a node's share of its plan.
_SIGNATURE_BYTES, _NODE_BYTES = 2**16, 600
_SEED_BYTES = 64  # All that a sampling loop assigns is seeds and counters.
_LONG_LOOP = 2**28  # Work that takes milliseconds on any device, beside which copies cost nothing.
_ARRAYS = (Tensor, np.ndarray, np.generic)


@dataclass(frozen=True)
class Traced:
    """A function's graph. Its inputs are the arguments, `constants`, `reads`, then `writes`.

    Its outputs are the tensors among `results`, the `alarm`, then the new values of `writes`.
    """

    graph: Graph
    constants: list[Storage]
    reads: list[State]
    writes: list[State]
    structure: trees.Structure
    results: list[Any]  # A Spec for each tensor, and any other leaf as it was.
    checks: Checks
    alarm: list[Spec]

    @property
    def roles(self) -> Roles:
        return Roles(len(self.constants) + len(self.reads), len(self.writes))


class Compiled:
    """A traced function on one device, bound to its variables."""

    def __init__(
        self, name: str, traced: Traced, device: Device, notes: Notes, keeps_graph: bool
    ) -> None:
        self._name = name
        self.traced, self.device, self._notes = traced, device, notes
        self._keeps_graph = keeps_graph
        self._executable: Executable | None = None
        self._identity = next_serial() + 1
        self._versions: list[int] | None = None
        self._prepared: Sequence[Buffer] = ()
        self._updated: list[Buffer] = []
        self._run: Run | None = None
        self._changes_seen = -1
        self._shared = notes.of(Shared)
        constants = self._shared.new_bytes(traced.constants)
        self.held_bytes = _SIGNATURE_BYTES + _NODE_BYTES * len(traced.graph.nodes) + constants
        self._saved_bytes = 0
        is_cheap_to_undo = all(state.spec.nbytes <= _SEED_BYTES for state in traced.writes)
        self._may_be_cut_short = is_cheap_to_undo and _has_long_loop(traced.graph)

    @property
    def executable(self) -> Executable:
        traced = self.traced  # Read first, since a thread that has compiled may drop its graph.
        if self._executable is None:
            roles = replace(traced.roles, notes=self._notes)
            with timing.spent(timing.COMPILING):
                executable = compile_on(self.device, traced.graph, roles)
            self.held_bytes += executable.prepared_bytes
            self._executable = watched(executable, self.device, traced.graph, roles)
            if not self._keeps_graph:
                self.traced = replace(traced, graph=Graph((), ()))
        return self._executable

    def __call__(self, arrays: list[Any]) -> Any:
        traced, device, executable = self.traced, self.device, self.executable
        for check in traced.checks.before:
            check(arrays[check.position])
        arguments = [_buffer(array, device) for array in arrays]
        run = functools.partial(
            self._update if traced.writes else self._read, executable, arguments
        )
        if (timings := timing.current.timings) is None:
            buffers = iter(run())
        else:
            operands = functools.partial(self._spare_operands, arguments)
            buffers = iter(timings.run(self._name, device, executable, operands, run))
        leaves: list[Any] = [
            Tensor(Storage.of_buffer(leaf, device, next(buffers))) if type(leaf) is Spec else leaf
            for leaf in (*traced.results, *traced.alarm)
        ]
        if traced.alarm:  # This waits for the step, so no later one can start.
            traced.checks.raise_if_set(leaves[len(traced.results) :])
        return trees.unflatten(traced.structure, leaves)

    def _spare_operands(self, arguments: list[Buffer]) -> timing.Operands:
        """Return the inputs for a run that changes no variable."""
        traced, device = self.traced, self.device
        fixed = [storage.on(device) for storage in traced.constants]
        with ledger.lock:
            fixed += [state.buffer_to_read(device) for state in traced.reads]
            copies = [device.copy(x.buffer_to_read(device), x.spec) for x in traced.writes]
        return arguments, fixed, copies

    def _update(self, executable: Executable, arguments: list[Buffer]) -> list[Buffer]:
        with ledger.lock:
            run = self._run
            if run is None or ledger.last_writer != self._identity:
                run = self._bind(executable)
            ledger.changes += 1
            ledger.last_writer = self._identity
            if self._may_be_cut_short:
                return self._undoable(run, arguments)
            with Uninterrupted():
                return run(arguments)

    def _undoable(self, run: Run, arguments: list[Buffer]) -> list[Buffer]:
        """Let Ctrl-C stop the run, and then put the variables back."""
        device, states = self.device, self.traced.writes
        saved = [device.copy(x, state.spec) for x, state in zip(self._updated, states, strict=True)]
        try:
            return run(arguments)
        except BaseException:
            with Uninterrupted():
                for state, buffer in zip(states, saved, strict=True):
                    state.write_now(Tensor(Storage.of_buffer(state.spec, device, buffer)))
            raise

    def _read(self, executable: Executable, arguments: list[Buffer]) -> list[Buffer]:
        """Run without the lock, and again with it only if another thread moved the variables."""
        seen, run = self._changes_seen, self._run
        if run is None or seen != ledger.changes:
            with ledger.lock:
                run, seen = self._bind(executable), ledger.changes
        results = run(arguments)
        if seen == ledger.changes:
            return results
        with ledger.lock:
            current = self._bind(executable)
            return results if current is run else current(arguments)

    def _bind(self, executable: Executable) -> Run:
        """Catch up with whatever has happened to the variables."""
        traced, device = self.traced, self.device
        ledger.last_writer = 0
        versions = [state.version for state in traced.reads]
        if versions != self._versions:
            self._run, self._prepared, self._versions = None, (), None  # Free them first.
            for state in (*traced.reads, *traced.writes):
                state.join_backlog()
            fixed = [storage.on(device) for storage in traced.constants]
            fixed += [state.buffer_to_read(device) for state in traced.reads]
            prepared, saved = self._shared.merged(executable.prepare(fixed), fixed)
            self.held_bytes -= saved - self._saved_bytes
            self._prepared, self._versions, self._saved_bytes = prepared, versions, saved
        updated = [state.buffer_to_update(device) for state in traced.writes]
        if self._run is None or any(
            a is not b for a, b in zip(updated, self._updated, strict=True)
        ):
            self._run, self._updated = executable.bind(self._prepared, updated), updated
        self._changes_seen = ledger.changes
        return self._run


class Version:
    """What has been compiled of a function while the values that it reads stayed the same."""

    def __init__(self, name: str, readings: Readings) -> None:
        self.readings = readings
        self.compiled: Signatures[Compiled] = Signatures(name)
        self.notes = Notes()
        self.impure: dict[Hashable, str] = {}
        """Why some signatures cannot be compiled."""


class Jitted:
    """What `jit` returns."""

    __wrapped__: Callable[..., Any]

    def __init__(
        self,
        function: Callable[..., Any],
        static: StaticArguments | None = None,
        quiet: bool = False,
    ) -> None:
        """If `quiet`, the caller deals with values that keep changing."""
        functools.update_wrapper(self, function, updated=())
        self._function = function if static is None else static.call
        self._static = static
        self._name = getattr(function, "__qualname__", "A function")
        self.versions = Tracked(functools.partial(Version, self._name), "" if quiet else self._name)

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        leaves, structure = self._arguments(args, kwargs)
        if context.scope is None:  # Or else it is part of a larger trace, or of a gradient.
            try:
                compiled = self._find(leaves, structure)
            except ImpureError as error:
                warn(f"{self._name} is not compiled, which is slow. {error}")
            else:
                return compiled([x for x in leaves if isinstance(x, _ARRAYS)])
        tensors = [as_tensor(leaf) if isinstance(leaf, _ARRAYS) else leaf for leaf in leaves]
        args, kwargs = trees.unflatten(structure, tensors)
        return self._function(*args, **kwargs)

    def compiled_for(self, *args: Any, **kwargs: Any) -> Compiled:
        """Trace for these arguments, without compiling or running."""
        return self._find(*self._arguments(args, kwargs))

    def _arguments(self, args: Any, kwargs: dict[str, Any]) -> tuple[list[Any], trees.Structure]:
        given = (args, kwargs) if self._static is None else self._static.marked(args, kwargs)
        leaves, structure = trees.flatten(given)
        arrays = [to_array(x) if isinstance(x, np.ndarray | np.generic) else x for x in leaves]
        return arrays, structure

    def _find(self, leaves: list[Any], structure: trees.Structure) -> Compiled:
        device, rules = current_device(), (dtypes.default_float(), dtypes.narrows())
        key = (device, rules, structure, *map(_signature, leaves))
        version = self.versions.current()
        return version.compiled.get(key, lambda: self._make(leaves, structure, key, version))

    def _make(
        self, leaves: list[Any], structure: trees.Structure, key: Hashable, version: Version
    ) -> Compiled:
        if key in version.impure:
            raise ImpureError(version.impure[key])
        # Tools look at a function's first graph. A thousand would slow Python's collector down.
        is_first = not version.compiled.values()
        try:
            traced = self._trace(leaves, structure, version)
        except ImpureError as error:
            version.impure[key] = str(error)
            raise
        return Compiled(self._name, traced, current_device(), version.notes, keeps_graph=is_first)

    @timing.spent(timing.COMPILING)
    @collector_paused()
    def _trace(self, leaves: list[Any], structure: trees.Structure, version: Version) -> Traced:
        """Trace again after a call that set things up, such as new variables or a cache."""
        static = [x.value if type(x) is Static else x for x in leaves if not isinstance(x, _ARRAYS)]

        def attempt() -> tuple[Traced, Trace, Effects]:
            with version.readings.recording(self.__wrapped__, static) as effects:
                traced, trace = self._trace_once(leaves, structure, version.notes)
            if effects.changed or effects.has_drawn:  # It may have been an optimizer's Python.
                version.notes.of(Procedures).clear()
            return traced, trace, effects

        flush()
        traced, first, effects = attempt()
        if first.created:  # Variables that the first call made are state from now on.
            traced, _, effects = attempt()
            first.rewind(traced.writes)
        if effects:
            try:
                again, _, repeated = attempt()
            except TracingError:  # Such as for a tensor that the first trace left behind.
                _refuse_changes(effects.given_tensors)
                raise
            _require_pure(effects, repeated, _are_alike(traced, again))
            traced = again
        return traced

    def _trace_once(
        self, leaves: list[Any], structure: trees.Structure, notes: Notes
    ) -> tuple[Traced, Trace]:
        with Trace(notes).running() as trace, armed(trace) as alarm:
            given = [trace.placeholder(_spec(x)) if isinstance(x, _ARRAYS) else x for x in leaves]
            inputs = [leaf.node for leaf in given if isinstance(leaf, Tensor)]
            args, kwargs = trees.unflatten(structure, given)
            returned, nesting = trees.flatten(self._function(*args, **kwargs))
            returned = [as_tensor(x) if hasattr(x, "__gingham_tensor__") else x for x in returned]
            writes = trace.writes()
            outputs = [leaf.node for leaf in returned if isinstance(leaf, Tensor)]
            checks = alarm.finish(inputs, [*outputs, *writes.values()])
            if alarms := [state.read().node for state in alarm.states]:
                is_silent = alarm.is_silent().node
                writes = {x: select(is_silent, new, trace.reads[x]) for x, new in writes.items()}
        reads = [state for state in trace.reads if state not in writes]
        states = [trace.reads[state] for state in (*reads, *writes)]
        graph, constants = close_over([*inputs, *states], [*outputs, *alarms, *writes.values()])
        first, last = len(constants), len(constants) + len(inputs)
        order = graph.inputs[first:last] + graph.inputs[:first] + graph.inputs[last:]
        results = [leaf.spec if isinstance(leaf, Tensor) else leaf for leaf in returned]
        graph, specs = Graph(order, graph.outputs), [node.spec for node in alarms]
        return Traced(graph, constants, reads, [*writes], nesting, results, checks, specs), trace


def jit(
    function: Callable[..., Any] | None = None,
    *,
    static_argnums: int | Sequence[int] = (),
    static_argnames: str | Sequence[str] = (),
) -> Any:
    """Compile `function`, once for each signature.

    Tensors and NumPy arrays, in any nest of lists, tuples and dicts, are its inputs. Each new value
    of another argument traces it again. Variables that it reads or assigns are read and assigned on
    every call, and a change to a Python value that it reads traces it again. Its other side effects
    happen only while it is traced.

    A static argument reaches `function` as it is, even if it holds NumPy numbers. Without a
    function, this returns a decorator.
    """
    if function is None:
        return functools.partial(
            jit, static_argnums=static_argnums, static_argnames=static_argnames
        )
    if static_argnums == () and static_argnames == ():
        return Jitted(function)
    return Jitted(function, StaticArguments(function, static_argnums, static_argnames))


def _are_alike(one: Traced, other: Traced) -> bool:
    pairs = zip(one.constants, other.constants, strict=True)
    return one.graph == other.graph and all(
        a is b or a.array().tobytes() == b.array().tobytes() for a, b in pairs
    )


def _refuse_changes(changed: Sequence[Place]) -> None:
    for place in changed:
        place.put_back()
    if changed:
        raise ImpureError(
            f"Each time that it runs, its Python reads and changes {changed[0].name}. Keep that "
            "in a keras.Variable."
        )


def _require_pure(first: Effects, second: Effects, are_alike: bool) -> None:
    """Judge two traces in a row. What only the first did was setting up."""
    _refuse_changes([first.changed[key] for key in first.changed.keys() & second.changed.keys()])
    if first.has_drawn and second.has_drawn:
        raise ImpureError(
            "It draws random numbers from NumPy or Python, which a compiled function would draw "
            "only once. Use keras.random, with a keras.random.SeedGenerator."
        )
    if not (are_alike or first.changed or first.given_tensors or first.has_drawn):
        raise ImpureError(
            "Its Python gives other numbers each time that it runs, as a clock, an iterator or a "
            "new random generator does. Pass those as arguments, or use keras.random."
        )


def _has_long_loop(graph: Graph) -> bool:
    return any(
        isinstance(node.op, While)
        or node.op.work(node) > _LONG_LOOP
        or any(map(_has_long_loop, node.op.graphs))
        for node in graph.nodes
        if isinstance(node.op, HigherOrder)
    )


def _spec(array: Any) -> Spec:
    return (
        array.spec if isinstance(array, Tensor) else Spec(array.shape, dtypes.name_of(array.dtype))
    )


def _signature(leaf: Any) -> Hashable:
    if isinstance(leaf, _ARRAYS):
        return _spec(leaf)
    if type(leaf) is bool:
        return leaf
    if (state := state_of(leaf)) is not None:
        return state
    if not isinstance(leaf, Hashable):
        raise TracingError(
            f"A compiled function got a {type(leaf).__name__}, which is neither an array nor "
            "hashable. Convert it with numpy.asarray, or close over it."
        )
    # As text, 0.0 differs from -0.0 and NaN equals NaN.
    return type(leaf), leaf.hex() if isinstance(leaf, float) else leaf


def _buffer(array: Any, device: Device) -> Buffer:
    if isinstance(array, Tensor):
        return array.computed().on(device)
    lendable = device.shares_host_memory and array.flags.c_contiguous and array.flags.aligned
    return array if lendable else device.upload(array)
