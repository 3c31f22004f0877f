"""Feed the parser damaged formulas, and call what it accepts. Only its own errors may come out.

Usage, from tests/: python -m formulas.fuzz_parser [seconds] [seed]
"""

import random
import re
import sys
import time
from collections import Counter

import numpy as np

import gingham
from formulas.loops import random_problem
from gingham.formulas.functions import FUNCTIONS
from gingham.formulas.parsing import parse

PIECES = [
    *"[](),+-*/%<>=!.:;^@'\"\\#{} \t\n\r\0ijkxy01_\u2212\u00b2\u0663\u00b5\u4e2d\ud800\u202e",
    *(
        "+=",
        "*=",
        "max=",
        "min=",
        "**",
        "//",
        "==",
        "inf",
        "nan",
        "1e",
        "1e999",
        "0x1",
        "1_0",
        "[]",
    ),
    *("2147483647", "2147483648", "9" * 400, "(" * 40, "-" * 40, "x[", "i," * 20, "**64" * 9),
    *("__import__('os')", "lambda", "self", "sum(", *[f"{name}(" for name in FUNCTIONS]),
]


def damaged(rng, text):
    parts = re.findall(r"\w+|.", text)
    for _ in range(rng.choice([1, 1, 1, 2, 3, 8])):
        at, other = rng.randrange(len(parts) + 1), rng.randrange(len(parts) + 1)
        new = rng.choice([[], [rng.choice(PIECES)], parts[other : other + rng.randrange(12)]])
        parts[at : at + rng.choice([0, 1, 1, 4])] = new
    return "".join(parts)


def attempt(text):
    """Return how far the text got."""
    try:
        statement = parse(text)
    except gingham.FormulaError as error:
        lines = str(error).splitlines()
        assert "at most 1,000 characters" in lines[0] or (len(lines), lines[-1][-1]) == (3, "^")
        return "refused"
    given = {each.name.text: np.ones([3] * len(each.subscripts)) for each in statement.accesses}
    if max(len(statement.indices), *map(np.ndim, given.values()), 0) > 8:
        return "parsed"
    gingham.formula(text)(**given | dict.fromkeys(statement.indices, 2)).numpy()
    return "ran"


def fuzz(seed, goes_on):
    rng, outcomes = random.Random(seed), Counter()
    texts = [random_problem(np.random.default_rng([seed, number])).text for number in range(200)]
    while goes_on(outcomes.total()):
        text = damaged(rng, rng.choice(texts))
        try:
            outcomes[attempt(text)] += 1
        except Exception as error:
            error.add_note(f"The formula was {text!r}")
            raise
    return outcomes


if __name__ == "__main__":
    seconds, seed = map(int, [*sys.argv[1:], *("600", "0")[len(sys.argv) - 1 :]])
    end = time.monotonic() + seconds
    print(dict(fuzz(seed, lambda _: time.monotonic() < end)))
