"""Trace a function once for each signature or family of shapes, compile it, and replay it."""

from __future__ import annotations

import functools
import itertools
import types
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from gingham.core import dtypes
from gingham.core.devices import (
    Notes,
    current_device,
)
from gingham.core.extents import Recording
from gingham.core.feeds import to_array
from gingham.core.ops import Graph, Shape, Spec
from gingham.core.ops.elementwise import Cast, select
from gingham.errors import ImpureError, TracingError, warn
from gingham.support.collector import collector_paused
from gingham.support.lru import LruCache
from gingham.tensor import timing, trees
from gingham.tensor.checks import armed
from gingham.tensor.context import context, opening
from gingham.tensor.evaluation import close_over
from gingham.tensor.state import state_of
from gingham.tensor.tensor import Tensor, as_tensor, flush
from gingham.transforms.changes import Effects, Outdated, Readings, Tracked, noticing
from gingham.transforms.changes.places import Place
from gingham.transforms.compiled import Compiled, Traced
from gingham.transforms.control import Procedures
from gingham.transforms.families import Families, Family, Sized
from gingham.transforms.signatures import Signatures
from gingham.transforms.static import Static, StaticArguments
from gingham.transforms.tracing import Trace

_ARRAYS = (Tensor, np.ndarray, np.generic)
_MOST_OUTLINES = 32  # More means that arguments other than arrays keep changing.


@dataclass(frozen=True)
class Counts:
    """An argument whose `values` may be open as extents are. Its `label` is static."""

    label: Hashable
    values: tuple[int, ...] = ()


class Version:
    """What has been compiled of a function while the values that it reads stayed the same."""

    def __init__(self, name: str, readings: Readings) -> None:
        self.readings = readings
        self.compiled: Signatures[Compiled | Sized] = Signatures(name)
        self.families = LruCache[Families](_MOST_OUTLINES)
        self.notes = Notes()
        self.impure: dict[Hashable, str] = {}
        """Why some signatures cannot be compiled."""

    def families_of(self, key: tuple[Any, ...]) -> Families:
        return self.families.get(tuple(map(_outline, key)), Families)


