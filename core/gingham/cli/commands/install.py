"""`gingham install`: packages that pip alone would give with much that is not needed."""

from __future__ import annotations

import enum
import subprocess
import sys
from typing import Annotated

import typer

from gingham.cli import output
from gingham.errors import GinghamError

_KERAS_HUB = "keras-hub>=0.32,<0.33"  # gingham patches private parts of it.
# What it requires, but for tensorflow-text, and what it needs to read Hugging Face's models and to
# train with no TensorFlow. tokenizers 1.0 breaks its byte-pair tokenizer.
_FOR_KERAS_HUB = (
    *("kagglehub!=1.0.1", "kagglesdk==0.1.28", "regex", "sentencepiece", "tokenizers<1"),
    *("huggingface_hub", "jinja2>=3.1.6", "safetensors"),
    "grain; sys_platform != 'darwin' or platform_machine != 'x86_64'",  # It has no wheel there.
)


class Package(enum.StrEnum):
    KERAS_HUB = "keras-hub"


def install(package: Annotated[Package, typer.Argument(metavar="keras-hub")]) -> None:
    """Install KerasHub with pip, without the TensorFlow that it asks for and does not need."""
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--prefer-binary"]
    for arguments in (["--no-warn-conflicts", *_FOR_KERAS_HUB], ["--no-deps", _KERAS_HUB]):
        with output.working(f"Installing {package}"):
            done = subprocess.run([*pip, *arguments], capture_output=True, errors="replace")
        if done.returncode:
            needed = " ".join(f'"{each}"' for each in _FOR_KERAS_HUB)
            raise GinghamError(
                f"pip failed:\n{done.stderr.strip()}\nWith another installer, install {needed}, "
                f'and then "{_KERAS_HUB}" with --no-deps.'
            )
    output.say("KerasHub is installed.", output.GOOD)
