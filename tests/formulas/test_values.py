"""Formulas and their derivatives, against plain loops in float64."""

import contextlib
import pickle
import platform
import re
import sys

import keras
import numpy as np
import pytest

import gingham
from formulas.loops import Problem, random_problem
from gingham.core.devices import find_device, using

RNG = np.random.default_rng(0)


@contextlib.contextmanager
def float64():
    keras.config.set_floatx("float64")
    try:
        yield
    finally:
        keras.config.set_floatx("float32")


def check(problem, transform=lambda function: function, tolerance=1e-6):
    rng, function = np.random.default_rng(0), gingham.formula(problem.text)
    wanted = problem.by_loops()
    weights = np.where(np.isfinite(wanted), rng.normal(size=wanted.shape), 0)

    def value_and_gradients(tensors, weights):
        value, pullback = gingham.vjp(lambda named: function(**named, **problem.extents), tensors)
        return value, pullback(weights)[0]

    value, gradients = transform(value_and_gradients)(problem.tensors, weights)
    np.testing.assert_allclose(value, wanted, tolerance, tolerance, err_msg=problem.text)
    for name, x in problem.tensors.items():
        step = rng.normal(size=x.shape)
        ends = [problem.by_loops(**{name: x + h * step}) for h in (1e-7, -1e-7)]
        slopes = np.subtract(*[np.where(np.isfinite(wanted), end, 0) for end in ends]) / 2e-7
        found, scale = (np.asarray(gradients[name]) * step).sum(), 1 + abs(slopes * weights).sum()
        assert abs(found - (slopes * weights).sum()) < tolerance * scale, (name, problem.text)


def problems(seed, count):
    return [random_problem(np.random.default_rng([seed, number])) for number in range(count)]


@pytest.mark.parametrize("seed", [0, 1, *[pytest.param(n, marks=pytest.mark.full) for n in (2, 3)]])
def test_random_formulas(seed):
    with float64():
        for problem in problems(seed, 100):
            check(problem)


@pytest.mark.parametrize(
    ("device", "count"),
    [
        ("llvm_cpu", 12),
        pytest.param("llvm_cpu", 60, marks=pytest.mark.full),
        pytest.param("opencl", 8, marks=pytest.mark.full),
    ],
)
def test_random_formulas_compiled(device, count, monkeypatch):
    monkeypatch.setenv("POCL_EXTRA_BUILD_FLAGS", "-cl-opt-disable")  # A second for each kernel.
    with using(find_device(device)):
        for problem in problems(count, count):
            check(problem, gingham.jit, 2e-5)


@pytest.mark.full
@pytest.mark.skipif(platform.machine() != "x86_64" or sys.platform != "linux", reason="no stand-in")
def test_random_formulas_on_metal():
    from metal.macs import APPLE, shared

    with using(shared(APPLE)):
        for problem in problems(5, 4):
            check(problem, gingham.jit, 2e-5)


def test_random_formulas_under_vmap_and_forward_mode():
    for problem in problems(4, 30):
        name, function = next(iter(problem.tensors)), gingham.formula(problem.text)

        def value(x, problem=problem, name=name, function=function):
            return function(**problem.tensors | {name: x}, **problem.extents)

        rows = RNG.uniform(0.5, 1.5, (2, *problem.tensors[name].shape))
        with float64():
            values, slopes = gingham.vmap(lambda x: gingham.jvp(value, (x,), (x,)))(rows)
        for row, found, slope in zip(rows, values, slopes, strict=True):
            ends = [problem.by_loops(**{name: row * (1 + h)}) for h in (1e-7, -1e-7)]
            wanted = np.subtract(*np.nan_to_num(ends)) / 2e-7
            np.testing.assert_allclose(found, ends[0], 1e-4, 1e-4, err_msg=problem.text)
            np.testing.assert_allclose(slope, wanted, 1e-5, 1e-5, err_msg=problem.text)


