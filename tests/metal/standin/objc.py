"""What PyObjC does between Python and Objective-C: conversions, and autorelease pools."""

import functools
import threading
import weakref

from .hardware import Fault, machine

__all__ = ["autorelease_pool"]

_pools = threading.local()
live = weakref.WeakSet()
"""Every object of Metal's that has not been freed."""
signatures = {}
"""The result and the arguments of each selector, by its class and its name."""


class autorelease_pool:
    def __enter__(self):
        vars(_pools).setdefault("stack", []).append([])

    def __exit__(self, *exception):
        _pools.stack.pop()


def autoreleased(thing):
    """With no pool, it is kept for ever, as by a Python thread."""
    (getattr(_pools, "stack", None) or [machine.never_released])[-1].append(thing)
    return thing


class Object:
    def __new__(cls, *arguments):
        live.add(self := super().__new__(cls))
        return self


def selector(result, *arguments):
    """Hold a method to a signature, given in Objective-C's type encodings.

    `+` marks a result that the caller owns. `n` and `o` mark pointers in and out. `[3]` says which
    argument counts the elements, from 2 as PyObjC does, and `[]` that none does.
    """

    def decorate(method):
        owner, _, name = method.__qualname__.rpartition(".")
        signatures[owner, name.replace("_", ":")] = (result, *arguments)

        @functools.wraps(method)
        def call(self, *given):
            for code, value in zip(arguments, given, strict=True):
                if not _converts(code, value, given):
                    raise Fault(f"{name} takes {code}, and was given {value!r}.")
            return method(self, *given)

        return call

    return decorate


def _converts(code, value, given):
    if code.endswith("]"):
        count = given[int(code[-2]) - 2]
        count = count[1] if isinstance(count, tuple) else count  # An NSRange.
        if code.startswith("n^v"):
            return isinstance(value, bytes) and len(value) >= count
        return len(value) >= count and all(_converts(code[2], each, ()) for each in value)
    if code.startswith("{"):
        fields = code[:-1].partition("=")[2]
        return len(value) == len(fields) and all(_converts("Q", each, ()) for each in value)
    return {
        "@": isinstance(value, Object | str),
        "o^@": value is None,
        "Z": isinstance(value, bool),
        "Q": type(value) is int and value >= 0,
        "q": type(value) is int,
    }[code]
