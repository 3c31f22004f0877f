"""A graph with values for its inputs, and how a device's answers to it are judged."""

from __future__ import annotations

import contextlib
import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

import ml_dtypes
import numpy as np

from gingham.core import dtypes
from gingham.core.devices import Buffer, Device, Executable, Roles, compile_on
from gingham.core.dtypes import DType
from gingham.core.ops import Graph, Node, Shape, Spec
from gingham.core.ops.autodiff import backpropagate
from gingham.core.ops.node import parameter
from gingham.testing import bounds
from gingham.testing.listing import listing

_LONGEST_LISTING = 40  # Lines: a screenful.
_RUBBISH = 0xFF, 0x7F  # For each of two runs: as floats, NaN and then huge.


class Mismatch(AssertionError):
    """A device gave a wrong answer."""


@dataclass(frozen=True)
class Trial:
    graph: Graph
    arrays: Sequence[np.ndarray]
    roles: Roles = field(default_factory=Roles)

    def compiled(self, device: Device) -> Executable:
        return compile_on(device, self.graph, self.roles)

    def check(self, device: Device) -> None:
        """Run on `device`, and raise `Mismatch` unless it keeps every promise of `Executable`."""
        executable = self.compiled(device)
        arguments, fixed, updated = self.roles.split(self.arrays)
        # New fixed values show whether any work on the old ones was kept.
        for weights in [fixed, [np.flip(array) for array in fixed]] if fixed else [fixed]:
            arrays = [*arguments, *weights, *updated]
            buffers = [device.upload(array) for array in arrays]
            given, held, state = self.roles.split(buffers)
            with _new_buffers_filled(device, _RUBBISH[0]):
                run = executable.bind(executable.prepare(held), state)
            runs = []
            for rubbish in _RUBBISH:
                before = _download(device, buffers, self.graph.inputs)
                with _new_buffers_filled(device, rubbish):
                    results = run(given)
                runs.append((before, results, _download(device, buffers, self.graph.inputs)))
            if device.shares_host_memory:
                _require_own_memory([*runs[0][1], *runs[1][1]], buffers)
            # Results are read last, so a run that overwrites an earlier one's is caught.
            answers = [self._answer(device, *each) for each in runs]
            self._judge(arrays, answers[0])
            if updated:
                self._judge(runs[1][0], answers[1])
            elif not all(map(_same_bits, *answers)):
                raise Mismatch("Two runs on the same inputs gave different bits.")

    def _answer(
        self,
        device: Device,
        before: list[np.ndarray],
        results: list[Buffer],
        after: list[np.ndarray],
    ) -> list[np.ndarray]:
        kept = len(before) - self.roles.updated
        for index in range(kept):
            if not _same_bits(before[index], after[index]):
                raise Mismatch(f"Input {index} is not to be updated, but was changed.")
        outputs = self.graph.outputs[: len(self.graph.outputs) - self.roles.updated]
        if len(results) != len(outputs):
            raise Mismatch(f"The run gave {len(results)} outputs, not {len(outputs)}.")
        return _download(device, results, outputs) + after[kept:]

    def _judge(self, arrays: Sequence[np.ndarray], answer: list[np.ndarray]) -> None:
        expected = bounds.evaluate(self.graph, [bounds.Bounded.exact(a) for a in arrays])
        faults = {
            index: fault
            for index, node in enumerate(self.graph.outputs)
            if (fault := self._fault(node, arrays, expected[index], answer[index]))
        }
        if faults:
            lines = [f"Output {index}, {fault}" for index, fault in faults.items()]
            first = Graph(self.graph.inputs, [self.graph.outputs[min(faults)]])
            shown = lines[:_LONGEST_LISTING] + listing(first).splitlines()[-_LONGEST_LISTING:]
            raise Mismatch("\n".join(shown))

    def _fault(
        self, node: Node, arrays: Sequence[np.ndarray], expected: bounds.Bounded, found: np.ndarray
    ) -> str | None:
        what = f"{node.op.name} to {node.spec}"
        if (spec := Spec(found.shape, found.dtype.name)) != node.spec:
            return f"{what}, came back as {spec}."
        wrong = expected.excludes(found)
        if not wrong.any():
            return None
        at = tuple(np.argwhere(wrong)[0].tolist())
        values = dict(zip(self.graph.inputs, arrays, strict=True))
        operands = [values[s][at] for s in node.inputs if s in values and s.shape == node.shape]
        return (
            f"{what}, is wrong in {wrong.sum()} of {wrong.size} places. At {list(at)} it is "
            f"{found[at]!s}, not {expected.value[at]!s} within {expected.radius[at]:.2g}"
            + (f", from {', '.join(map(str, operands))}." if operands else ".")
        )


@contextlib.contextmanager
def _new_buffers_filled(device: Device, rubbish: int) -> Iterator[None]:
    """Fresh memory is mostly zeros, which would hide a read of what no kernel wrote."""
    device.rubbish = rubbish
    try:
        yield
    finally:
        device.rubbish = None


def _download(device: Device, buffers: Sequence[Buffer], nodes: Sequence[Node]) -> list[np.ndarray]:
    return [device.download(b, node.spec) for b, node in zip(buffers, nodes, strict=True)]


