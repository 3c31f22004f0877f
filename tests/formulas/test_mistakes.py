"""A mistake is shown with a caret and its cause."""

import keras
import numpy as np
import pytest

import gingham
from formulas.fuzz_parser import fuzz

X = np.ones((2, 3))


def shown(error):
    """Return the cause, and the text from the caret on."""
    cause, line, caret = str(error.value).splitlines()
    return cause, line[caret.index("^") :]


@pytest.mark.parametrize(
    ("text", "cause", "rest"),
    [
        ("", "the name of the result", ""),
        ("y[i] -= x[i]", "one of +=, *=, max=, min= and =", "-= x[i]"),
        ("y[i] += x[i] *", "the formula ends", ""),
        ("y[i] += (x[i] + 1", "never closed", "(x[i] + 1"),
        ("y[i] += x[i))", "Expected an operator or ]", "))"),
        ("y[i] += x[2i]", "Expected an operator or ]", "i]"),
        ("y[i] += x[i] ^ 2", "A power is written **", "^ 2"),
        ("y[i] += x[i \N{MINUS SIGN} 1]", "minus sign", "\N{MINUS SIGN} 1]"),
        ("y[i] += x[i, :]", "no slices", ":]"),
        ("y[i] += x[s * i]", "must be affine", "* i]"),
        ("y[i] += x[i / 2]", "must be affine", "/ 2]"),
        ("y[i] += x[0.5]", "a whole number", "0.5]"),
        ("y[i] += x[z[i]]", "cannot read a tensor", "z[i]]"),
        ("y[i] += x[i + 9999999999]", "go up to", "i + 9999999999]"),
        ("y[i + 1] += x[i]", "plain index names", "i + 1] += x[i]"),
        ("y[i, i] = x[i]", "twice on the left", "i] = x[i]"),
        ("y[i] = x[i, k]", "in place of =", "k]"),
        ("y[i] += y[i - 1]", "is the result", "y[i - 1]"),
        ("y[i] += i[i]", "both a tensor and an index", "i[i]"),
        ("y[i] += x[i] * x[i, i]", "2 subscript(s) here", "x[i, i]"),
        ("y[i] += sqr(x[i])", "Did you mean sqrt?", "sqr(x[i])"),
        ("y[i] = max(x[i, k])", "use max=", "max(x[i, k])"),
        ("y[i] = sum(x[i, k])", "+= sums", "sum(x[i, k])"),
        ("y = __import__('os')", "There is no function", "__import__('os')"),
        ("y[i] = 0 < x[i] < 1", "do not chain", "< 1"),
        ("\n\ty[i] += x[i]\r\n\t\t* $\n", "found '$'", "$"),
        ("y = " + "(" * 33 + "1", "nests at most 32", "(1"),
    ],
)
def test_mistakes_in_the_text(text, cause, rest):
    with pytest.raises(gingham.FormulaError) as error:
        gingham.formula(text)
    assert cause in shown(error)[0] and shown(error)[1] == rest


@pytest.mark.parametrize(
    ("given", "cause", "rest"),
    [
        ({"x": X, "i": 2}, "w is missing", "w[k]"),
        ({"x": X, "w": keras.Input(()), "i": 2}, "a layer of your own", "w[k]"),
        ({"x": X, "w": X, "i": 2}, "its shape is (2, 3)", "w[k]"),
        ({"x": X, "w": X[0]}, "pass it as i=", "i] += x[i + 1, k] * w[k]"),
        ({"x": X, "w": X[0], "i": 1.5}, "but got 1.5", "i] += x[i + 1, k] * w[k]"),
        ({"x": X, "w": X[0], "i": -1}, "but got -1", "i] += x[i + 1, k] * w[k]"),
        (
            {"x": X, "w": X[:, 0], "i": 2},
            "3 values in axis 1 of x, but over 2 in axis 0 of w",
            "k]",
        ),
    ],
)
def test_mistakes_in_the_call(given, cause, rest):
    with pytest.raises(gingham.FormulaError) as error:
        gingham.formula("y[i] += x[i + 1, k] * w[k]")(**given)
    assert cause in shown(error)[0] and shown(error)[1] == rest


def test_arguments_need_the_names_in_the_text():
    function = gingham.formula("y += \N{MICRO SIGN}[self]")
    assert eval("function(\N{MICRO SIGN}=[1, 2], self=2)", {"function": function}) == 3
    with pytest.raises(gingham.FormulaError, match="by name"):
        function(X)
    with pytest.raises(gingham.FormulaError, match="no tensor or index named 'x'"):
        function(x=X)


def test_the_longest_formula_runs_and_a_longer_one_is_refused():
    text = "y = s" + "+s" * 497
    assert gingham.jit(gingham.grad(lambda s: gingham.formula(text)(s=s)))(np.float32(1)) == 498
    with pytest.raises(gingham.FormulaError, match="at most 1,000 characters"):
        gingham.formula(text + "+s")


def test_damaged_formulas_give_only_our_own_errors():
    outcomes = fuzz(0, lambda done: done < 3000)
    assert min(outcomes["refused"], outcomes["ran"]) > 100
