"""Tensors' operators, methods and subscripts against NumPy's."""

import copy
import operator
import pickle
import random

import numpy as np
import pytest

from gingham.errors import DTypeError, ShapeError
from gingham.tensor import as_tensor

ARITHMETIC = ["add", "sub", "mul", "truediv", "floordiv", "mod", "lt", "le", "gt", "ge", "eq", "ne"]
CUBE = np.arange(60, dtype="float32").reshape(3, 4, 5)


def assert_same(tensor, expected):
    assert tensor.shape == np.shape(expected)
    np.testing.assert_allclose(tensor.numpy(), expected, rtol=1e-6)


@pytest.mark.parametrize(
    ("name", "dtype"),
    [(name, dtype) for name in ARITHMETIC for dtype in ("float32", "int32")]
    + [(name, "int32") for name in ("and_", "or_", "xor", "lshift", "rshift")],
)
def test_binary_operators(name, dtype):
    function = getattr(operator, name)
    left = np.array([[-7.5], [-3], [0], [2], [9.25]]).astype(dtype)
    right = np.array([-4, -1.5, 2, 3]).astype(dtype)
    for operands in [
        (as_tensor(left), as_tensor(right)),
        (left, as_tensor(right)),
        (as_tensor(left), right.tolist()),
    ]:
        assert_same(function(*operands), function(left, right))
    assert_same(function(as_tensor(left), 3), function(left, 3))
    assert_same(function(3, as_tensor(right)), function(3, right))


@pytest.mark.parametrize("exponent", [0, 1, 2, 3, 7, 2.0, -1, 0.5, 65])
def test_float_powers(exponent):
    base = np.array([-1.5, -0.0, 0.5, 2, np.nan], "float32")
    with np.errstate(all="ignore"):
        assert_same(as_tensor(base) ** exponent, base**exponent)


def test_integer_powers():
    base, exponent = np.arange(-3, 4, dtype="int32")[:, None], np.arange(9, dtype="int32")
    assert_same(as_tensor(base) ** as_tensor(exponent), base**exponent)
    assert (as_tensor([-1, 1, 2]) ** -3).tolist() == [-1, 1, 0]


def test_float_division_by_zero_and_infinity():
    left, right = np.array([[-1], [0], [2]], "float32"), np.array([0, np.inf, -np.inf], "float32")
    with np.errstate(all="ignore"):
        assert_same(as_tensor(left) // right, left // right)
        assert_same(as_tensor(left) % right, left % right)


def test_python_numbers_are_weak():
    half, byte = as_tensor([1], "float16"), as_tensor([200], "uint8")
    assert [x.dtype for x in (half * 2.5, byte + 1, byte / 2)] == ["float16", "uint8", "float32"]
    assert [x.item() for x in (byte < 300, byte == -56, byte > -1)] == [True, False, True]
    with pytest.raises(DTypeError, match="300 does not fit in uint8"):
        byte + 300


@pytest.mark.parametrize(
    "shapes",
    [
        ((3,), (3,)),
        ((2, 3), (3,)),
        ((3,), (4, 3, 2)),
        ((5, 1, 2, 3), (4, 3, 2)),
        ((1, 2, 3), (1, 3, 0)),
    ],
)
def test_matmul(shapes):
    left, right = (np.random.default_rng(0).integers(-3, 4, s).astype("float32") for s in shapes)
    assert_same(as_tensor(left) @ right, left @ right)


@pytest.mark.parametrize("name", ["sum", "prod", "mean", "max", "min", "any", "all"])
@pytest.mark.parametrize("axis", [None, -1, (0, 2), ()])
def test_reductions(name, axis):
    x = CUBE / 32
    for keepdims in (False, True):
        expected = getattr(x, name)(axis, keepdims=keepdims)
        assert_same(getattr(as_tensor(x), name)(axis, keepdims=keepdims), expected)
    np.testing.assert_allclose(getattr(np, name)(as_tensor(x), axis), expected.squeeze(), rtol=1e-6)


@pytest.mark.parametrize(
    "method",
    [
        lambda x: x.T,
        lambda x: x.transpose(2, 0, 1),
        lambda x: x.transpose([-1, 0, 1]),
        lambda x: x.transpose(np.argsort([2, 0, 1])),
        lambda x: x.reshape(-1, 6),
        lambda x: x.reshape((2, -1)),
        lambda x: x.reshape(np.array([6, 10])),
        lambda x: x.reshape(np.int64(60)),
        lambda x: x.flatten(),
        lambda x: abs(-x),
        lambda x: ~(x > 7),
    ],
)
def test_methods(method):
    assert_same(method(as_tensor(CUBE)), method(CUBE))


def test_astype_takes_a_dtype_in_any_form():
    forms = [int, float, bool, "int8", np.float16, np.dtype("float64"), np.dtype("int64")]
    names = ["int32", "float32", "bool", "int8", "float16", "float64", "int64"]
    assert [as_tensor([1.5]).astype(form).dtype for form in forms] == names


def test_random_subscripts():
    rng = random.Random(0)
    bounds = [None, None, -9, -2, 0, 1, 3, 9]
    makers = [
        lambda: None,
        lambda: ...,
        lambda: rng.randint(-4, 3),
        lambda: slice(rng.choice(bounds), rng.choice(bounds), rng.choice([None, 2, -1, -3])),
        lambda: [rng.randint(-3, 2) for _ in range(2)],
        lambda: np.array([[rng.randint(-3, 2)] for _ in range(3)]),
        lambda: np.array(rng.randint(-3, 2)),
        lambda: np.array([rng.random() < 0.6 for _ in range(rng.randint(3, 5))]),
        lambda: CUBE[:, :, 0] > rng.randint(0, 60),
        lambda: rng.random() < 0.7,
    ]
    for _ in range(1500):
        key = tuple(rng.choice(makers)() for _ in range(rng.randint(0, 4)))
        try:
            expected = CUBE[key]
        except IndexError:
            with pytest.raises((IndexError, ShapeError)):
                as_tensor(CUBE)[key]
        else:
            np.testing.assert_array_equal(
                as_tensor(CUBE)[key].numpy(), expected, str(key), strict=True
            )


def test_a_computed_index_must_be_a_whole_number_in_range():
    x = as_tensor([[1, 2], [3, 4]])
    assert x[as_tensor([-2, 1]), as_tensor([1, -2])].tolist() == [2, 3]
    with pytest.raises(IndexError, match="9 is out of range"):
        x[as_tensor([0, 1]), as_tensor([9, 0])]
    with pytest.raises(DTypeError, match="integer"):
        x[as_tensor(0.0)]


def test_mistakes_raise_where_they_are_made_and_name_the_shapes():
    large = as_tensor(np.zeros((300, 301), "float32")) + 1
    for mistake in (lambda: large + large.T, lambda: large @ large, lambda: large.reshape(11, -1)):
        with pytest.raises(ShapeError, match=r"\(300, 301\)"):
            mistake()


def test_python_protocols():
    x = as_tensor([[1.5, 2], [3, 4]])
    assert [row.tolist() for row in x] == x.tolist()
    assert (len(x), float(x[0, 0]), int(x[1, 0]), f"{x[0, 0]:.2f}") == (2, 1.5, 3, "1.50")
    assert "abc"[as_tensor(1)] == "b"
    for twin in (copy.deepcopy(x), pickle.loads(pickle.dumps(x))):
        assert (twin.spec, twin.tolist()) == (x.spec, x.tolist())
    with pytest.raises(ValueError, match="ambiguous"):
        bool(x)