class Jitted:
    """What `jit` returns."""

    __wrapped__: Callable[..., Any]

    def __init__(
        self,
        function: Callable[..., Any],
        static: StaticArguments | None = None,
        quiet: bool = False,
        is_own: bool = False,
    ) -> None:
        """If `quiet`, the caller deals with values that keep changing. A function that `is_own`
        is gingham's, and is trusted to treat an open extent as it treats an int.
        """
        functools.update_wrapper(self, function, updated=())
        self._function = function if static is None else static.call
        self._static, self._is_own = static, is_own
        self._name = getattr(function, "__qualname__", "A function")
        self.versions = Tracked(functools.partial(Version, self._name), "" if quiet else self._name)
        self._widened: dict[trees.Structure, set[int]] = {}
        """The arguments that the function converts to float64. It is replaced when it grows."""

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        leaves, structure = self._arguments(args, kwargs)
        if context.scope is None:  # Or else it is part of a larger trace, or of a gradient.
            widened = self._widened
            try:
                compiled = self._find(leaves, structure)
            except ImpureError as error:
                warn(f"{self._name} is not compiled, which is slow. {error}")
            else:
                if self._widened is not widened:  # They have been rounded to 32 bits.
                    return self(*args, **kwargs)
                return compiled([x for x in leaves if isinstance(x, _ARRAYS)])
        tensors = [as_tensor(leaf) if isinstance(leaf, _ARRAYS) else leaf for leaf in leaves]
        args, kwargs = trees.unflatten(structure, tensors)
        return self._function(*args, **kwargs)

    def compiled_for(self, *args: Any, **kwargs: Any) -> Compiled | Sized:
        """Trace for these arguments, without compiling or running."""
        return self._find(*self._arguments(args, kwargs))

    def prepare(self, calls: Sequence[tuple[Any, ...]]) -> None:
        """Compile for the arguments of some calls to come. The axes that they vary are open."""
        given, version = [self._arguments(args, {}) for args in calls], self.versions.current()
        for key in itertools.starmap(_key, given):
            version.families_of(key).meet(sum(map(_extents, key), ()))
        for leaves, structure in given:
            self._find(leaves, structure).prepare()

    @property
    def obstacles(self) -> list[str]:
        """What has kept the shapes so far from sharing one trace."""
        families = self.versions.current().families.values()
        return list({x: None for each in families for x in each.obstacles.values()})

    def _arguments(self, args: Any, kwargs: dict[str, Any]) -> tuple[list[Any], trees.Structure]:
        given = (args, kwargs) if self._static is None else self._static.marked(args, kwargs)
        leaves, structure = trees.flatten(given)
        arrays = [to_array(x) if isinstance(x, np.ndarray | np.generic) else x for x in leaves]
        for at in self._widened.get(structure, ()) if self._widened else ():
            if isinstance(leaves[at], np.ndarray | np.generic) and leaves[at].dtype == "float64":
                arrays[at] = to_array(leaves[at], "float64")
        return arrays, structure

    def _find(self, leaves: list[Any], structure: trees.Structure) -> Compiled | Sized:
        key = _key(leaves, structure)
        for _ in range(2):
            version = self.versions.current()
            make = functools.partial(self._make, leaves, structure, key, version)
            try:
                return version.compiled.get(key, make)
            except Outdated as error:
                names = str(error)
        raise ImpureError(f"Its Python keeps changing {names}. Keep that in a keras.Variable.")

    def _make(
        self, leaves: list[Any], structure: trees.Structure, key: tuple[Any, ...], version: Version
    ) -> Compiled | Sized:
        if key in version.impure:
            raise ImpureError(version.impure[key])
        families = version.families_of(key)
        shapes = list(map(_extents, key))
        if found := families.find(sum(shapes, ())):
            return found
        try:
            with families.unless_refused():
                if found := self._shared(leaves, structure, version, families, shapes):
                    return found
                traced = self._trace(leaves, structure, version)
        except ImpureError as error:
            version.impure[key] = str(error)
            raise
        # Tools look at a function's first graph. A thousand would slow Python's collector down.
        is_first = not version.compiled.values()
        return Compiled(self._name, traced, current_device(), version.notes, keeps_graph=is_first)

    def _shared(
        self,
        leaves: list[Any],
        structure: trees.Structure,
        version: Version,
        families: Families,
        shapes: list[Shape],
    ) -> Compiled | Sized | None:
        """Start a family, if some axes have changed and can be open."""
        plain = None
        while axes := families.axes_to_open(shapes):
            if plain is None and not self._is_own:
                with opening():
                    plain = self._trace(leaves, structure, version)
            trace = functools.partial(self._open, leaves, structure, version, plain)
            if found := families.found(sum(shapes, ()), axes, trace):
                return found
        return None

    @timing.spent(timing.COMPILING)
    @collector_paused()
    def _open(
        self,
        leaves: list[Any],
        structure: trees.Structure,
        version: Version,
        plain: Traced | None,
        recording: Recording,
        extents: list[int],
    ) -> Family:
        """Trace with `extents` for the arguments' own. It must agree with the `plain` trace."""
        flush()
        with (readings := version.readings).extending():
            with readings.recording(self.__wrapped__, _static(leaves)) as effects, opening():
                traced, _ = self._trace_once(leaves, structure, version.notes, extents)
            effects.undo()
        return Family(self._name, traced, plain, recording, extents, version.notes)

    @timing.spent(timing.COMPILING)
    @collector_paused()
    def _trace(self, leaves: list[Any], structure: trees.Structure, version: Version) -> Traced:
        """Trace again after a call that set things up, such as new variables or a cache."""
        static, own = _static(leaves), [n for x in leaves for n in _extents(_signature(x))]

        def attempt() -> tuple[Traced, Trace, Effects]:
            with version.readings.recording(self.__wrapped__, static) as effects:
                traced, trace = self._trace_once(leaves, structure, version.notes, own)
            if effects.changed or effects.drawn:  # It may have been an optimizer's Python.
                version.notes.of(Procedures).clear()
            return traced, trace, effects

        flush()
        with version.readings.extending():
            traced, first, effects = attempt()
            if first.created:  # Variables that the first call made are state from now on.
                traced, second, effects = attempt()
                first.rewind(traced.writes)
                effects.may_vary |= bool(second.created)  # A new layer has a new seed.
            if effects:
                try:
                    with noticing(effects.may_vary) as outside:
                        again, _, repeated = attempt()
                    _require_pure(effects, repeated, _are_alike(traced, again), outside)
                except ImpureError:
                    effects.rewind()
                    raise
                except TracingError:  # Such as for a tensor that the first trace left behind.
                    _refuse_changes(effects.given_tensors)
                    raise
                traced = again
        known = self._widened.get(structure, set())
        if widened := _converted_to_float64(traced.graph, leaves) - known:
            self._widened = self._widened | {structure: known | widened}
        return traced

    def _trace_once(
        self, leaves: list[Any], structure: trees.Structure, notes: Notes, extents: list[int]
    ) -> tuple[Traced, Trace]:
        remaining = iter(extents)

        def stand_in(leaf: Any) -> Any:
            if type(leaf) is Counts:
                return Counts(leaf.label, tuple(itertools.islice(remaining, len(leaf.values))))
            if not isinstance(leaf, _ARRAYS):
                return leaf
            shape = tuple(itertools.islice(remaining, leaf.ndim))
            return trace.placeholder(Spec(shape, _spec(leaf).dtype))

        with Trace(notes).running() as trace, armed(trace) as alarm:
            given = list(map(stand_in, leaves))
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
    """Compile `function`, once for each signature. Shapes that keep changing share a compile.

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


def _converted_to_float64(graph: Graph, leaves: list[Any]) -> set[int]:
    sources = {x.inputs[0] for x in graph.nodes if type(x.op) is Cast and x.dtype == "float64"}
    places = [at for at, leaf in enumerate(leaves) if isinstance(leaf, _ARRAYS)]
    return {at for at, node in zip(places, graph.inputs, strict=False) if node in sources}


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


def _require_pure(first: Effects, second: Effects, are_alike: bool, outside: list[str]) -> None:
    """Judge two traces in a row. What only the first did was setting up."""
    _refuse_changes([first.changed[key] for key in first.changed.keys() & second.changed.keys()])
    if first.drawn and second.drawn:
        raise ImpureError(
            "It draws random numbers from NumPy or Python, which a compiled function would draw "
            "only once. Use keras.random, with a keras.random.SeedGenerator."
        )
    if outside:
        raise ImpureError(
            f"It {outside[0]}, which a compiled function would do only once. Do that outside, and "
            "pass the result as an argument."
        )
    if not (are_alike or first.changed or first.given_tensors or first.drawn):
        raise ImpureError(
            "Its Python gives other numbers each time that it runs, as a clock, a new random "
            "generator or a new layer does. Pass those as arguments, or use keras.random."
        )


def _spec(array: Any) -> Spec:
    return (
        array.spec if isinstance(array, Tensor) else Spec(array.shape, dtypes.name_of(array.dtype))
    )


def _static(leaves: list[Any]) -> list[Any]:
    return [x.value if type(x) is Static else x for x in leaves if not isinstance(x, _ARRAYS)]


def _extents(signature: Hashable) -> Shape:
    if type(signature) is Spec:
        return signature.shape
    return signature.values if type(signature) is Counts else ()


def _outline(signature: Hashable) -> Hashable:
    """Return what is left of a signature without its extents."""
    if type(signature) is Spec:
        return Spec, len(signature.shape), signature.dtype
    if type(signature) is Counts:
        return Counts, len(signature.values), signature.label
    return signature


def _key(leaves: list[Any], structure: trees.Structure) -> tuple[Any, ...]:
    rules = dtypes.default_float(), dtypes.narrows()
    return current_device(), rules, structure, *map(_signature, leaves)


def _signature(leaf: Any) -> Hashable:
    if isinstance(leaf, _ARRAYS):
        return _spec(leaf)
    if type(leaf) is bool or type(leaf) is Counts:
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
