"""`python -m gingham_metal.report`: all that gingham's authors need to know of a Mac, as JSON.

It runs gingham's own commands, each in a process of its own, so a crash costs only one answer.
"""

from __future__ import annotations

import json
import platform
import subprocess
import sys
from collections.abc import Sequence
from importlib import metadata
from importlib.util import find_spec
from typing import Any

_PACKAGES = ("gingham", "keras", "llvmlite", "pyobjc-framework-Metal", "metalcompute", "mlx")
_WORKLOADS = ("mobilenet", "resnet50 --batch-size 8", "imdb_lstm --train --batch-size 32")
_LOG_CHARACTERS = 2000


def commands(devices: Sequence[str]) -> list[str]:
    checked = [name for name in devices if name.startswith(("llvm_cpu", "metal"))]
    timed = [name for name in checked if not name.startswith("metalcompute")]
    peer = " --against mlx" if find_spec("keras_mlx") else ""
    return [
        *[f"check --device {name}" for name in checked],
        *[f"bench {work} --device {name}{peer}" for name in timed for work in _WORKLOADS],
    ]


def _answer(command: str) -> dict[str, Any]:
    print(f"Running gingham {command}", file=sys.stderr)
    words = [sys.executable, "-m", "gingham", *command.split(), "--json"]
    done = subprocess.run(words, capture_output=True, text=True, errors="replace", check=False)
    log = done.stderr.strip()[-_LOG_CHARACTERS:]
    try:
        return json.loads(done.stdout) | {"status": done.returncode, "log": log}
    except ValueError:
        return {"error": log, "status": done.returncode}


def main() -> int:
    """Print the report, and return 1 if any command failed."""
    answers = {"devices": _answer("devices")}
    names = [device["name"] for device in answers["devices"].get("devices", [])]
    answers |= {command: _answer(command) for command in commands(names)}
    versions = {name: it.version for name in _PACKAGES for it in metadata.distributions(name=name)}
    system = {"system": platform.platform(), "python": platform.python_version()}
    print(json.dumps(system | {"versions": versions} | answers, indent=1))
    return int(any(answer["status"] for answer in answers.values()))


if __name__ == "__main__":
    sys.exit(main())
