"""The examples in the manuals for plugins and for contributors run, one after another."""

import re
from pathlib import Path

import gingham


def run_examples(page):
    text, names = (Path(__file__).parents[2] / page).read_text("utf-8"), {}
    try:
        for example in re.findall(r"(?s)```python\n(.*?)```", text):
            exec(example, names)
    finally:
        gingham.use(None)
    return names


def test_a_plugins_examples():
    names = run_examples("docs/plugins.md")
    assert names["abacus"].ran and names["Ripple"].name == "ripple"


def test_a_contributor_sees_each_stage(capsys):
    run_examples("CONTRIBUTING.md")
    shown = capsys.readouterr().out
    signs = ("silu", "Anchored(", "define ", "reqd_work_group_size")
    assert not [sign for sign in signs if sign not in shown]
