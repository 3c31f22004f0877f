"""The generative workloads of `benchmarks/` train, and their losses are JAX's."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

MEASURE = Path(__file__).parents[2] / "benchmarks/measure.py"


def losses(name, backend):
    command = [sys.executable, MEASURE, name, "--seconds", "0"]
    output = subprocess.check_output(command, env=os.environ | {"KERAS_BACKEND": backend})
    return json.loads(output.splitlines()[-1])["values"]


@pytest.mark.full
@pytest.mark.parametrize("name", ["tiny_llama_train", "tiny_unet_train"])
def test_three_steps_lower_the_loss_as_on_jax(name):
    first, second, third = found = losses(name, "gingham")
    assert first > second > third
    np.testing.assert_allclose(found, losses(name, "jax"), rtol=1e-5)
