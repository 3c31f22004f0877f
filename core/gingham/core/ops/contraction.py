"""Sums of products: every matrix product, einsum and convolution."""

from __future__ import annotations

import itertools
import math
import string
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from gingham.core import dtypes
from gingham.core.extents import larger, utmost
from gingham.core.ops import views
from gingham.core.ops.elementwise import NUMBERS, Gradients
from gingham.core.ops.graph import Graph
from gingham.core.ops.node import Batch, Node, Op, Shape, Spec, parameter, register_op
from gingham.core.ops.views import reshape, transpose
from gingham.errors import ShapeError

PRODUCTS_PER_UNIT = 32  # A BLAS multiplies and adds about this much faster than a NumPy ufunc.
_LONGEST_SUM = 2048  # A BLAS adds terms one after another, and past this may lose over 1e-6.


@register_op
@dataclass(frozen=True)
class Dot(Op):
    """`einsum(f"{left},{right}->{out}")`, where each label appears in two or three of them.

    Half floats are multiplied and summed in float32.
    """

    left: str
    right: str
    out: str

    def extents(self, left: Shape, right: Shape) -> dict[str, int]:
        return dict(zip(self.left + self.right, left + right, strict=True))

    def unused_labels(self) -> str:
        return "".join(c for c in string.ascii_letters if c not in self.left + self.right)

    def infer(self, left: Node, right: Node) -> Spec:
        terms = (self.left, self.right, self.out)
        fits = (
            (left.rank, right.rank) == (len(self.left), len(self.right))
            and all(len(set(term)) == len(term) for term in terms)
            and all("".join(terms).count(label) > 1 for label in "".join(terms))
        )
        extents = self.extents(left.shape, right.shape) if fits else {}
        if not fits or left.shape != tuple([extents[label] for label in self.left]):
            raise ShapeError(
                f"The shapes {left.shape} and {right.shape} do not fit the product "
                f"'{self.left},{self.right}->{self.out}'."
            )
        shape = tuple([extents[label] for label in self.out])
        return Spec(shape, self.require_dtype(NUMBERS, left, right))

    def reference(self, left: np.ndarray, right: np.ndarray) -> np.ndarray:
        if dtypes.name_of(left.dtype) in dtypes.HALVES:
            left, right = left.astype("float32"), right.astype("float32")
        extents = self.extents(left.shape, right.shape)
        batch, rows, columns, depth = self.groups()
        if left.dtype == "float32" and math.prod(map(extents.__getitem__, depth)) > _LONGEST_SUM:
            left, right = left.astype("float64"), right.astype("float64")

        def as_matrices(array: np.ndarray, labels: str, *groups: str) -> np.ndarray:
            moved = array.transpose([labels.index(label) for label in "".join(groups)])
            return moved.reshape([math.prod(map(extents.__getitem__, group)) for group in groups])

        product = as_matrices(left, self.left, batch, rows, depth) @ as_matrices(
            right, self.right, batch, depth, columns
        )
        order = batch + rows + columns
        unmerged = product.reshape([extents[label] for label in order])
        return unmerged.transpose([order.index(label) for label in self.out])

    def groups(self) -> tuple[str, str, str, str]:
        """Return the labels of the batch, the rows, the columns, and the summed depth."""
        return (
            "".join(c for c in self.out if c in self.left and c in self.right),
            "".join(c for c in self.out if c not in self.right),
            "".join(c for c in self.out if c not in self.left),
            "".join(c for c in self.left if c not in self.out),
        )

    def gradient(self, upstream: Node, result: Node, left: Node, right: Node) -> Gradients:
        return (
            Dot(self.out, self.right, self.left)(upstream, right),
            Dot(self.left, self.out, self.right)(left, upstream),
        )

    def work(self, result: Node) -> int:
        products = math.prod(self.extents(*[node.shape for node in result.inputs]).values())
        return max(super().work(result), products // PRODUCTS_PER_UNIT)

    def vectorize(self, batch: Batch, result: Node, left: Node, right: Node) -> Node:
        row = self.unused_labels()[0]
        left_labels = row + self.left if batch.varies(left) else self.left
        right_labels = row + self.right if batch.varies(right) else self.right
        return Dot(left_labels, right_labels, row + self.out)(batch[left], batch[right])


@register_op
@dataclass(frozen=True)
class Conv(Op):
    """Cross-correlate `(batch, *space, channels)` with `(*window, channels / groups, filters)`.

    `spread` puts `spread - 1` zeros between the input's elements, as a transposed convolution does.
    Negative padding crops. Other layouts are transposes of this one, which cost nothing.

    With `exact`, each result is summed from its own window alone, so whole numbers stay whole.
    Without, a device may use a method such as Winograd's, for data that it only rounds differently.
    """

    strides: tuple[int, ...]
    padding: tuple[tuple[int, int], ...]
    dilations: tuple[int, ...]
    spread: tuple[int, ...]
    groups: int = 1
    exact: bool = False

    def _spans(self, shape: Shape, steps: Sequence[int]) -> list[int]:
        return [larger(0, (n - 1) * step + 1) for n, step in zip(shape, steps, strict=True)]

    def _padded_space(self, x: Shape) -> list[int]:
        spans = self._spans(x[1:-1], self.spread)
        return [larger(0, span + sum(pair)) for span, pair in zip(spans, self.padding, strict=True)]

    def _windows(self, kernel: Shape) -> list[views.Windows]:
        settings = zip(kernel[:-2], self.strides, self.dilations, strict=True)
        return [views.Windows(1 + 2 * axis, *setting) for axis, setting in enumerate(settings)]

    def infer(self, x: Node, kernel: Node) -> Spec:
        if not (
            x.rank == kernel.rank == len(self.strides) + 2
            and x.shape[-1] == kernel.shape[-2] * self.groups
            and self.groups > 0
            and kernel.shape[-1] % self.groups == 0
            and min(*kernel.shape[:-2], *self.strides, *self.dilations, *self.spread) > 0
        ):
            raise ShapeError(
                f"An input of shape {x.shape} cannot be convolved with a kernel of shape "
                f"{kernel.shape} in {self.groups} group(s), with strides {self.strides}."
            )
        pairs = zip(self._windows(kernel.shape), self._padded_space(x.shape), strict=True)
        shape = (x.shape[0], *[window.count(extent) for window, extent in pairs], kernel.shape[-1])
        return Spec(shape, self.require_dtype(NUMBERS, x, kernel))

    def reference(self, *arrays: np.ndarray) -> np.ndarray:
        return _evaluate(self._direct, arrays)

    def patches(self, x: Node, kernel: Shape) -> Node:
        """Return `(batch, position, tap, position, tap, ..., group, channel)`, as a view."""
        starts = (0, *[low for low, _ in self.padding], 0)
        shape = (x.shape[0], *self._padded_space(x.shape), x.shape[-1])
        patches = views.place(views.dilate(x, (1, *self.spread, 1)), starts, shape)
        for window in self._windows(kernel):
            patches = window(patches)
        return reshape(patches, (*patches.shape[:-1], self.groups, kernel[-2]))

    def product(self) -> Dot:
        places, taps = "ABCDEFGH"[: len(self.strides)], "stuvwxyz"[: len(self.strides)]
        patch = "".join(place + tap for place, tap in zip(places, taps, strict=True))
        return Dot(f"n{patch}gc", f"{taps}cgf", f"n{places}gf")

    def grouped(self, node: Node) -> Node:
        return reshape(node, (*node.shape[:-1], self.groups, node.shape[-1] // self.groups))

    def _direct(self, x: Node, kernel: Node) -> Node:
        product = self.product()(self.patches(x, kernel.shape), self.grouped(kernel))
        return reshape(product, (*product.shape[:-2], kernel.shape[-1]))

    def decompose(self, x: Node, kernel: Node) -> Node:
        plain = max(*self.strides, *self.dilations) == 1
        if max(self.spread) > 1 and plain and kernel.shape[-2] > 1:
            return self._by_phases(x, kernel)
        return self._direct(x, kernel)

    def _by_phases(self, x: Node, kernel: Node) -> Node:
        """Skip the zeros of `spread`: each phase of the output meets only some of the taps."""
        shape, rank = self.infer(x, kernel).shape, len(self.spread)
        # Padding that follows an open extent's parity is taken at its most, and cropped at the end.
        lows = [utmost(low) for low, _ in self.padding]
        spare = [most - low for most, (low, _) in zip(lows, self.padding, strict=True)]
        axes = zip(x.shape[1:-1], shape[1:-1], spare, self.spread, strict=True)
        counts = [old + utmost(-(-(new + more) // step) - old) for old, new, more, step in axes]
        phase_shape = (shape[0], *counts, shape[-1])
        phases = []
        for phase in itertools.product(*map(range, self.spread)):
            taps, padding = kernel, []
            for axis, step in enumerate(self.spread):
                first = (lows[axis] - phase[axis]) % step
                size = len(range(first, kernel.shape[axis], step))
                taps = views.narrow(taps, axis, first, size, step)
                low = (lows[axis] - phase[axis] - first) // step
                padding.append((low, counts[axis] + size - 1 - x.shape[axis + 1] - low))
            conv = replace(self, padding=tuple(padding), spread=(1,) * rank)
            phases.append(conv(x, taps) if taps.size else views.full(phase_shape, 0, x.dtype))
        interleaved = [shape[0], *itertools.chain(*[(count, 1) for count in counts]), shape[-1]]
        phases = [reshape(phase, interleaved) for phase in phases]
        for axis in reversed(range(rank)):
            step = self.spread[axis]
            phases = [
                views.concatenate(phases[start : start + step], 2 * axis + 2)
                for start in range(0, len(phases), step)
            ]
        whole = [count * step for count, step in zip(counts, self.spread, strict=True)]
        return views.box(reshape(phases[0], (shape[0], *whole, shape[-1])), [0, *spare, 0], shape)

    def gradient(self, upstream: Node, result: Node, x: Node, kernel: Node) -> Gradients:
        if not upstream.size or not x.size:
            return None, None
        to_kernel = KernelGradient(self, kernel.shape)(x, upstream)
        return self.input_gradient(upstream, kernel, x.shape), to_kernel

    def input_gradient(self, upstream: Node, kernel: Node, shape: Shape) -> Node:
        rank = len(self.strides)
        turned = transpose(self.grouped(kernel), (*range(rank), rank + 2, rank + 1, rank))
        turned = reshape(turned, (*turned.shape[: rank + 1], shape[-1]))
        reaches = self._spans(kernel.shape[:-2], self.dilations)
        spans = zip(self._spans(shape[1:-1], self.spread), reaches, self.padding, strict=True)
        given = self._spans(upstream.shape[1:-1], self.strides)
        padding = tuple(
            (reach - 1 - low, wanted - have + low)
            for (wanted, reach, (low, _)), have in zip(spans, given, strict=True)
        )
        backward = replace(self, strides=self.spread, padding=padding, spread=self.strides)
        return backward(upstream, views.reverse(turned, range(rank)))

    def work(self, result: Node) -> int:
        taps = math.prod(result.inputs[1].shape[:-1])
        return max(super().work(result), result.size * taps // PRODUCTS_PER_UNIT)

    def vectorize(self, batch: Batch, result: Node, x: Node, kernel: Node) -> Node | None:
        if batch.varies(kernel):
            return None
        images = reshape(batch[x], (batch.count * x.shape[0], *x.shape[1:]))
        return reshape(self(images, batch[kernel]), (batch.count, *result.shape))


@register_op
@dataclass(frozen=True)
class KernelGradient(Op):
    """The gradient of `conv` for its kernel, of this shape, from its input and the upstream."""

    conv: Conv
    shape: Shape

    def infer(self, x: Node, upstream: Node) -> Spec:
        kernel = parameter(Spec(self.shape, self.require_dtype(NUMBERS, x, upstream)))
        if upstream.spec != (result := self.conv.infer(x, kernel)):
            raise ShapeError(f"A convolution that gives {result} got the gradient {upstream.spec}.")
        return kernel.spec

    def reference(self, *arrays: np.ndarray) -> np.ndarray:
        return _evaluate(self.decompose, arrays)

    def decompose(self, x: Node, upstream: Node) -> Node:
        conv, forward = self.conv, self.conv.product()
        product = Dot(forward.left, forward.out, forward.right)
        return reshape(product(conv.patches(x, self.shape), conv.grouped(upstream)), self.shape)

    def gradient(self, upstream: Node, result: Node, x: Node, given: Node) -> Gradients:
        return self.conv.input_gradient(given, upstream, x.shape), self.conv(x, upstream)

    def work(self, result: Node) -> int:
        products = result.inputs[1].size * math.prod(self.shape[:-1])
        return max(super().work(result), products // PRODUCTS_PER_UNIT)


def _evaluate(function: Callable[..., Node], arrays: Sequence[np.ndarray]) -> np.ndarray:
    inputs = [parameter(Spec(array.shape, dtypes.name_of(array.dtype))) for array in arrays]
    return Graph(inputs, [function(*inputs)]).evaluate(arrays)[0]