CONVOLUTIONS = {
    "x[n, 2*i + k - 1, c] * w[k, c, f]": "nif",
    "w[f, c, k] * x[n, c, i - k + 1] / 3": "nfi",  # Channels first, and the kernel turned round.
    "x[i + 2*k - 2, j + l + 1, c] * w[k, l, c]": "ijc",  # Depthwise, dilated and cropped.
    "-x[n, i + k - 4, g, c] * w[g, f, c, k]": "fgin",
}
OTHERS = {
    "log(x[i + k - 1, c]) * w[k, c, f]": "if",
    "x[i - k, c] * w[k, c, f]": "if",
    "x[i, c] * w[c, f] * v[f, g] * u[i + g - 1]": "ig",
    "x[6*i + 2*k + l - 1] ** 2 * w[l]": "",
    "x[100000*i + k, k]": "i",
}


@pytest.mark.parametrize(("term", "kept"), (CONVOLUTIONS | OTHERS).items())
def test_products(term, kept):
    sizes = {"n": 2, "i": 4, "j": 2, "k": 3, "l": 2, "c": 3, "f": 4, "g": 2}
    reads = re.findall(r"(\w)\[(.*?)\]", term)
    shapes = {name: [sizes.get(each, 7) for each in inside.split(", ")] for name, inside in reads}
    tensors = {name: RNG.uniform(0.5, 1.5, shape) for name, shape in shapes.items()}
    extents = {index: n for index, n in sizes.items() if index in re.findall(r"\w+", term)}
    problem = Problem(kept, "+=", term, tensors, extents)
    with float64():
        check(problem)
    check(problem, gingham.jit, 2e-5)


