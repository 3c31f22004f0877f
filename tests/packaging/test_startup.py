"""Choosing the backend as one would any other. `test_installs` does so from a real wheel."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

import gingham

STARTUP = Path(__file__).parents[2] / "core" / "startup"
SWITCH = "KERAS_ALLOW_UNOFFICIAL_BACKEND"


def python(code, home, **settings):
    environment = {name: value for name, value in os.environ.items() if "KERAS_" not in name}
    return subprocess.run(
        [sys.executable, "-c", f"import os, site; site.addsitedir({str(STARTUP)!r})\n{code}"],
        env=environment | {"KERAS_HOME": str(home), **settings},
        capture_output=True,
        text=True,
    )


def test_the_start_file_names_what_the_pth_file_calls():
    """From Python 3.15, only the first is read."""
    module, function = (STARTUP / "_gingham_startup.start").read_text().strip().split(":")
    assert (STARTUP / f"{module}.pth").read_text() == f"import {module}; {module}.{function}()\n"


def test_from_the_script(tmp_path):
    code = "os.environ['KERAS_BACKEND'] = 'gingham'; import keras; print(keras.backend.backend())"
    assert python(code, tmp_path).stdout.split() == ["gingham"]


@pytest.mark.full
def test_from_keras_json(tmp_path):
    (tmp_path / "keras.json").write_text('{"backend": "gingham"}')
    assert python("import keras; print(keras.backend.backend())", tmp_path).stdout.split() == [
        "gingham"
    ]


@pytest.mark.parametrize(
    "settings", [{"KERAS_BACKEND": "gingham", SWITCH: "0"}, {"KERAS_BACKEND": "another"}]
)
def test_a_refusal_and_other_names_are_left_alone(tmp_path, settings):
    assert "Unsupported backend" in python("import keras", tmp_path, **settings).stderr


@pytest.mark.full
def test_install_backend_after_an_import_that_failed(tmp_path):
    code = (
        "try: import keras\nexcept ValueError: pass\n"
        "import gingham; gingham.install_backend(); import keras; print(keras.backend.backend())"
    )
    assert python(code, tmp_path, KERAS_BACKEND="another").stdout.split() == ["gingham"]


def test_install_backend_again():
    import keras

    gingham.install_backend()
    assert keras.backend.backend() == "gingham"
