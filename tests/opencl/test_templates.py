"""Tiles, merged launches and whole loops."""

from dataclasses import replace

import numpy as np
import pytest
from scipy import special

from gingham.compiler.kernels import Anchored
from gingham.core import ops
from gingham.core.devices import Roles
from gingham.core.ops import Graph, views
from gingham.core.ops.elementwise import cast
from gingham.core.ops.node import parameter
from gingham.errors import DeviceError
from gingham.gpu.dispatch import to_dispatch
from gingham.gpu.micro_kernels.base import Tile
from gingham.gpu.micro_kernels.multiply_add import MULTIPLY_ADD
from gingham.gpu.passes.launches import Looped, members_of
from gingham.gpu.passes.speculation import Speculative
from gingham.gpu.problems import Problem
from gingham.gpu.tiling import choose_tilings
from gingham.library.activations import NormalCdf
from gingham.testing import Case
from gingham_opencl.ptx.warps import TF32_WARPS
from opencl.graphs import (
    PRODUCT,
    as_gpu,
    as_if_large,
    branches,
    check,
    decoding,
    generation,
    launches_of,
    recurrence,
)
from opencl.micro_kernels import MICRO_KERNELS, require

FLIPPED = ops.Dot("km", "nk", "mn")
TILES = [
    pytest.param(micro_kernel, dtype, tile, id=f"{name}-{dtype}-{'x'.join(map(str, tile))}")
    for name, micro_kernel, dtype in MICRO_KERNELS
    for tile in micro_kernel.tiles
]


def with_one_tile(device, micro_kernel, tile):
    return as_gpu(device, matrix_units=(replace(micro_kernel, tiles=(tile,)),), accumulators=128)


def tile_of(device, build):
    (launch,) = launches_of(device, build)
    return choose_tilings((Problem.of(launch.kernel),), device.traits)[1][0].tile


@pytest.mark.full
@pytest.mark.parametrize(("micro_kernel", "dtype", "tile"), TILES)
def test_every_tile_with_operands_that_lie_either_way(device, micro_kernel, dtype, tile):
    require(device, micro_kernel)

    def products(inputs):
        # Two tiles each way: whole ones, then ones that are trimmed where they can be.
        m, n, k = 2 * tile.rows - 8, 2 * tile.columns - 8, 2 * tile.depth + 8
        vectors = PRODUCT(inputs.whole((m, k), dtype), inputs.whole((k, n), dtype))
        m, n = tile.rows + 8, tile.columns * 3 // 2 + 8
        flipped = FLIPPED(inputs.whole((k, m), dtype), inputs.whole((n, k), dtype))
        odd = inputs.whole((k - 1, m + 1), dtype), inputs.whole((n - 1, k - 1), dtype)
        return [vectors + inputs.whole(vectors.shape, dtype), flipped, FLIPPED(*odd)]

    # TF32 holds small whole numbers exactly, but rounds an outlier, as it is asked to.
    seeds = () if micro_kernel in device.traits.tf32_units else (0, 1)
    check(with_one_tile(device, micro_kernel, tile), products, seeds)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_weights_are_unpacked_and_scaled_on_their_way_into_a_tile(device, dtype):
    def quantized(inputs):
        codes = inputs.of(np.arange(40 * 24).reshape(40, 24, 1) * 37 % 256, "uint8")
        nibbles = codes >> inputs.of([0, 4], "uint8") & 15
        weights = cast(views.reshape(nibbles, (40, 48)), dtype) * inputs.whole((48,), dtype)
        return [PRODUCT(inputs.whole((21, 40), dtype), weights)]

    (launch,) = launches_of(device, quantized)
    assert launch.kernel.op.prologue
    check(as_gpu(device), quantized)


def test_a_large_product_is_padded_to_aligned_widths(device):
    def classifier(inputs):
        x, weights = inputs.whole((24, 16), "bfloat16"), inputs.whole((16, 67), "bfloat16")
        return inputs.with_gradients(PRODUCT(x, weights * 2))

    gpu = as_gpu(device, costs=replace(device.traits.costs, fixed_products=2**10))
    kernels = [kernel for each in launches_of(gpu, classifier) for kernel, _ in members_of(each)]
    products = [Problem.of(kernel) for kernel in kernels if isinstance(kernel, Anchored)]
    assert [each.is_aligned for each in products] == [True] * 3
    check(gpu, classifier)


