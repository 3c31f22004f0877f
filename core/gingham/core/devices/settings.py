"""The settings file: versioned TOML that `gingham setup` writes and people may edit."""

from __future__ import annotations

import os
import re
import tomllib
from pathlib import Path

import platformdirs

from gingham.errors import SettingsError
from gingham.support.files import replace_text

VERSION = 1
_MOST_BYTES = 2**16  # Far more than two settings and their comments need.
_TEMPLATE = f"# Written by `gingham setup`. GINGHAM_DEVICE overrides it.\nversion = {VERSION}\n"
_FORMS = {"version": f"version = {VERSION}", "device": 'device = "NAME"'}


def settings_path() -> Path:
    if chosen := os.environ.get("GINGHAM_CONFIG"):
        return Path(chosen).expanduser()
    return platformdirs.user_config_path("gingham", appauthor=False) / "settings.toml"


def saved_device() -> str | None:
    """Return the name of the saved device, if there is one."""
    path = settings_path()
    return _device_in(_read(path), path)


def save_device(name: str | None) -> None:
    """Save a choice, or forget it. Comments stay, and a file that is not understood is refused."""
    import tomlkit  # Deferred: only the wizard writes.

    path = settings_path()
    text = _read(path)
    if _device_in(text, path) == name:
        return
    document = tomlkit.parse(text if text.strip() else _TEMPLATE)
    document.setdefault("version", VERSION)
    if name is None:
        del document["device"]
    else:
        document["device"] = name
    try:
        replace_text(path, document.as_string())
    except OSError as error:
        raise SettingsError(
            f"Could not write {path}: {error.strerror}. GINGHAM_CONFIG can name another file."
        ) from error


def _read(path: Path) -> str:
    try:
        if path.stat().st_size > _MOST_BYTES:
            raise SettingsError(f"{path} is too large to be gingham's settings: over 64 KB.")
        return path.read_text(encoding="utf-8-sig")
    except FileNotFoundError:
        return ""
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise SettingsError(f"{path}, line {line}: this is not UTF-8. Save it as UTF-8.") from None
    except OSError as error:
        raise SettingsError(f"Could not read the settings in {path}: {error.strerror}.") from None


def _device_in(text: str, path: Path) -> str | None:
    lines = text.split("\n")

    def fault(number: int, cause: str) -> SettingsError:
        return SettingsError(f"{path}, line {number}: {cause}\n    {lines[number - 1].strip()!r}")

    def line_of(key: str) -> int:
        pattern = re.compile(rf"[\s\[\"']*{re.escape(key)}(?![\w-])")
        return next((number for number, line in enumerate(lines, 1) if pattern.match(line)), 1)

    try:
        values = tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        cause, _, place = str(error).rpartition(" (at ")
        found = re.match(r"line (\d+)", place)
        number = int(found[1]) if found else len(text.rstrip().split("\n"))
        raise fault(number, f"{cause}. A setting is written as {_FORMS['device']}.") from None

    version, device = values.get("version", VERSION), values.get("device")
    if type(version) is not int or version < 1:
        raise fault(line_of("version"), f"Expected a whole number, as in {_FORMS['version']}.")
    if version > VERSION:
        raise SettingsError(
            f"{path} has version {version} of the settings, and this gingham reads version "
            f"{VERSION}. Upgrade gingham, or let GINGHAM_CONFIG name another file."
        )
    for key in values:
        if key not in _FORMS:
            raise fault(line_of(key), f"There is no setting {key!r}, only {' and '.join(_FORMS)}.")
    if device is not None and not (isinstance(device, str) and device.strip()):
        raise fault(line_of("device"), f"Expected one name in quotes, as in {_FORMS['device']}.")
    return device
