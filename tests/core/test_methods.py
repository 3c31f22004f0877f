"""A tensor's array methods, against NumPy's, eagerly and compiled."""

import numpy as np
import pytest

import gingham
from gingham.errors import GradientError
from gingham.tensor import as_tensor

VALUES = np.random.default_rng(0).normal(size=(3, 1, 4)).astype("float32") * 3
METHODS = [
    *("x.argmax()", "x.argmin(-1, keepdims=True)", "x.argsort(0)", "x.clip(-1, 2)"),
    *("x.clip(max=0)", "x.conj()", "x.copy()", "x.cumprod(-1)", "x.cumsum()", "x.imag", "x.real"),
    *("x.diagonal(1, 0, 2)", "x.trace(0, 0, 2)", "x.dot(x.mT)", "x.ravel().dot(x.ravel())"),
    *("x.repeat(2, axis=0)", "x.repeat([1, 0, 2], 0)", "x.round(1)", "x.squeeze()", "x.squeeze(1)"),
    *("x.std()", "x.std(0, ddof=1)", "x.var(axis=(0, 2), keepdims=True)", "x.swapaxes(0, 2)"),
    *("x.take([3, -1], axis=2)", "x.view('int32')", "divmod(x, 2)[0]", "divmod(7, x)[1]"),
]


@pytest.mark.filterwarnings("error:.*not compiled")
def test_methods_agree_with_numpy():
    results = eval(f"lambda x: [{', '.join(METHODS)}]")
    for found in (results(as_tensor(VALUES)), gingham.jit(results)(VALUES)):
        for text, value, expected in zip(METHODS, found, results(VALUES), strict=True):
            assert isinstance(value, gingham.Tensor) and value.shape == expected.shape, text
            np.testing.assert_allclose(value.numpy(), expected, 1e-5, 1e-6, err_msg=text)


def test_attributes_and_python_functions():
    x = as_tensor([[1.26, 3.0, 0.0]])
    assert (x.nbytes, x.itemsize, x.device) == (12, 4, gingham.core.devices.current_device().name)
    assert 3 in x and 4.0 not in x and None not in x
    assert round(x.sum()).item() == 4 and round(x.sum(), 1).item() == pytest.approx(4.3)
    assert [axis.tolist() for axis in x.nonzero()] == [[0, 0], [0, 1]]
    assert x.view(-1, 1).shape == (3, 1) and x.sort().tolist()[0][::2] == [0, 3]
    with pytest.raises(TypeError, match="scatter_update"):
        x[0] = 1


def test_numpy_functions_still_give_numpy_results():
    x = as_tensor(VALUES)
    for function in (np.argmax, np.argsort, np.cumsum, np.round, np.squeeze, np.std, np.real):
        assert isinstance(function(x), np.ndarray | np.generic)
        np.testing.assert_array_equal(function(x), function(VALUES))


def test_argnums():
    def product(a, b):
        return (a * b).sum()

    a, b = as_tensor([2.0]), as_tensor([5.0])
    assert gingham.grad(product, argnums=1)(a, b).item() == 2
    _, both = gingham.value_and_grad(product, argnums=(0, 1))(a, b)
    assert [each.item() for each in both] == [5, 2]
    with pytest.raises(GradientError, match="only one"):
        gingham.grad(product, 1, argnums=0)
