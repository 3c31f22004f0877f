"""What the manual shows is what happens."""

import doctest
from pathlib import Path

import pytest


@pytest.mark.parametrize("page", ["functions.md", "inspecting.md", "plaidml.md"])
def test_the_examples_in_the_manual(page):
    manual = Path(__file__).parents[2] / "docs" / page
    flags = doctest.NORMALIZE_WHITESPACE
    results = doctest.testfile(str(manual), False, optionflags=flags, encoding="utf-8")
    assert results.attempted and not results.failed