def test_a_large_map_of_odd_rows_is_cut_into_vectors_and_a_tail(device):
    def padded(inputs):
        x = views.narrow(inputs.whole((40, 72), "bfloat16"), 1, 0, 67)
        return [views.place(x * cast(views.Iota(67)(), "bfloat16"), (0, 0), (40, 72))]

    (launch,) = launches_of(as_if_large(device), padded)
    assert sorted(kernel.extents[-1] for kernel, _ in members_of(launch)) == [3, 5, 64]
    check(as_if_large(device), padded)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_large_reduction_takes_several_turns_at_once_and_then_the_rest(device, dtype):
    def sums(inputs):
        x, y = inputs.normal((2931, 16), dtype), inputs.normal((5, 7003), dtype)
        return [ops.Reduce("sum", (0,))(x), ops.Reduce("max", (1,))(y)]

    check(as_if_large(device), sums)


@pytest.mark.parametrize(("columns", "trimmed"), [(100, 104), (118, 120), (200, 104)])
def test_a_tile_is_trimmed_to_the_results(device, columns, trimmed):
    def product(inputs):
        return [PRODUCT(inputs.whole((40, 20)), inputs.whole((20, columns)))]

    gpu = with_one_tile(device, MULTIPLY_ADD, Tile(32, 128, 8, 4, 8))
    assert tile_of(gpu, product)[:2] == (32, trimmed)
    check(gpu, product)


def test_an_epilogue_that_reads_ahead_stays_within_the_last_rows(device):
    def update(inputs):
        weight = inputs.whole((37, 24))
        inputs.update(weight, weight - PRODUCT(inputs.whole((37, 9)), inputs.whole((9, 24))))
        return []

    check(with_one_tile(device, MULTIPLY_ADD, Tile(32, 32, 8, 4, 4)), update)


def test_independent_products_share_a_launch_and_dependent_ones_do_not(device):
    gpu = as_gpu(device, units=32)
    assert [len(list(members_of(each))) for each in launches_of(gpu, branches)] == [2, 1]
    check(gpu, branches)


def test_decoding_keeps_the_nan_of_a_visible_key_that_weighs_nothing(device):
    def build(inputs):
        key, value = np.ones((2, 1, 7, 1, 16))
        key[0, 2, 0, 0], value[0, 2, 0, 4] = -np.inf, np.nan
        query = inputs.of(np.ones((1, 1, 3, 16)))
        return [ops.Attention(0.25)(query, inputs.of(key), inputs.of(value)).results()[0]]

    check(as_gpu(device), build)


def test_a_norm_runs_inside_the_products_of_its_one_row(device):
    launches = launches_of(as_gpu(device), decoding)
    assert [len(list(members_of(each))) for each in launches] == [3, 1]


@pytest.mark.parametrize("turns", [0, 1, 4])
def test_a_turn_starts_early_only_as_far_as_nothing_reads_its_results(device, turns):
    def build(inputs):
        return generation(inputs, turns)

    gpu, trial = as_gpu(device), Case("generation", build).trial()
    steps = gpu.compile(trial.graph, trial.roles).plan.main.steps
    (loop,) = [step for step in steps if isinstance(step, Speculative)]
    assert 0 < loop.early < len(loop.body)
    check(gpu, build)


def test_the_small_weights_of_a_loop_share_a_buffer(device):
    def build(inputs):
        given = [inputs.of(True, "bool"), inputs.of(3, "int32"), inputs.normal((5,))]
        terms = [inputs.fix(inputs.normal((5 if n % 2 else 1,))) for n in range(20)]
        _, left, x, *held = parameters = [parameter(each.spec) for each in (*given, *terms)]
        for each in held:
            x = ops.Tanh()(x + each)
        total = inputs.normal((5,))
        last = ops.While(Graph(parameters, [left > 1, left - 1, x]))(*given, *terms).results()[2]
        inputs.update(total, total + last)
        return [last * terms[3]]

    trial = Case("terms", build).trial()
    assert device.compile(trial.graph, trial.roles).prepared_bytes == 20 * 256
    check(device, build)


def test_no_vector_in_local_memory_is_wider_than_its_alignment(device):
    def sums(inputs):
        return [ops.Reduce("sum", (0,))(inputs.whole((200, 32), "int64"))]

    gpu = as_gpu(device)
    kernels = [
        to_dispatch(each, gpu.traits, gpu.renderer).kernel for each in launches_of(gpu, sums)
    ]
    text = "".join(routine for kernel in kernels for routine in kernel.routines)
    assert "global const long2*" in text and "local long2*" in text
    assert "long4" not in text
    check(gpu, sums)


