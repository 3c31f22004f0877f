"""Einstein summation, as a chain of `Dot`s that name their operands' axes as they lie."""

from __future__ import annotations

import functools
import itertools
import math
import re
import string
from dataclasses import dataclass
from typing import Any

from gingham.core import ops
from gingham.core.ops import Shape
from gingham.errors import ShapeError
from gingham.numerics import arithmetic
from gingham.numerics.arrays import diagonal
from gingham.tensor.tensor import Tensor, apply

_TERM = r"[a-zA-Z]*(?:\.\.\.[a-zA-Z]*)?"
_EQUATION = re.compile(rf"({_TERM}(?:,{_TERM})*)(?:->({_TERM}))?")


@dataclass(frozen=True)
class _Term:
    tensor: Tensor
    labels: str

    def simplified(self, extents: dict[str, int]) -> _Term:
        """Drop the axes that only broadcast, and take the diagonal of those that share a label."""
        pairs = zip(self.labels, self.tensor.shape, strict=True)
        labels = "".join(label for label, extent in pairs if extent == extents[label])
        tensor = self.tensor.reshape([extents[label] for label in labels])
        while twice := next((label for label in labels if labels.count(label) > 1), None):
            first = labels.index(twice)
            tensor = diagonal(tensor, 0, first, labels.index(twice, first + 1))
            labels = labels.replace(twice, "", 2) + twice
        return _Term(tensor, labels)

    def summed_to(self, needed: str) -> _Term:
        axes = tuple([axis for axis, label in enumerate(self.labels) if label not in needed])
        if not axes:
            return self
        return _Term(apply(ops.Reduce("sum", axes), self.tensor), _among(self.labels, needed))


def _among(labels: str, needed: str) -> str:
    return "".join(label for label in dict.fromkeys(labels) if label in needed)


@functools.lru_cache(maxsize=1024)
def _parse(subscripts: str, shapes: tuple[Shape, ...]) -> tuple[list[str], str, dict[str, int]]:
    """Return a label for each axis of each operand and of the result, and the labels' extents."""

    def fault(reason: str) -> ShapeError:
        listed = ", ".join(map(str, shapes))
        return ShapeError(f"einsum cannot apply {subscripts!r} to the shapes {listed}: {reason}.")

    if not (match := _EQUATION.fullmatch(subscripts.replace(" ", ""))):
        raise fault("it is not of the form 'ab,bc->ac'")
    written, out = match[1].split(","), match[2]
    if len(written) != len(shapes):
        raise fault(f"it names {len(written)} operand(s)")
    spare = "".join(label for label in string.ascii_letters if label not in subscripts)
    terms, batch, extents = [], "", dict[str, int]()
    for term, shape in zip(written, shapes, strict=True):
        hidden = spare[: max(len(shape) - len(term) + 3, 0)][::-1] if "..." in term else ""
        labels, batch = term.replace("...", hidden), max(batch, hidden, key=len)
        if len(labels) != len(shape):
            raise fault(f"{term!r} does not name the {len(shape)} axes of {shape}")
        for label, extent in zip(labels, shape, strict=True):
            if extents.get(label, 1) == 1:
                extents[label] = extent
            elif extent not in (1, extents[label]):
                name = "..." if label in spare else label
                raise fault(f"{name!r} is both {extents[label]} and {extent}")
        terms.append(labels)
    if out is None:
        once = [label for label in match[1] if label.isalpha() and match[1].count(label) == 1]
        out = "..." + "".join(sorted(once))
    out = out.replace("...", batch)
    if _among(out, "".join(terms)) != out:
        raise fault("each label of the result must appear once there, and in an operand")
    return terms, out, extents


def einsum(subscripts: str, *operands: Any) -> Tensor:
    tensors = arithmetic.unify(*operands)
    if (dtype := tensors[0].dtype) == "bool":
        tensors = [each.astype("int32") for each in tensors]
    labels, out, extents = _parse(subscripts, tuple([tensor.shape for tensor in tensors]))
    terms = [_Term(*pair).simplified(extents) for pair in zip(tensors, labels, strict=True)]

    def needed_besides(*used: int) -> str:
        return out + "".join(term.labels for index, term in enumerate(terms) if index not in used)

    def cost(pair: tuple[int, int]) -> tuple[int, int]:
        """Prefer the pair that shrinks the data most, and then the one with the fewest products."""
        left, right = (terms[index] for index in pair)
        joined = left.labels + right.labels
        size = math.prod(extents[label] for label in _among(joined, needed_besides(*pair)))
        products = math.prod(extents[label] for label in set(joined))
        return size - left.tensor.size - right.tensor.size, products

    terms = [term.summed_to(needed_besides(index)) for index, term in enumerate(terms)]
    while len(terms) > 1:
        first, second = min(itertools.combinations(range(len(terms)), 2), key=cost)
        needed = needed_besides(first, second)
        right, left = terms.pop(second), terms.pop(first)
        kept = _among(left.labels + right.labels, needed) if terms else out
        product = apply(ops.Dot(left.labels, right.labels, kept), left.tensor, right.tensor)
        terms.append(_Term(product, kept))
    (last,) = terms
    return arithmetic.transpose(last.tensor, list(map(last.labels.index, out))).astype(dtype)