def _require_own_memory(results: list[np.ndarray], inputs: list[np.ndarray]) -> None:
    if any(np.may_share_memory(result, array) for result in results for array in inputs):
        raise Mismatch("An output shares its memory with an input, which may change later.")


def _same_bits(left: np.ndarray, right: np.ndarray) -> bool:
    return left.tobytes() == right.tobytes()


class Inputs:
    """Makes a graph's parameters, each with seeded values. `dtypes` are those the device has."""

    def __init__(self, seed: int, available: Sequence[DType] = dtypes.ALL) -> None:
        self.random = np.random.default_rng(seed)
        self.dtypes = tuple(available)
        self.arrays: dict[Node, np.ndarray] = {}
        self._fixed: list[Node] = []
        self._updates: dict[Node, Node] = {}

    def of(self, values: object, dtype: DType = "float32") -> Node:
        with np.errstate(over="ignore"):
            array = np.array(np.asarray(values, dtypes.numpy_dtype(dtype)), order="C")
        node = parameter(Spec(array.shape, dtype))
        self.arrays[node] = array
        return node

    def normal(self, shape: Shape, dtype: DType = "float32", scale: float = 1) -> Node:
        """Return ordinary values: normal floats, or small integers."""
        if dtypes.is_float(dtype):
            return self.of(self.random.normal(0, scale, shape), dtype)
        return self.whole(shape, dtype, 9)

    def whole(self, shape: Shape, dtype: DType = "float32", limit: int = 3) -> Node:
        """Return small whole numbers, which tie often and whose sums have no rounding."""
        low, high = max(-limit, dtypes.lowest(dtype)), min(limit, dtypes.highest(dtype))
        return self.of(self.random.integers(int(low), int(high) + 1, shape), dtype)

    def awkward(self, shape: Shape, dtype: DType = "float32") -> Node:
        return self.of(self.random.choice(awkward_values(dtype), shape), dtype)

    def indices(self, shape: Shape, extent: int, dtype: DType = "int32") -> Node:
        """Return positions along `extent`, of which some are just outside it and some far."""
        near = self.random.integers(-1, extent + 1, shape).astype(dtype)
        wild = self.random.choice(awkward_values(dtype), shape)
        return self.of(np.where(self.random.random(shape) < 0.2, wild, near), dtype)

    def with_gradients(self, *outputs: Node) -> list[Node]:
        """Return `outputs` and their gradients, under random weights, for every input so far."""
        sources = list(self.arrays)
        upstreams = [self.normal(node.shape, node.dtype) for node in outputs]
        found = backpropagate(outputs, upstreams, sources)
        return [*outputs, *[node for node in found if node is not None]]

    def fix(self, node: Node) -> Node:
        """Make an input one of the fixed ones."""
        self._fixed.append(node)
        return node

    def update(self, node: Node, value: Node) -> None:
        """Have each run overwrite an input with `value`."""
        self._updates[node] = value

    def trial(self, outputs: Sequence[Node]) -> Trial:
        last = [*self._fixed, *self._updates]
        order = [node for node in self.arrays if node not in last] + last
        graph = Graph(order, [*outputs, *self._updates.values()])
        roles = Roles(len(self._fixed), len(self._updates))
        return Trial(graph, [self.arrays[node] for node in order], roles)


def awkward_values(dtype: DType) -> np.ndarray:
    """Return the values at which ops on `dtype` change their behaviour."""
    if dtype == "bool":
        return np.array([False, True])
    if dtypes.is_integer(dtype):
        low, high, bits = (
            int(dtypes.lowest(dtype)),
            int(dtypes.highest(dtype)),
            8 * dtypes.itemsize(dtype),
        )
        whole = [0, 1, -1, 2, -2, 3, 7, -7, 100, bits - 1, bits, bits + 1, -bits, 2**24 + 1, 2**32]
        whole += [low, low + 1, high // 2, high // 2 + 1, high - 1, high]
        return np.array([value for value in whole if low <= value <= high], dtype)
    limits = ml_dtypes.finfo(dtypes.numpy_dtype(dtype))
    sizes = [0, 1e-4, 0.3, 0.5, 1, 1.5, 2, 2.5, 3, 20, 100, 255.5, 2.0**23 + 1, 2.0**31, 2.0**63]
    sizes += [float(limits.tiny), float(limits.max), np.inf]
    with np.errstate(over="ignore"):
        return np.array([*sizes, *np.negative(sizes), np.nan]).astype(dtypes.numpy_dtype(dtype))


@dataclass(frozen=True)
class Case:
    """A named trial. `build` makes inputs and returns the outputs, on devices that have `dtype`."""

    name: str
    build: Callable[[Inputs], Sequence[Node]]
    dtype: DType = "float32"
    quick: bool = False

    def trial(self, available: Sequence[DType] = dtypes.ALL) -> Trial:
        inputs = Inputs(zlib.crc32(self.name.encode()), available)
        return inputs.trial(self.build(inputs))

    def check(self, device: Device) -> None:
        self.trial(device.traits.dtypes).check(device)
