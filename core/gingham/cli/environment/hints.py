"""The plugins that could be installed and are not, each with the command that installs it."""

from __future__ import annotations

import json
import sys
import tomllib
from importlib import metadata, resources
from pathlib import Path
from urllib.parse import urlsplit
from urllib.request import url2pathname

from gingham.core.devices.discovery import installed
from gingham.core.devices.hooks import Unavailable
from gingham.support.version import __version__


def missing_plugins() -> list[Unavailable]:
    known = tomllib.loads(resources.files(__package__).joinpath("hints.toml").read_text("utf-8"))
    present = {entry.name.lower() for entry in installed()}
    return [
        Unavailable(
            name,
            f"the plugin for {hint['runs_on']} is not installed",
            _command(name, hint["folder"]),
        )
        for name, hint in known.items()
        if name not in present and sys.platform in hint["platforms"]
    ]


def _command(name: str, folder: str) -> str:
    """Plugins pin gingham's exact version, so take them from wherever gingham itself came."""
    found = next(iter(metadata.distributions(name="gingham")), None)
    origin = json.loads((found and found.read_text("direct_url.json")) or "{}")
    url, inside = origin.get("url", ""), f"#subdirectory={folder}" if folder else ""
    wheel = f"gingham_{name}" if folder else "gingham"
    pip = "pip install" if folder else "pip install --force-reinstall"
    if version_control := origin.get("vcs_info"):
        return f'{pip} "{version_control["vcs"]}+{url}@{version_control["commit_id"]}{inside}"'
    if "dir_info" in origin and Path(url2pathname(urlsplit(url).path), folder).is_dir():
        return f'{pip} "{url}/{folder}"'
    if url.endswith(".whl"):  # The plugins' wheels are built and handed out beside gingham's.
        beside = f"{url.rpartition('/')[0]}/{wheel}-{__version__}-py3-none-any.whl"
        if not url.startswith("file:") or Path(url2pathname(urlsplit(beside).path)).is_file():
            return f'{pip} "{beside}"'
    return (
        f"Get {wheel}-{__version__}-py3-none-any.whl from where gingham came, and {pip} that file."
    )