def test_one_compiled_function_on_many_lengths():
    text = "y[i] max= a[2*i + k - 1] * b[k]"
    function = gingham.formula(text)
    step = gingham.jit(gingham.value_and_grad(lambda a, b: function(a=a, b=b, i=len(a) // 2)))
    for length in (9, 10, 12, 13, 4, 1, 11):
        tensors = {"a": RNG.normal(size=length), "b": RNG.normal(size=3)}
        wanted = Problem("i", "max=", text.split("= ")[1], tensors, {"i": length // 2, "k": 3})
        value, gradient = step(*tensors.values())
        np.testing.assert_allclose(value, wanted.by_loops(), 1e-6)
        np.testing.assert_allclose(gradient @ tensors["a"], value.sum(), 1e-5)  # Euler's theorem.


@pytest.mark.parametrize("aggregation", ["+=", "max=", "min="])
def test_windows_on_rows_of_several_vectors(aggregation):
    tensors = {"a": RNG.normal(size=(3, 75, 2)), "b": RNG.normal(size=(3, 6, 2))}
    extents = {"i": 2, "j": 75, "c": 2, "p": 3, "q": 6}
    term = "a[i + p - 1, j - q + 2, c] - b[p, q, c]"
    check(Problem("ijc", aggregation, term, tensors, extents), gingham.jit, 2e-5)


@pytest.mark.parametrize("term", ["a[i + k - 1] * b[k] + c[k]", "c[k] + a[i] * b[k] ** 2"])
def test_the_gradient_finds_the_extreme_however_products_are_rounded(term):
    tensors = {name: RNG.normal(size=n) for name, n in {"a": 40, "b": 3, "c": 3}.items()}
    check(Problem("i", "max=", term, tensors, {"i": 40, "k": 3}), gingham.jit, 2e-5)


def test_a_term_that_is_left_out_hides_its_other_factors():
    convolve = gingham.formula("y[i] += x[i + k - 1] * w[k]")
    assert convolve(x=[1, 2.0], w=[np.inf, 1, 1], i=2).tolist() == [3, np.inf]


def test_ties_zeros_and_nan():
    def gradient(text, x, **extents):
        return gingham.grad(lambda x: gingham.formula(text)(x=x, **extents))(np.float32(x)).tolist()

    assert gradient("y max= x[i]", [1, 3, 3]) == [0, 0.5, 0.5]
    assert gradient("y *= x[i]", [2, 0, 3]) == [0, 6, 0]
    assert gradient("y *= x[i]", [0, 0, 3]) == [0, 0, 0]
    assert gradient("y[i] min= x[i + k - 2]", [np.inf], i=4, k=1) == [1]
    assert np.isnan(gingham.formula("y min= x[i]")(x=[1, np.nan]))


def test_no_terms_give_the_identity():
    for aggregation, wanted in {"+=": 0, "*=": 1, "max=": -np.inf, "min=": np.inf}.items():
        function = gingham.formula(f"y[i] {aggregation} x[i, k]")
        assert function(x=np.zeros((2, 0))).tolist() == [wanted] * 2
    assert gingham.formula("y[i] = exp(x[i - 1])")(x=[0.0], i=3).tolist() == [0, 1, 0]


@pytest.mark.parametrize(
    ("text", "dtype", "wanted", "wanted_dtype"),
    [
        ("y += abs(x[i] - 2 * x[i])", "uint8", 300, "int32"),
        ("y max= x[i]", "uint8", 200, "uint8"),
        ("y min= x[i]", "bool", True, "bool"),
        ("y += x[i]", "bool", 2, "int32"),
        ("y += x[i] // 7 + x[i] % 7 + i ** 2", "int32", 49, "int32"),
        ("y += x[i] / 8", "int16", 37.5, "float32"),
        ("y += sqrt(x[i] ** 4) / 100", "float16", 500, "float16"),
        ("y += x[i] * x[i]", "bfloat16", 49920, "bfloat16"),
    ],
)
def test_dtypes(text, dtype, wanted, wanted_dtype):
    found = gingham.formula(text)(x=keras.ops.cast([100, 200], dtype))
    assert (found.item(), found.dtype) == (wanted, wanted_dtype)


def test_64_bit_operands_are_narrowed_only_at_the_end():
    times = keras.ops.convert_to_tensor([2**40, 2**40 + 7], "int64")
    assert gingham.formula("y[i] = t[i + 1] % 1000 - t[i] % 1000")(t=times, i=1).tolist() == [7]
    assert gingham.formula("y[i] = t[i] // 1000000")(t=times).tolist() == [1099511] * 2


def test_a_python_number_takes_the_dtype_of_the_tensors():
    found = gingham.formula("y[i] = x[i] * s")(x=np.float16([1, 2]), s=1.5)
    assert (found.tolist(), found.dtype) == ([1.5, 3], "float16")


def test_functions():
    x = np.float32([-2.5, -0.5, 0, 1.5])
    others = {"sigmoid(x[i])": 1 / (1 + np.exp(-x)), "atan2(x[i], -1)": np.arctan2(x, -1)}
    others |= {"pow(2, x[i])": 2**x, "log1p(x[i] + 3)": np.log1p(x + 3), "x[i] != 0": x != 0}
    others |= {
        "minimum(x[i], 0)": np.minimum(x, 0),
        "where(x[i] >= 0, 1, -inf)": [-np.inf, -np.inf, 1, 1],
    }
    names = ("sign", "expm1", "cos", "tan", "floor", "ceil", "round")
    for term, wanted in (
        others | {f"{name}(x[i])": getattr(np, name)(x) for name in names}
    ).items():
        np.testing.assert_allclose(gingham.formula(f"y[i] = {term}")(x=x), wanted, 1e-6)


@keras.saving.register_keras_serializable("tests")
class Tropical(keras.layers.Layer):
    def __init__(self, text, **settings):
        super().__init__(**settings)
        self.product = gingham.formula(text)

    def build(self, shape):
        self.kernel = self.add_weight((shape[-1], 2))

    def call(self, x):
        return self.product(x=x, w=self.kernel)


def test_a_layer_trains_and_is_saved(tmp_path):
    keras.utils.set_random_seed(0)
    x = RNG.normal(size=(64, 3))
    y = (x[:, :, None] + [[0, 1], [1, 0], [-1, 0.5]]).max(1)
    model = keras.Sequential([keras.Input((3,)), Tropical("y[n, j] max= x[n, k] + w[k, j]")])
    model.compile(keras.optimizers.SGD(0.5), "mse")
    assert model.fit(x, y, 16, 25, verbose=0).history["loss"][-1] < 1e-3
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    np.testing.assert_array_equal(loaded.predict(x, verbose=0), model(x))
    assert pickle.loads(pickle.dumps(model.layers[0].product)).text.startswith("y[n, j] max=")


def test_a_nan_reaches_only_the_terms_that_read_it():
    x, w = np.array([[1, 2, 3, 4, 5, np.nan]] * 2, "float32"), np.ones(2, "float32")
    convolve = gingham.formula("y[n, i] += x[n, k] * w[i - k]")
    for function in (convolve, gingham.jit(lambda i, **tensors: convolve(**tensors, i=6))):
        np.testing.assert_array_equal(function(x=x, w=w, i=6), [[1, 3, 5, 7, 9, np.nan]] * 2)
    dilate = gingham.formula("y[i] max= x[i + k - 1] + w[k]")
    assert dilate(x=[1.0, 2], w=[np.inf, 0, 0], i=2).tolist() == [2, np.inf]


def test_a_convolutions_padding_meets_no_infinite_weight_or_slope():
    convolve = gingham.formula("y[i, f] += x[i + k - 1, c] * w[k, c, f]")
    x, w, slopes = (np.ones(shape, "float32") for shape in [(4, 2), (3, 2, 2), (4, 2)])
    w[0, 0, 0] = slopes[0, 1] = np.inf

    def with_gradients(x, w, slopes):
        y, pullback = gingham.vjp(lambda x, w: convolve(x=x, w=w, i=4), x, w)
        return y, *pullback(slopes)

    for function in (with_gradients, gingham.jit(with_gradients)):
        y, to_x, to_w = function(x, w, slopes)
        assert y[:, 0].tolist() == [4, np.inf, np.inf, np.inf]
        assert to_x[:, 0].tolist() == [np.inf, np.inf, np.inf, 4]
        assert to_w[:, 0, 1].tolist() == [3, np.inf, np.inf]


def test_random_formulas_with_missing_values():
    with float64(), np.errstate(all="ignore"):
        for number, problem in enumerate(problems(7, 150)):
            rng = np.random.default_rng(number)
            for x in problem.tensors.values():
                x[rng.random(x.shape) < 0.1] = np.nan
            found = gingham.formula(problem.text)(**problem.tensors, **problem.extents)
            np.testing.assert_allclose(found, problem.by_loops(), 1e-6, 1e-6, err_msg=problem.text)


@pytest.mark.parametrize("transform", [lambda function: function, gingham.jit])
def test_a_factor_is_not_taken_out_of_a_sum_that_is_not_finite(transform):
    masked = transform(gingham.formula("y[i, j] += x[i, k] * keep[i] * w[k, j]").__call__)
    x, w = np.float32([[1] * 32, [-3.4e38] * 32] * 16), np.ones((32, 2), "float32")
    assert masked(x=x, keep=np.float32([1, 0] * 16), w=w).tolist() == [[32, 32], [0, 0]] * 16
    scaled = transform(gingham.formula("y[i] += a[i] * b[k]").__call__)
    found = scaled(a=np.float32([np.inf, 2]), b=np.float32([0, 1, 2]))
    np.testing.assert_array_equal(found, [np.nan, 6])


@pytest.mark.parametrize(("size", "scale"), [(2.0**7, 2.0**-10), (2.0**-14, 2.0**14)])
def test_half_floats_have_no_partial_sums_to_overflow_or_vanish(size, scale):
    x, s = np.full((16, 16), size, "float16"), np.full(16, scale, "float16")
    found = gingham.formula("y[i, j] += a[i, k] * s[i] * b[k, j]")(a=x, s=s, b=x[:, :2])
    assert found.tolist() == [[16 * size * scale * size] * 2] * 16
