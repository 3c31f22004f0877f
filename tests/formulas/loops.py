"""Random formulas, and what plain Python loops make of them."""

import itertools
import math
import operator
import re
from dataclasses import dataclass

import numpy as np

AGGREGATIONS = {
    "+=": (0.0, operator.add),
    "*=": (1.0, operator.mul),
    "max=": (-math.inf, np.maximum),
    "min=": (math.inf, np.minimum),
    "=": (0.0, operator.add),
}
FUNCTIONS = {name: getattr(math, name) for name in ("exp", "log", "sqrt", "sin", "tanh", "erf")} | {
    "where": lambda condition, chosen, otherwise: chosen if condition else otherwise,
    "relu": lambda x: max(x, 0),
    "max": np.maximum,
    "min": np.minimum,
}


class _Checked:
    def __init__(self, array):
        self._array = array

    def __getitem__(self, key):
        if np.min(key, initial=0) < 0:
            raise IndexError
        return float(self._array[key])


@dataclass
class Problem:
    kept: str
    aggregation: str
    term: str
    tensors: dict
    extents: dict

    @property
    def text(self):
        return f"y[{', '.join(self.kept)}] {self.aggregation} {self.term}"

    def by_loops(self, **others):
        """Python itself evaluates the right side, so it also checks the parser's precedence."""
        start, combine = AGGREGATIONS[self.aggregation]
        result = np.full([self.extents[index] for index in self.kept], start)
        names = FUNCTIONS | {name: _Checked(x) for name, x in (self.tensors | others).items()}
        code = compile(self.term, "term", "eval")
        for point in itertools.product(*map(range, self.extents.values())):
            indices = dict(zip(self.extents, point, strict=True))
            try:
                term = eval(code, names, indices)
            except IndexError:
                continue
            where = tuple([indices[index] for index in self.kept])
            result[where] = combine(result[where], term)
        return result


def random_problem(rng):
    """Tensors are positive, so that a log or a quotient is infinite only on padding."""
    extents = {index: int(rng.choice([1, 2, 3, 4, 5])) for index in "ijkl"[: rng.integers(1, 5)]}
    indices, tensors = list(extents), {}

    def subscript():
        chosen = rng.permutation(indices)[: rng.choice([0, 1, 1, 1, 1, 2, 2, 2, 3])].tolist()
        if len(chosen) == 1 and rng.random() < 0.7:
            return chosen[0], extents[chosen[0]]
        steps = rng.choice([1, 1, 1, 2, 3, -1, -2], len(chosen)).tolist()
        moves = [step * (extents[index] - 1) for step, index in zip(steps, chosen, strict=True)]
        offset = -sum(min(move, 0) for move in moves) - int(rng.choice([0, 0, 1, -1]))
        text = "".join(f"{step}*{index} + " for step, index in zip(steps, chosen, strict=True))
        return f"{text}{offset}", max(1, sum(map(abs, moves)) + int(rng.integers(-1, 3)))

    def read():
        again = tensors and rng.random() < 0.2
        name = str(rng.choice(list(tensors))) if again else "abcdefgh"[len(tensors)]
        rank = tensors[name].ndim if again else rng.integers(1, 4)
        texts, shape = zip(*[subscript() for _ in range(rank)], strict=True)
        tensors.setdefault(name, rng.uniform(0.5, 1.5, shape))
        return f"{name}[{', '.join(texts)}]"

    def factor():
        forms = ["{}"] * 6 + ["log({})", "(1 / {})", "sqrt({})", "{} ** 3", "{} ** -0.5", "-{}"]
        return rng.choice(forms).format(read())

    def expression(depth):
        if not depth or rng.random() < 0.2:
            return factor()
        index = rng.choice(indices)
        form = rng.choice(
            [
                *("{} + {}", "{} - {} * 2", "({}) * ({})", "{} / (2 + sin({}))", "max({}, {})"),
                *("abs({} - {})", "exp(-({}) ** 2) + {}", "where({} > 0.9, {}, 0.3)"),
                *("tanh({}) * relu({} - 1)", f"{{}} * ({index} + 0.5) - erf({{}})"),
            ]
        )
        return form.format(expression(depth - 1), expression(depth - 1))

    if rng.random() < 0.4:
        aggregation, term = "+=", " * ".join(factor() for _ in range(rng.integers(2, 4)))
    else:
        aggregation, term = rng.choice(list(AGGREGATIONS)), expression(rng.integers(3))
    if aggregation == "*=":
        term = f"1 + sin({term}) / 4"
    kept = "".join(i for i in rng.permutation(indices) if aggregation == "=" or rng.random() < 0.6)
    named = set(re.findall(r"\w+", term)) | set(kept)
    extents = {index: extent for index, extent in extents.items() if index in named}
    return Problem(kept, str(aggregation), term, tensors, extents)
