"""Where gingham keeps what it can make again, and the one way in which it writes a file."""

from __future__ import annotations

import contextlib
import errno
import hashlib
import os
import shutil
import stat
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import platformdirs


def cache_directory() -> Path:
    chosen = os.environ.get("GINGHAM_CACHE_DIR")
    return Path(chosen).expanduser() if chosen else platformdirs.user_cache_path("gingham")


def name_for(key: object) -> str:
    """Return a file name that stands for some plain data."""
    return hashlib.sha256(repr(key).encode()).hexdigest()[:32]


def replace_text(path: Path, text: str) -> None:
    with replacing(path) as draft:
        draft.write_text(text, encoding="utf-8")


@contextlib.contextmanager
def replacing(path: str | os.PathLike[str], durable: bool = True) -> Iterator[Path]:
    """Yield a draft to write, which takes the place of `path` if the block ends without an error.

        with replacing("model.onnx") as draft:
            draft.write_bytes(graph)
            draft.with_name("model.onnx.data").write_bytes(weights)

    The draft has the same name, in a hidden folder. Files that are written beside it go beside
    `path`: all of them, or none. If it is made a folder, its files go into the folder `path`, whose
    other files stay. A replaced file keeps its mode and owner, and a link stays a link. `durable`
    waits for the disk, so that a power cut cannot leave an empty file.
    """
    path = Path(path).absolute()
    if path.exists() and not (path.is_file() or path.is_dir()):
        yield path  # A pipe or a terminal holds nothing to lose.
        return
    with contextlib.ExitStack() as scratch:
        draft = _scratch_folder(path, scratch) / path.name
        yield draft
        # `path` goes last, since it may name the others.
        written = sorted(draft.parent.iterdir(), key=lambda each: each == draft)
        moves = [move for each in written for move in _moves(each, path.parent / each.name)]
        _commit([(_ready(new, old, scratch, durable), old) for new, old in moves], scratch)


def _scratch_folder(path: Path, scratch: contextlib.ExitStack) -> Path:
    """Make a private folder on the same disk as `path`, from which a rename can reach it."""
    real = path.resolve()
    home = real if real.is_dir() else real.parent
    try:
        home.mkdir(parents=True, exist_ok=True)
        folder = tempfile.TemporaryDirectory(".partial", ".", home, ignore_cleanup_errors=True)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None
    return Path(scratch.enter_context(folder))


def _moves(new: Path, old: Path) -> Iterator[tuple[Path, Path]]:
    if new.is_dir() and old.is_dir():
        for each in sorted(new.iterdir()):
            yield from _moves(each, old / each.name)
    elif old.exists() and new.is_dir() != old.is_dir():
        raise _error(errno.EISDIR if old.is_dir() else errno.ENOTDIR, old)
    elif old.exists() and not os.access(old, os.W_OK):
        raise _error(errno.EACCES, old)  # A rename would not ask.
    else:
        yield new, old.resolve()


def _error(number: int, path: Path) -> OSError:
    return OSError(number, os.strerror(number), str(path))


def _ready(new: Path, old: Path, scratch: contextlib.ExitStack, durable: bool) -> Path:
    """Do all that may fail or take long, and return a path that only needs renaming to `old`."""
    if new.stat().st_dev != old.parent.stat().st_dev:  # A link leads to another disk.
        new = Path(shutil.move(new, _scratch_folder(old, scratch)))
    for each in (new, *new.rglob("*")) if durable else ():
        if each.is_file():
            with each.open("r+b") as file:
                os.fsync(file)
    with contextlib.suppress(FileNotFoundError, PermissionError):  # Some disks have no modes.
        status = old.stat()
        new.chmod(stat.S_IMODE(status.st_mode))
        if sys.platform != "win32":
            os.chown(new, -1, status.st_gid)
            os.chown(new, status.st_uid, -1)  # Only root may, so the group is set by itself.
    return new


def _commit(moves: list[tuple[Path, Path]], scratch: contextlib.ExitStack) -> None:
    """Rename each. If one of several fails or is interrupted, put back the earlier ones."""
    spares = [_spare(old, scratch) for _, old in moves] if len(moves) > 1 else []
    try:
        for new, old in moves:
            os.replace(new, old)
    except BaseException:
        for (new, old), spare in zip(moves, spares, strict=False):
            if new.exists():
                break
            if spare:
                os.replace(spare, old)
            else:
                os.replace(old, new)
        raise


def _spare(old: Path, scratch: contextlib.ExitStack) -> Path | None:
    if not old.exists():
        return None
    spare = _scratch_folder(old, scratch) / old.name
    try:
        os.link(old, spare)
    except OSError:  # FAT and some network disks have no hard links.
        shutil.copy2(old, spare)
    return spare
