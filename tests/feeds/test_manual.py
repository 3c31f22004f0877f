"""The messages that the manual shows are the real ones."""

import doctest
import re
from pathlib import Path

import keras
import pytest

import gingham


def test_the_examples_in_the_manual():
    manual = Path(__file__).parents[2] / "docs" / "inputs.md"
    flags = doctest.NORMALIZE_WHITESPACE
    results = doctest.testfile(str(manual), False, optionflags=flags, encoding="utf-8")
    assert results.attempted and not results.failed


def test_the_example_that_opens_the_readme(capsys):
    readme = (Path(__file__).parents[2] / "README.md").read_text("utf-8")
    code, printed = re.findall(r"```(?:python|text)\n(.*?)```", readme, re.DOTALL)[:2]
    keras.utils.set_random_seed(0)
    with pytest.raises(gingham.FeedError) as raised:
        exec(code, {})
    assert f"{capsys.readouterr().out}FeedError: {raised.value}\n" == printed
