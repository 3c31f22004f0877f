"""Khronos's own judges: spirv-val on kernels, and the validation layer on a fit."""

import os
import re
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from gingham.plugin.kernel import MatrixUnit
from gingham.testing import Case
from gingham.testing.cases import all_cases
from vulkan.adapters import dispatches_of, limits, require
from vulkan.test_kit import half_attention

pytestmark = pytest.mark.full

LAYER = "VK_LAYER_KHRONOS_validation"
FIT = """
import ctypes, glob, json, os
# A layer from conda-forge needs its own C++ library, so it loads before NumPy brings another.
for manifest in glob.glob(os.environ.get("VK_LAYER_PATH", "/none") + "/*validation.json"):
    ctypes.CDLL(json.load(open(manifest))["layer"]["library_path"])

import keras, numpy as np
from gingham.core.devices import use
from vulkan.adapters import as_card, plainest

x = np.random.default_rng(0).normal(size=(40, 16, 8)).astype("float32")
for device in ("vulkan", as_card(), plainest()):
    use(device)
    given = keras.Input(x.shape[1:])
    mixed = keras.layers.MultiHeadAttention(1, 16, dtype="mixed_float16")(given, given)
    model = keras.Model(given, keras.layers.SimpleRNN(1)(mixed))
    model.compile("sgd", "mse")
    assert np.isfinite(model.fit(x, x[:, 0, 0], 20, epochs=3, verbose=0).history["loss"]).all()
"""


@pytest.mark.parametrize("has_features", [True, False])
def test_spirv_val_accepts_the_quick_kits_kernels(device, has_features):
    require("validators", "spirv-val", shutil.which("spirv-val"))
    from gingham_vulkan import adapters, probes, vendors
    from gingham_vulkan.spirv import assembler, renderer

    unit = MatrixUnit(16, 16, 16, 32)
    card = replace(
        device.adapter,
        kind="discrete",
        vendor=vendors.NVIDIA,
        lanes=32,
        limits=limits(threads=1024, local_bytes=49152),
        features=frozenset(adapters.FEATURES if has_features else ()),
        matrices=(("float16", unit), ("bfloat16", unit)),
    )
    cases = [case for case in all_cases() if case.quick or "bfloat16" in case.name]
    cases += [Case("", build) for build in (half_attention, *probes.EXACT.values())]
    dtypes = vendors.traits_of(card).dtypes
    kernels = {
        x.kernel for case in cases if case.dtype in dtypes for x in dispatches_of(case, card)
    }
    assert any(map(renderer.has_matrices, kernels)) == has_features
    for kernel in kernels:
        code = assembler.assemble(renderer.text_of(kernel))
        command = ["spirv-val", "--target-env", "vulkan1.2", "-"]
        done = subprocess.run(command, input=code, capture_output=True)
        assert not done.returncode, f"{kernel.name}: {done.stderr.decode()}"


def test_the_validation_layer_reports_nothing_over_a_fit(device):
    path = os.pathsep.join([str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH", "")])
    variables = {"VK_INSTANCE_LAYERS": LAYER, "VK_LOADER_DEBUG": "layer", "PYTHONPATH": path}
    variables["VK_KHRONOS_VALIDATION_VALIDATE_SYNC"] = "true"
    done = subprocess.run(
        [sys.executable, "-c", FIT], env=os.environ | variables, capture_output=True, text=True
    )
    require(
        "validators",
        "Khronos's validation layer",
        re.search(f'device layer "?{LAYER}', done.stderr),
    )
    assert (done.returncode, done.stdout) == (0, ""), done.stderr[-2000:]
