"""Connectionist temporal classification (Graves et al., 2006): its loss and its decoders."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import numpy as np

from gingham.core import dtypes, ops
from gingham.core.ops import Fusion, Node, Op, Spec
from gingham.errors import ShapeError
from gingham.numerics.arithmetic import where
from gingham.tensor import Tensor, apply
from gingham.tensor.checks import require_class, require_length
from gingham.transforms import scan
from keras_gingham.src.ops import math, numpy
from keras_gingham.src.ops.core import convert_to_tensor, stop_gradient
from keras_gingham.src.ops.nn.activations import log_softmax

# Stands for log(0). Being finite, it gives a label that cannot fit a large loss instead of NaN.
_IMPOSSIBLE = -1e5
_NO_LABEL = -1

Beam = dict[tuple[int, ...], np.ndarray]
"""Prefixes, best first, each with its scores for ending in a blank and in a label."""


def _lengths(lengths: Any, rows: Tensor) -> Tensor:
    column = convert_to_tensor(lengths, "int32").reshape(rows.shape[0], 1)
    require_length(column, rows.shape[1])
    return column


def _frames(logits: Any, lengths: Any) -> tuple[Tensor, Tensor]:
    """Return `(batch, time, classes)` in 32 bits or more, and which of its frames are real."""
    logits, lengths = convert_to_tensor(logits), convert_to_tensor(lengths, "int32")
    if logits.ndim != 3 or lengths.size != logits.shape[0]:
        raise ShapeError(
            "CTC needs logits of shape (batch, time, classes) and a length for each row, "
            f"but got the shapes {logits.shape} and {lengths.shape}."
        )
    is_real = numpy.arange(logits.shape[1]) < _lengths(lengths, logits)
    return logits.astype(dtypes.promote(logits.dtype, "float32")), is_real


def _delayed(x: Tensor, steps: int, fill: float) -> Tensor:
    return numpy.pad(x, ((0, 0), (steps, 0)), constant_values=fill)[:, : x.shape[1]]


def ctc_loss(
    target: Any, output: Any, target_length: Any, output_length: Any, mask_index: int = 0
) -> Tensor:
    """The forward algorithm, over the labels with a blank before, between and after them."""
    logits, is_real = _frames(output, output_length)
    labels = convert_to_tensor(target, "int32")
    last = 2 * _lengths(target_length, labels)
    places = numpy.arange(2 * labels.shape[1] + 1)
    spelled = numpy.pad(labels, ((0, 0), (0, 1)))[:, places // 2]
    is_label = (places % 2 == 1) & (places < last)
    symbols = where(is_label, spelled, mask_index)
    may_skip = is_label & (symbols != _delayed(symbols, 2, _NO_LABEL))
    require_class(symbols, logits.shape[2])
    emissions = numpy.take_along_axis(log_softmax(logits), symbols[:, None], 2)

    def advance(alpha: Tensor, frame: tuple[Tensor, Tensor]) -> tuple[Tensor, None]:
        skipped = _delayed(alpha, 2, _IMPOSSIBLE) + where(may_skip, 0, _IMPOSSIBLE)
        ways = numpy.stack([alpha, _delayed(alpha, 1, _IMPOSSIBLE), skipped])
        return where(frame[1][:, None], math.logsumexp(ways, 0) + frame[0], alpha), None

    start = numpy.broadcast_to(where(places == 0, 0, _IMPOSSIBLE), symbols.shape)
    alpha, _ = scan(advance, start.astype(logits.dtype), (emissions.transpose(1, 0, 2), is_real.T))
    return -math.logsumexp(where((places == last) | (places == last - 1), alpha, -np.inf), 1)


@dataclass(frozen=True)
class CtcBeamSearch(Op):
    """The likeliest label sequences, padded with -1, and their log probabilities."""

    width: int
    paths: int
    blank: int
    fusion = Fusion.HOST

    def infer(self, frames: Node, is_real: Node) -> list[Spec]:
        batch, time, _ = frames.shape
        return [Spec((self.paths, batch, time), "int32"), Spec((batch, self.paths), frames.dtype)]

    def reference(self, frames: np.ndarray, is_real: np.ndarray) -> list[np.ndarray]:
        labels = np.full((self.paths, *is_real.shape), _NO_LABEL)
        scores = np.full((len(frames), self.paths), -np.inf)
        for row, (sequence, real) in enumerate(zip(frames, is_real, strict=True)):
            beam: Beam = {(): np.array([0, -np.inf])}
            for frame in sequence[real]:
                beam = self._extended(beam, frame)
            for rank, (prefix, endings) in zip(range(self.paths), beam.items(), strict=False):
                labels[rank, row, : len(prefix)] = prefix
                scores[row, rank] = np.logaddexp(*endings)
        return [labels, scores]

    def _extended(self, beam: Beam, frame: np.ndarray) -> Beam:
        prefixes = list(beam)
        after_blank, after_label = np.array(list(beam.values())).T
        totals = np.logaddexp(after_blank, after_label)
        longer = totals[:, None] + frame
        longer[:, self.blank] = -np.inf
        kept = np.stack([totals + frame[self.blank], np.full(len(beam), -np.inf)], 1)
        children = defaultdict(list)
        for number, prefix in enumerate(prefixes):
            if prefix:  # The same label again is a new one only after a blank.
                kept[number, 1] = after_label[number] + frame[prefix[-1]]
                longer[number, prefix[-1]] = after_blank[number] + frame[prefix[-1]]
                children[prefix[:-1]].append(number)
        for parent, prefix in enumerate(prefixes):
            for child in children[prefix]:
                label = prefixes[child][-1]
                kept[child, 1] = np.logaddexp(kept[child, 1], longer[parent, label])
                longer[parent, label] = -np.inf
        candidates = np.concatenate([np.logaddexp(*kept.T), longer.ravel()])
        extended = {}
        for choice in np.argsort(-candidates, kind="stable")[: self.width]:
            parent, label = divmod(int(choice) - len(beam), len(frame))
            if parent < 0:
                extended[prefixes[choice]] = kept[choice]
            elif candidates[choice] > -np.inf:
                extended[(*prefixes[parent], label)] = np.array([-np.inf, candidates[choice]])
        return extended


def ctc_decode(
    inputs: Any,
    sequence_lengths: Any,
    strategy: str = "greedy",
    beam_width: int = 100,
    top_paths: int = 1,
    merge_repeated: bool = True,
    mask_index: int | None = 0,
) -> tuple[Tensor, Tensor]:
    if strategy not in ("greedy", "beam_search"):
        raise ValueError(f"Invalid strategy {strategy}. Use 'greedy' or 'beam_search'.")
    logits, is_real = _frames(inputs, sequence_lengths)
    blank = (-1 if mask_index is None else mask_index) % logits.shape[2]
    if strategy == "beam_search":
        search = CtcBeamSearch(beam_width, top_paths, blank)
        return tuple(apply(search, stop_gradient(log_softmax(logits)), is_real))
    best = numpy.argmax(logits, 2)
    is_kept = is_real & (best != blank)
    if merge_repeated:
        is_kept = is_kept & (best != _delayed(best, 1, _NO_LABEL))
    labels = numpy.take_along_axis(
        where(is_kept, best, _NO_LABEL), apply(ops.ArgSort(), ~is_kept), 1
    )
    return labels[None], -where(is_real, logits.max(2), 0).sum(1, keepdims=True)
