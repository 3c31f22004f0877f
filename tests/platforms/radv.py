"""Build the main templates with the first Vulkan driver, and print what RADV says that they use."""

import json
import os
import re
import tempfile
from dataclasses import replace

from gingham.core import ops
from gingham.testing import Case
from gingham_vulkan.adapters import adapters
from gingham_vulkan.building import Builder
from gingham_vulkan.gpu import Gpu
from opencl import graphs
from platforms import test_compilers as main
from vulkan.adapters import dispatches_of


def half_product(inputs):
    return inputs.with_gradients(graphs.PRODUCT(*[inputs.normal((1536, 1536), "float16")] * 2))


def half_convolutions(inputs):
    x, weights = (inputs.normal(shape, "float16") for shape in ((32, 28, 28, 64), (3, 3, 64, 128)))
    return inputs.with_gradients(ops.Relu()(main.CONV(x, weights)))


def half_attention(inputs):
    operands = [inputs.normal((2, 128, 4, 64), "float16") for _ in range(3)]
    return inputs.with_gradients(ops.Attention(0.125, causal=True)(*operands).results()[0])


def half_quantized(inputs):
    stored = inputs.whole((1024, 512), "int8", 127), *[inputs.normal((8, 1024)) for _ in range(2)]
    groups, x = (
        inputs.of([k // 128 for k in range(1024)], "int32"),
        inputs.normal((192, 1024), "float16"),
    )
    return [ops.QuantizedDot(1024, 1)(x, *stored, groups)]


BUILDS = [
    *(main.large_product, main.dense_layer, main.convolutions, main.attention),
    *(half_product, half_convolutions, half_attention, half_quantized),
    *graphs.COOPERATIVE,
]


def log_of(builder, kernel):
    """RADV writes to the process's own standard error."""
    with tempfile.TemporaryFile() as log:
        usual = os.dup(2)
        os.dup2(log.fileno(), 2)
        try:
            builder.build([kernel])
        finally:
            os.dup2(usual, 2)
        log.seek(0)
        return log.read().decode()


def usages():
    adapter = replace(adapters()[0], processors=48)  # A pretended card has no size.
    builder = Builder(Gpu(adapter.name, adapter))
    for build in BUILDS:
        for kernel in {each.kernel for each in dispatches_of(Case("", build), adapter)}:
            log = log_of(builder, kernel)
            registers, spilled = (
                int(re.search(rf"(?m)^{name}: (\d+)", log)[1]) for name in ("VGPRs", "Scratch size")
            )
            yield {
                "case": build.__name__,
                "kernel": kernel.name,
                "registers": registers,
                "spilled": spilled,
                "has_wmma": "v_wmma" in log,
            }


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as os.environ["GINGHAM_CACHE_DIR"]:
        print(json.dumps(list(usages())))
