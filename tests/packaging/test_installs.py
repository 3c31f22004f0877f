"""Install gingham as a user would: outside the checkout, with no other framework beside it."""

import os
import subprocess
import sys
import venv
from pathlib import Path

import pytest

pytestmark = pytest.mark.full

ROOT = Path(__file__).parents[2]
TRAIN = """
import importlib.util, keras, numpy as np
from gingham.core.devices import current_device
assert not any(map(importlib.util.find_spec, ["jax", "tensorflow", "torch"]))
keras.utils.set_random_seed(0)
x = np.random.normal(size=(256, 6, 4))
model = keras.Sequential([keras.Input((6, 4)), keras.layers.LSTM(16), keras.layers.Dense(1)])
model.compile(keras.optimizers.Adam(0.02), "mse")
assert model.fit(x, x[:, -1, 0], epochs=8, verbose=0).history["loss"][-1] < 0.1
print(current_device().name)
"""


def test_from_a_wheel_and_from_git_with_old_llvmlite_and_with_none(tmp_path):
    venv.create(tmp_path / "env", with_pip=True)
    python = tmp_path / "env" / ("Scripts" if os.name == "nt" else "bin") / "python"
    (tmp_path / "train.py").write_text(TRAIN)
    ours = ("KERAS_", "GINGHAM_DEVICE", "PYTHONPATH")
    clean = {name: value for name, value in os.environ.items() if not name.startswith(ours)}

    def run(*arguments, python=python):
        done = subprocess.run(
            [python, "-m", *arguments], cwd=tmp_path, env=clean, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    def trained_on():
        return run("gingham", "run", "train.py").split()[-1]

    run("build", "--wheel", "--outdir", tmp_path, ROOT, python=sys.executable)
    run(
        "pip",
        "install",
        "--no-compile",
        "--constraint",
        ROOT / "constraints.txt",
        *tmp_path.glob("*.whl"),
    )
    assert trained_on() == "llvm_cpu"
    clean["KERAS_BACKEND"] = "gingham"
    assert run("train").split()[-1] == "llvm_cpu"
    del clean["KERAS_BACKEND"]
    run("pip", "uninstall", "--yes", "gingham")
    assert not list((tmp_path / "env").rglob("_gingham_startup*"))

    run("pip", "install", "--no-deps", "--force-reinstall", f"git+{ROOT.as_uri()}")
    run("pip", "install", "llvmlite==0.45.1")
    assert trained_on() == "llvm_cpu"
    run("gingham", "check", "--device", "llvm_cpu")

    run("pip", "uninstall", "--yes", "llvmlite")
    assert "pip install llvmlite" in run("gingham", "devices")
    assert trained_on() == "numpy"
