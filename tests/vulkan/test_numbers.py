"""The functions that the plugin brings, against float64, and what fast maths would spoil."""

import keras
import numpy as np
import pytest
from scipy import special

import gingham
from gingham.core import ops
from gingham.core.devices import Roles, using
from gingham.core.ops import Graph, Spec
from gingham.core.ops.node import parameter
from vulkan.adapters import plainest

RANDOM = np.random.default_rng(0)
COUNT = 50_000
ANY_SIZE = np.exp2(RANDOM.uniform(-100, 127.9, COUNT)) * RANDOM.choice([-1, 1], COUNT)
MODERATE = RANDOM.uniform(-1, 1, COUNT) * RANDOM.choice([1, 5, 85], COUNT)
NEAR_ONE = 1 + RANDOM.uniform(-0.4, 0.5, COUNT) * RANDOM.choice([1, 1e-3, 1e-6], COUNT)
NEAR_ZEROS = np.arange(1, COUNT) * np.pi / 2


def computed(device, op, *arrays):
    inputs = [parameter(Spec(array.shape, array.dtype.name)) for array in arrays]
    result = op(*inputs)
    run = device.compile(Graph(inputs, [result]), Roles()).bind([], [])
    return device.download(run([device.upload(array) for array in arrays])[0], result.spec)


@pytest.mark.parametrize(
    ("op", "exact", "operands", "ulps"),
    [
        (ops.Exp(), np.exp, [MODERATE], 2),
        (ops.Sqrt(), np.sqrt, [abs(ANY_SIZE)], 1),
        (ops.Erf(), special.erf, [MODERATE], 3),
        (ops.Log(), np.log, [np.r_[abs(ANY_SIZE), NEAR_ONE]], 2),
        (ops.Sin(), np.sin, [np.r_[ANY_SIZE, MODERATE, NEAR_ZEROS]], 3),
        (ops.Cos(), np.cos, [np.r_[ANY_SIZE, MODERATE, NEAR_ZEROS]], 3),
        (ops.Tanh(), np.tanh, [np.r_[ANY_SIZE, MODERATE]], 4),
        (ops.Power(), np.power, [NEAR_ONE, MODERATE / np.log(NEAR_ONE)], 8),
        (ops.Power(), np.power, [abs(ANY_SIZE), MODERATE / 90], 8),
        (ops.Arctan2(), np.arctan2, [MODERATE, MODERATE[::-1]], 5),
        (ops.Divide(), np.divide, [ANY_SIZE, ANY_SIZE[::-1]], 2),
        (ops.Remainder(), np.fmod, [ANY_SIZE, ANY_SIZE[::-1]], 0),
    ],
    ids=lambda each: getattr(each, "name", ""),
)
def test_functions_are_right_to_a_few_last_places(device, op, exact, operands, ulps):
    operands = [each.astype("float32") for each in operands]
    wanted = exact(*[each.astype("float64") for each in operands])
    normal = (abs(wanted) > 2.0**-125) & (abs(wanted) < 2.0**127)
    errors = abs(computed(device, op, *operands)[normal] - wanted[normal])
    assert normal.mean() > 0.5
    assert (errors / np.spacing(abs(wanted[normal]).astype("float32"))).max() <= ulps


@pytest.mark.parametrize("has_f16", [True, False])
def test_every_float16_and_every_tie_between_two_converts_exactly(device, has_f16):
    device = device if has_f16 else plainest()
    halves = np.arange(2**16, dtype="uint16").view("float16")
    widened = computed(device, ops.Cast("float32"), halves)
    np.testing.assert_array_equal(widened, halves.astype("float32"))
    with np.errstate(all="ignore"):
        ties = (widened[1:] + widened[:-1]) / 2
        values = np.r_[widened, ties, np.nextafter(ties, 0), np.nextafter(ties, np.inf), 65520]
        values = values.astype("float32")
        wanted = values.astype("float16")
    np.testing.assert_array_equal(computed(device, ops.Cast("float16"), values), wanted)


def test_no_sum_is_reordered_and_no_product_fused(device):
    x = np.array([1e-3, 0.1, 1 / 3, np.inf], "float32")
    large = np.full(4, 1e6, "float32")
    found = computed(device, lambda x, large: (x + large) - large, x, large)
    np.testing.assert_array_equal(found, (x + large) - large)
    found = computed(device, lambda x, y: x * x - y, x[:3], x[:3] * x[:3])
    np.testing.assert_array_equal(found, 0)


def test_minus_infinity_masks():
    scores = np.array([[1, -np.inf, 2], [-np.inf, -np.inf, 0]], "float32")
    with using(plainest()):
        weights = gingham.jit(keras.ops.softmax)(scores)
    np.testing.assert_allclose(weights, [[0.268941, 0, 0.731059], [0, 0, 1]], rtol=1e-5)


def test_loss_scaling_skips_the_steps_that_overflow():
    with using(plainest()):
        model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(3, dtype="mixed_float16")])
        optimizer = keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(0.1), 2.0**20)
        model.compile(optimizer, "mse")
        x, y, before = np.ones((8, 4)), np.full((8, 3), 5.0), model.get_weights()[0]
        first = model.train_on_batch(x, y)
        np.testing.assert_array_equal(model.get_weights()[0], before)
        assert float(optimizer.dynamic_scale) == 2.0**19
        assert model.fit(x, y, epochs=30, verbose=0).history["loss"][-1] < first / 100
