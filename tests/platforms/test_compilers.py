"""The main templates, under each maker's default traits, through that maker's compiler."""

import json
from dataclasses import replace

import pytest

from gingham.core import ops
from gingham.plugin.gpu import MULTIPLY_ADD, Tile
from opencl import graphs
from platforms import hosts, offline

CONV = ops.Conv(strides=(1, 1), padding=((1, 1), (1, 1)), dilations=(1, 1), spread=(1, 1))


def adam(inputs, weight, gradient):
    mean, square = inputs.normal(weight.shape), inputs.normal(weight.shape)
    moments = 0.9 * mean + 0.1 * gradient, 0.999 * square + 0.001 * gradient * gradient
    step = moments[0] / (ops.Sqrt()(moments[1]) + 1e-7)
    for old, new in zip((mean, square, weight), (*moments, weight - 1e-3 * step), strict=True):
        inputs.update(old, new)


def large_product(inputs):
    return [graphs.PRODUCT(inputs.normal((2048, 2048)), inputs.normal((2048, 2048)))]


def dense_layer(inputs):
    x, weight = inputs.normal((1000, 784)), inputs.normal((784, 500))
    *kept, of_weight = inputs.with_gradients(ops.Relu()(graphs.PRODUCT(x, weight) + 1))
    adam(inputs, weight, of_weight)
    return kept


def convolutions(inputs):
    x, weights = inputs.normal((32, 32, 32, 3)), []
    for filters in (32, 128):
        weights.append(inputs.normal((3, 3, x.shape[-1], filters)))
        x = ops.Relu()(CONV(x, weights[-1]))
    result, _, *gradients = inputs.with_gradients(x)
    for weight, gradient in zip(weights, gradients, strict=True):
        adam(inputs, weight, gradient)
    return [result]


def attention(inputs):
    operands = [inputs.normal((2, 128, 4, 64)) for _ in range(3)]
    return inputs.with_gradients(ops.Attention(0.125, causal=True)(*operands).results()[0])


@pytest.mark.parametrize("gpu", offline.GPUS)
def test_products_keep_the_gpu_occupied_and_nothing_spills(gpu, tmp_path):
    traits = offline.default_traits(gpu)
    heavy = [large_product, dense_layer, convolutions, graphs.branches]
    products = [kernel for build in heavy for kernel in offline.kernels_of(build, traits)]
    light = [attention, graphs.reductions, graphs.scatter, graphs.recurrence]
    others = [kernel for build in light for kernel in offline.kernels_of(build, traits)]
    usages = offline.compiled(gpu, products + others, tmp_path)
    assert not {name: usage for name, usage in usages.items() if usage.spilled_bytes}
    gemms = [usages[each.name] for each in products if "gemm" in "".join(each.routines)]
    assert len(gemms) >= 8
    if gpu == "gfx900":
        assert min(usage.occupancy for usage in gemms) >= 2


@pytest.mark.parametrize("gpu", ["gfx900", "tgllp"])
def test_a_tile_that_is_too_large_is_seen_to_be(gpu, tmp_path):
    large = replace(MULTIPLY_ADD, tiles=(Tile(128, 128, 16, 16, 8),))
    traits = replace(offline.default_traits(gpu), multiply_add=large, accumulators=128)
    (usage,) = offline.compiled(gpu, offline.kernels_of(large_product, traits), tmp_path).values()
    assert usage.occupancy == 1 if gpu == "gfx900" else usage.spilled_bytes


@pytest.mark.parametrize("family", ["polaris10", "navi21", "navi31"])
def test_radv_spills_nothing_and_uses_rdna_3s_matrix_unit(family):
    usages = json.loads(hosts.radv(family).run("-m", "platforms.radv"))
    assert not [each for each in usages if each["spilled"]]
    on_matrices = {each["case"] for each in usages if each["has_wmma"]}
    halves = {"half_product", "half_convolutions", "half_attention", "half_quantized"}
    assert on_matrices == (halves if family == "navi31" else set())
    assert len(usages) > 40