def test_float32_is_rounded_to_tf32_only_on_request(device, monkeypatch):
    require(device, TF32_WARPS)

    def near_one(inputs):
        return [PRODUCT(inputs.of(np.full((32, 32), 1 + 3 * 2**-12)), inputs.of(np.eye(32)))]

    trial = Case("near_one", near_one).trial()
    for precision, expected in [("float32", 1 + 3 * 2**-12), ("tf32", 1 + 2**-10)]:
        monkeypatch.setenv("GINGHAM_PRECISION", precision)
        run = device.compile(trial.graph, trial.roles).bind([], [])
        (result,) = run([device.upload(array) for array in trial.arrays])
        assert (device.download(result, trial.graph.outputs[0].spec) == expected).all()


def test_an_unknown_precision_is_refused(device, monkeypatch):
    monkeypatch.setenv("GINGHAM_PRECISION", "fast")
    with pytest.raises(DeviceError, match=r"GINGHAM_PRECISION is 'fast'.*exact, float32 or tf32"):
        check(device, recurrence)


def test_independent_updates_share_a_launch_and_a_routine(device):
    def updates(inputs):
        for size in (3, 50, 7, 129):
            weight = inputs.normal((size,))
            inputs.update(weight, weight * 0.5 - inputs.normal((size,)))
        return []

    (launch,) = launches_of(device, updates)
    assert len(list(members_of(launch))) == 4
    assert len(to_dispatch(launch, device.traits, device.renderer).kernel.routines) == 1
    check(device, updates)
    few = as_gpu(device, most_buffers=4)
    assert [len(each.places) for each in launches_of(few, updates)] == [6, 6]


def test_a_short_batch_reuses_the_kernels(device):
    def kernels(rows):
        def step(inputs):
            hidden = PRODUCT(inputs.normal((rows, 24)), inputs.normal((24, 16)))
            return [ops.Reduce("sum", (0,))(hidden * hidden) / rows]

        launches = launches_of(device, step)
        return [to_dispatch(each, device.traits, device.renderer).kernel for each in launches]

    assert kernels(32) == kernels(27)


@pytest.mark.parametrize(
    ("rows", "width"), [(32, 64), pytest.param(7, 300, marks=pytest.mark.full)]
)
def test_a_recurrence_and_its_gradient_are_a_launch_each(device, rows, width):
    def training(inputs):
        return inputs.with_gradients(*recurrence(inputs, rows, width))

    gpu = as_gpu(device, units=32, group_size=64)
    loops = [each for each in launches_of(gpu, training) if isinstance(each, Looped)]
    assert [each.groups > 1 for each in loops] == [True, True]
    check(gpu, training)


def test_rows_that_meet_are_not_given_to_different_groups(device):
    def mirrored(inputs):
        return recurrence(inputs, 32, 64, mix=lambda state: views.reverse(state, [0]))

    gpu = as_gpu(device, units=32, group_size=64)
    assert not any(isinstance(each, Looped) for each in launches_of(gpu, mirrored))
    check(gpu, mirrored)


def test_gelus_gate_is_right_to_a_unit_of_one(device):
    awkward = [0, 1e-30, 7, 50, 1e10, 3e38, np.inf, np.nan]
    x = np.r_[np.linspace(-8, 8, 20_001), awkward, np.negative(awkward)].astype("float32")
    given = parameter(ops.Spec(x.shape, "float32"))
    run = device.compile(Graph([given], [NormalCdf()(given)]), Roles()).bind([], [])
    found = device.download(run([device.upload(x)])[0], given.spec)
    np.testing.assert_allclose(found, special.ndtr(x.astype("float64")), rtol=0, atol=2.0**-23)
    assert (found[x <= -50] == 0).all()


@pytest.mark.parametrize(
    ("dtype", "channels", "filters"), [("bfloat16", 3, 8), ("float32", 65, 67)]
)
def test_a_large_convolution_is_padded_to_whole_vectors(device, dtype, channels, filters):
    def convolution(inputs):
        x = inputs.whole((2, 5, 6, channels), dtype)
        kernel = inputs.whole((3, 3, channels, filters), dtype)
        return inputs.with_gradients(ops.Conv((1, 1), ((1, 1), (0, 2)), (1, 1), (1, 1))(x, kernel))

    gpu = as_gpu(device, costs=replace(device.traits.costs, fixed_products=2**10))
    kernels = [kernel for each in launches_of(gpu, convolution) for kernel, _ in members_of(each)]
    products = [Problem.of(kernel) for kernel in kernels if isinstance(kernel, Anchored)]
    assert [each.columns % 4 + each.depth % 4 for each in products] == [0] * 3
    check(gpu, convolution)
