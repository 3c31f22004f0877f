"""The C interface of the library in the `wgpu` wheel.

The package's own Python is left out. It is slow to import and to dispatch, waits through a thread,
and cannot build a kernel without bounds checks.
"""

from __future__ import annotations

import contextlib
import ctypes
import importlib.util
import io
from pathlib import Path
from typing import Any

from gingham.plugin.support import cached

Handle = Any
"""A pointer to one of the library's objects."""


def _bindings(header: str) -> bytes:
    """Parsing the header takes half a second, and the Python that comes of it loads at once."""
    import cffi  # Deferred: it is only needed here.

    parsed, code = cffi.FFI(), io.StringIO()
    parsed.cdef(header)
    parsed.set_source("wgpu", None)
    with contextlib.redirect_stdout(io.StringIO()):
        parsed.emit_python_code(code)
    return code.getvalue().encode()


def _load() -> tuple[Any, Any]:
    from _cffi_backend import __version__

    package = importlib.util.find_spec("wgpu")
    if package is None or package.origin is None:
        raise ImportError("it is not installed")
    resources = Path(package.origin).with_name("resources")
    header = (resources / "combined_header.h").read_text(encoding="utf-8")
    library = next(resources.glob("*wgpu_native-release.*"), None)
    if library is None:
        raise ImportError("it has no library for this platform")
    ctypes.CDLL(str(library))  # cffi would unload it at exit, before the last handles are released.
    names: dict[str, Any] = {}
    exec(cached(("cffi", __version__, header), lambda: _bindings(header)), names)
    return names["ffi"], names["ffi"].dlopen(str(library))


ffi, lib = _load()


def new(struct: str, **fields: Any) -> Any:
    """Return a pointer to a struct, zero but for `fields`. It keeps nothing that they point to."""
    return ffi.new(f"WGPU{struct} *", fields)


def owned(kind: str, handle: Handle) -> Handle:
    """Return a handle that is released when it is dropped."""
    return ffi.gc(handle, getattr(lib, f"wgpu{kind}Release"))


def text_of(view: Any) -> str:
    return ffi.string(view.data, view.length).decode(errors="replace") if view.length else ""
