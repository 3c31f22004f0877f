"""Find the places that one trace depends on, from the attributes it reads and the code it meets."""

from __future__ import annotations

import itertools
import operator
import pickle
import random
import sys
import threading
import weakref
from collections import deque
from collections.abc import Callable, Collection, Hashable, Iterable
from dataclasses import dataclass, field
from types import (
    CodeType,
    FrameType,
    FunctionType,
    MemberDescriptorType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any

import numpy as np

from gingham.errors import ImpureError
from gingham.transforms.changes import libraries, outside, places
from gingham.transforms.changes.bytecode import WHOLE, Path, Step, uses_of
from gingham.transforms.changes.libraries import is_users, namespace_of, watched
from gingham.transforms.changes.places import MISSING, Place
from gingham.transforms.changes.snapshots import PLAIN, holds_numbers, is_table, items_of, snapshot

_GENERATORS = (np.random.RandomState, np.random.Generator, random.Random)
_MEASURES = ("shape", "ndim", "size", "dtype", "columns")
_ADDERS = [("attribute", name) for name in libraries.ADDERS]


@dataclass
class Findings:
    """What the searches of one function's traces share, so that the later ones are quick."""

    places: dict[Hashable, Place] = field(default_factory=dict)
    heard: dict[int, tuple[Any, set[str]]] = field(default_factory=dict)
    """By its id, each object and those of its attributes that need no second look."""
    kinds: set[type] = field(default_factory=set)
    roots: dict[int, Any] = field(default_factory=dict)  # Functions, and sources of chance.


@dataclass
class Effects:
    """What the user's code did in a trace, and would do again in each call if it ran."""

    changed: dict[Hashable, Place] = field(default_factory=dict)
    given_tensors: list[Place] = field(default_factory=list)  # As scratch, or for the next call.
    drawn: list[tuple[Any, bytes]] = field(default_factory=list)
    """The generators of random numbers that it used, each with a pickle of itself from before."""
    may_vary: bool = False  # It names a clock, a way to read a file or the like.

    def __bool__(self) -> bool:
        return bool(self.changed or self.given_tensors or self.drawn) or self.may_vary

    def undo(self) -> None:
        """Take back the counts and tensors of a trace that is dropped, but not what it set up."""
        counts = [each for each in self.changed.values() if type(each.value) in (int, float)]
        for place in (*counts, *self.given_tensors):
            place.put_back()

    def rewind(self) -> None:
        """Have the generators give the same numbers again, to the run that replaces a trace."""
        for generator, pickled in self.drawn:
            before = pickle.loads(pickled)
            if isinstance(generator, random.Random):
                generator.setstate(before.getstate())
            elif isinstance(generator, np.random.RandomState):
                generator.set_state(before.get_state(legacy=False))
            else:
                generator.bit_generator.state = before.bit_generator.state


class Search:
    def __init__(self, findings: Findings, is_deep: bool) -> None:
        self._found, self._is_deep, self.effects = findings, is_deep, Effects()
        self._met: dict[Any, Any] = {}  # It holds the objects, so no id is used twice.
        self._waiting: list[Any] = []
        self._generators: list[tuple[Any, bytes]] = []
        self._is_busy = False

    def begin(self, listen_to: Callable[[type], None], roots: Iterable[Any]) -> None:
        self._listen_to = listen_to
        for kind in (*watched.kinds, *self._found.kinds):
            listen_to(kind)
        for module, name in watched.settings:
            self._read(places.entry(name.strip("_").lower(), vars(module), name), WHOLE)
        self.follow([*roots, *self._found.roots.values()])

    def end(self) -> None:
        found, effects = self._found, self.effects
        effects.drawn = [(x, old) for x, old in self._generators if pickle.dumps(x) != old]
        self._met.clear()
        self._forget_temporaries()
        changed = {key: place for key, place in found.places.items() if not place.holds()}
        for key, place in changed.items():
            del found.places[key]
            if is_setting(place):
                effects.changed[key] = place
            elif place.is_users:
                effects.given_tensors.append(place)
        if names := {place.route[1] for place in changed.values()}:
            for _, heard in found.heard.values():  # The next trace reads them anew.
                heard -= names

    def _forget_temporaries(self) -> None:
        """Drop what was read from objects that only this search has kept alive."""
        found, dead = self._found, set()
        for number in [*found.heard]:
            owner, names = found.heard[number]
            if hasattr(type(owner), "__weakref__") and (namespace := namespace_of(owner)):
                reference, owner = weakref.ref(owner), None
                del found.heard[number]
                if (owner := reference()) is None:
                    dead.add(id(namespace))
                else:
                    found.heard[number] = owner, names
        if dead:
            found.places = {key: x for key, x in found.places.items() if x.route[0] not in dead}

    def follow(self, value: Any) -> None:
        self._look(snapshot, value, self._waiting.append)

    def ignore(self, owner: Any, name: str) -> None:
        self._found.heard.setdefault(id(owner), (owner, set()))[1].add(name)

    def hear(self, owner: Any, name: str) -> None:
        heard = self._found.heard.get(id(owner))
        if (heard and name in heard[1]) or self._is_busy:
            return
        reader = sys._getframe(2)
        if (key := (id(owner), name, reader.f_code)) not in self._met:
            self._met[key] = None
            names = self._found.heard.setdefault(id(owner), (owner, set()))[1]
            if self._look(self._read_attribute, owner, name, reader):
                names.add(name)

    def _look(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Call a function without hearing its own reads, and follow the objects that it met."""
        self._is_busy = True
        try:
            result = function(*arguments)
            while self._waiting:
                if id(value := self._waiting.pop()) not in self._met and self._is_deep:
                    self._met[id(value)] = value
                    self._meet(value)
            return result
        finally:
            self._is_busy = False

    def _read_attribute(self, owner: Any, name: str, reader: FrameType) -> bool:
        """Return whether other readers of it can add nothing."""
        kind, by_user = type(owner), is_users(reader.f_globals.get("__name__"))
        label, namespace = f"{kind.__name__}.{name}", namespace_of(owner)
        is_read_whole = name == "__reduce_ex__" or (name == "__dict__" and by_user)  # Or copied.
        if is_read_whole and not issubclass(kind, watched.kinds):
            self._read(places.attribute(label, owner, "__dict__"), WHOLE, by_user)
        if name in watched.bookkeeping and (name.startswith("_") or not by_user):
            return True
        self._meet_special_methods(kind)
        paths = uses_of(reader.f_code).attributes.get(name, WHOLE) if by_user else WHOLE
        if (declarers := self._met.get((kind, name))) is None:
            declarers = self._met[kind, name] = [x for x in kind.__mro__ if name in vars(x)]
        is_internal, value = name.startswith("_") and not by_user, MISSING
        if declarers and isinstance(vars(declarers[0])[name], MemberDescriptorType):
            value = self._read(places.attribute(label, owner, name), paths, by_user)
        elif namespace is not None and (name in namespace or not (declarers and is_internal)):
            place = places.entry(label, namespace, name)
            place.is_announced = issubclass(kind, watched.announcing)
            place.is_announced &= name not in watched.bookkeeping
            # Nothing announces `vars(layer).update(settings)`.
            place.is_announced &= not (by_user and isinstance(namespace.get(name), PLAIN))
            # A library keeps its own lists in step with the attributes that it announces.
            place.is_polled = not (place.is_announced and is_internal)
            value = self._read(place, paths, by_user)
        if value is MISSING and by_user:
            self._read_overrides(label, kind, name)
        for each in declarers if value is MISSING else ():  # All of them, for `super()`.
            declared = vars(each)[name]
            if isinstance(declared, property):
                self._waiting.append(declared)
            elif is_users(each.__module__) or not name.startswith("_"):
                self._read(places.entry(label, each, name), paths, by_user)
        return () in paths and (by_user or not isinstance(value, list | dict))

    def _read(self, place: Place, paths: Collection[Path], by_user: bool = False) -> Any:
        """Depend on the parts of a place's value that `paths` lead to, and return the value."""
        value = place.now()
        if by_user and paths and self._is_deep and libraries.is_used_up(value):
            _refuse_stream(place, paths)
        for path in () if _is_traced(value) else paths:
            if path and path[0] in _ADDERS and isinstance(value, list | set | deque):
                continue
            if path and (part := _part_of_container(place, value, path[0])):
                self._read(part, [path[1:]], by_user)
                continue
            part = self._part_of_namespace(place.name, value, path[0]) if path else None
            if (key := (place.route, part is None, by_user)) not in self._found.places:
                kept = snapshot(value, self._waiting.append) if part is None else value
                self._found.places[key] = place.holding(value, kept, by_user)
            if part is not None:
                self._read(part, [path[1:]], by_user)
        return value

    def _part_of_namespace(self, name: str, value: Any, step: Step) -> Place | None:
        kind, key = step
        if kind == "attribute" and isinstance(value, ModuleType):
            self._meet_source(value)
            return places.entry(f"{name}.{key}", vars(value), key)
        if kind == "attribute" and isinstance(value, type):
            self._meet_source(value)
            self._meet_special_methods(value)
            self._read_overrides(f"{name}.{key}", value, key)
            return _in_class(name, value, key)
        if kind == "attribute" and type(value) is FunctionType and key in vars(value):
            return places.entry(f"{name}.{key}", vars(value), key)
        return None

    def _read_overrides(self, name: str, kind: type, key: str) -> None:
        """Depend on the user's classes going on without an attribute that they inherit or lack."""
        for each in itertools.takewhile(lambda each: key not in vars(each), kind.__mro__):
            if is_users(each.__module__) and not key.startswith("__"):
                self._read(places.entry(name, each, key), WHOLE)

    def _meet(self, value: Any) -> None:
        """Follow an object that is no number and no container."""
        self._meet_source(value)
        if (kind := type(value)) is FunctionType:
            self._meet_function(value)
        elif issubclass(kind, ModuleType):
            if is_users(value.__name__):
                self._read_whole(vars(value), [x for x in vars(value) if not x.startswith("__")])
        elif issubclass(kind, type):
            self._meet_class(value)
        else:
            self._listen_if_needed(kind)
            self._meet_special_methods(kind)
            if not libraries.holds_settings(kind):
                self._meet_contents(value)

    def _meet_contents(self, value: Any) -> None:
        """Follow what a library's object holds, such as the arguments of a `functools.partial`."""
        name = f"the contents of a {type(value).__name__}"
        if read := libraries.contents_reader(value):
            self._read(Place(name, (id(value), name), value, read), WHOLE)
        parts = tuple(libraries.wrapped_by(value))
        place = Place(name, (id(value), "parts"), value, itertools.repeat(parts).__next__)
        if (place := place.holding(parts, snapshot(parts, self._waiting.append), False)).is_mutable:
            self._found.places.setdefault(place.route, place)

    def _meet_source(self, value: Any) -> None:
        self._waiting.append(libraries.state_behind(value))
        if libraries.is_unpredictable(value):
            self.effects.may_vary, self._found.roots[id(value)] = True, value
            if isinstance(value, _GENERATORS) and not isinstance(value, random.SystemRandom):
                self._generators.append((value, pickle.dumps(value)))

    def _meet_function(self, function: Any) -> None:
        if function.__name__ == "__annotate__":  # Python 3.14 makes it, from type annotations.
            return
        cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
        held = [places.attribute(name, cell, "cell_contents") for name, cell in cells]
        if not is_users(function.__globals__.get("__name__")):  # It may wrap a function that is.
            self._waiting += filter(callable, map(Place.now, held))
            return
        self._found.roots[id(function)], uses = function, uses_of(function.__code__)
        self.effects.may_vary |= outside.may_be_read_by([*uses.globals, *uses.attributes])
        for place in held:
            value = self._read(place, uses.cells.get(place.name, ()), by_user=True)
            if place.name == "__class__" and isinstance(value, type):  # `super()` reports nothing.
                for base in filter(lambda each: is_users(each.__module__), value.__mro__[1:]):
                    self._read_whole(base, [x for x in uses.attributes if x in vars(base)])
        for name, paths in uses.globals.items():
            if name in function.__globals__ or name not in function.__builtins__:
                self._read(places.entry(name, function.__globals__, name), paths, by_user=True)
        # IPython's autoreload sets these.
        for name in ("__code__", "__defaults__", "__kwdefaults__"):
            if getattr(function, name):
                self._read(places.attribute(function.__name__, function, name), WHOLE, True)
        for name in {*uses.imports, *map(libraries.package_of, uses.imports)} & {*sys.modules}:
            named = uses.attributes.keys() & vars(sys.modules[name]).keys()
            ways: set[Any] = {(("attribute", x), *way) for x in named for way in uses.attributes[x]}
            self._read(places.entry(name, sys.modules, name), ways, by_user=True)

    def _meet_class(self, kind: type) -> None:
        """One that is passed around may be called, or have any of its data used."""
        self._listen_if_needed(kind)
        for each in filter(lambda each: is_users(each.__module__), kind.__mro__):
            methods = {x for x, value in vars(each).items() if type(value) is FunctionType}
            # Its instances report the methods that are not special.
            self._read_whole(each, [x for x in vars(each) if (x in methods) == x.startswith("__")])

    def _read_whole(self, holder: Any, names: list[str]) -> None:
        for name in names:
            self._read(places.entry(name, holder, name), WHOLE)

    def _listen_if_needed(self, kind: type) -> None:
        if libraries.holds_settings(kind):
            self._found.kinds.add(kind)
            self._listen_to(kind)

    def _meet_special_methods(self, kind: type) -> None:
        """No instance reports these, nor what a method reads from `cls` or `type(self)`."""
        if (kind,) not in self._met:
            self._met[(kind,)] = None
            for each in filter(lambda each: is_users(each.__module__), kind.__mro__):
                special = [x for name, x in vars(each).items() if _is_special(name)]
                self._waiting += [x for x in special if type(x) is FunctionType]
                for uses in map(uses_of, filter(_names_its_class, _methods_of(each))):
                    for name, paths in uses.attributes.items():
                        place = _in_class(kind.__name__, kind, name)
                        if place and is_users(place.holder.__module__) and not _is_special(name):
                            self._read(place, paths, by_user=True)


def is_setting(place: Place) -> bool:
    """Whether the user's code read it, and it is no scratch for a trace's tensors."""
    return place.is_users and not _is_traced(place.now())


def _refuse_stream(place: Place, paths: Collection[Path]) -> None:
    """This comes before the trace takes an item, which could not be given back."""
    if not all(path and str(path[0][1]).startswith("put") for path in paths):
        raise ImpureError(
            f"It reads {place.name}, an iterator or a queue. Pass its items as arguments."
        )


def _in_class(name: str, kind: type, key: str) -> Place | None:
    return next(
        (places.entry(f"{name}.{key}", x, key) for x in kind.__mro__ if key in vars(x)), None
    )


def _methods_of(kind: type) -> list[CodeType]:
    """Return the code of all but the constructor, which has run already."""
    wrappers = {classmethod: "__func__", property: "fget"}
    values = [x for name, x in vars(kind).items() if name not in ("__init__", "__new__")]
    functions = [getattr(x, wrappers[type(x)]) if type(x) in wrappers else x for x in values]
    return [each.__code__ for each in functions if type(each) is FunctionType]


def _names_its_class(code: CodeType) -> bool:
    return code.co_varnames[:1] == ("cls",) or not {"type", "__class__"}.isdisjoint(code.co_names)


def _part_of_container(place: Place, value: Any, step: Step) -> Place | None:
    """Return where a step leads, or None if it may depend on all of `value`."""
    kind, key = step
    if kind == "length" and (holds_numbers(value) or isinstance(value, list | dict | set)):
        return place.part("'s length", len, len)
    is_column = is_table(value) and value.ndim == 2 and key in value
    is_position = isinstance(value, list | tuple | np.ndarray) and type(key) is int
    if kind == "item" and (is_column or is_position or (isinstance(value, dict) and key in value)):
        return place.part(f"[{key!r}]", key, operator.itemgetter(key))
    is_part = holds_numbers(value) and key in _MEASURES
    is_part |= is_column and not hasattr(type(value), str(key))
    if kind == "attribute" and (is_part or isinstance(value, SimpleNamespace | threading.local)):
        return place.part(f".{key}", key, operator.attrgetter(key))
    return None


def _is_special(name: str) -> bool:
    return name.startswith("__") and name not in ("__init__", "__getattribute__")


def _is_traced(value: Any, depth: int = 3) -> bool:
    """Whether a value is a tensor of a trace, or was last given one, and so is scratch."""
    if hasattr(type(value), "traced_by"):
        return value.traced_by is not None
    is_short = depth > 0 and isinstance(value, list | tuple | dict | deque) and len(value) < 256
    return is_short and any(_is_traced(item, depth - 1) for item in items_of(value)[-4:])
