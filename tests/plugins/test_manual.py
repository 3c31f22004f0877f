"""The examples in the manual for plugins run, one after another."""

import re
from pathlib import Path

import gingham


def test_the_examples_run():
    manual = Path(__file__).parents[2] / "docs" / "plugins.md"
    examples, names = re.findall(r"(?s)```python\n(.*?)```", manual.read_text("utf-8")), {}
    try:
        for example in examples:
            exec(example, names)
    finally:
        gingham.use(None)
    assert names["abacus"].ran and names["Ripple"].name == "ripple"
