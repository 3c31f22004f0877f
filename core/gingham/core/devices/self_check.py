"""A few seconds of work whose answers are known: what a device must get right to be chosen."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np

from gingham.core import ops
from gingham.core.devices.device import Device, Roles
from gingham.core.ops import Graph, Node, Shape, Spec, views
from gingham.core.ops.autodiff import backpropagate
from gingham.core.ops.control import scan
from gingham.core.ops.node import parameter
from gingham.errors import DeviceError, UnsupportedOpError

_TOLERANCE = 5e-3  # Of the largest value. It admits TF32, whose products keep ten bits.
_TIMING_SECONDS = 0.25
_MATMUL = ops.Dot("mk", "kn", "mn")
_CONV = ops.Conv(strides=(1, 1), padding=((1, 1), (1, 1)), dilations=(1, 1), spread=(1, 1))


class WrongAnswer(DeviceError):
    """A device ran, and disagreed with the reference."""


@dataclass
class Exercise:
    """A graph in the making, with seeded inputs. Its last `updated` inputs are weights."""

    arrays: dict[Node, np.ndarray] = field(default_factory=dict)
    outputs: list[Node] = field(default_factory=list)
    updated: int = 0
    steps: int = 1
    is_optional: bool = False  # A device may lack its ops or dtypes, but not get them wrong.

    def given(self, values: object) -> Node:
        array = np.array(values, "float32")
        node = parameter(Spec(array.shape, "float32"))
        self.arrays[node] = array
        return node

    def normal(self, shape: Shape, scale: float = 1) -> Node:
        return self.given(np.random.default_rng(len(self.arrays)).normal(0, scale, shape))

    @property
    def graph(self) -> Graph:
        return Graph(self.arrays, self.outputs)


def _contraction() -> Exercise:
    exercise = Exercise()  # Odd sizes, so that every tile has an edge.
    exercise.outputs = [_MATMUL(exercise.normal((67, 131)), exercise.normal((131, 45)))]
    return exercise


def _reduction() -> Exercise:
    exercise = Exercise()
    x = exercise.normal((37, 1031))
    exercise.outputs = [ops.Reduce("sum", (0,))(x), ops.Reduce("max", (1,))(x)]
    return exercise


def _nan_handling() -> Exercise:
    """A driver that turns on fast maths fails this."""
    exercise = Exercise()
    x = exercise.given([[np.nan, 1, -2], [np.inf, -np.inf, 0], [3, -200, 0.5]])
    is_nan = ops.Cast("float32")(x.differs(x))
    exercise.outputs = [is_nan, ops.Relu()(x), x * 0, ops.Tanh()(x), ops.Reduce("max", (1,))(x)]
    return exercise


def _training(images: Shape = (5, 9, 9, 3), filters: Sequence[int] = (8,)) -> Exercise:
    """Gradient descent on a small classifier, with no kink for rounding to fall across."""
    exercise, classes = Exercise(steps=10), 10
    x = exercise.normal(images)
    labels = exercise.given(np.eye(classes)[np.arange(images[0]) % classes])
    weights = []
    for count in filters:
        weights.append(exercise.normal((3, 3, x.shape[-1], count), (9 * x.shape[-1]) ** -0.5))
        x = ops.Tanh()(_CONV(x, weights[-1]))
    x = ops.Reduce("sum", (1, 2))(x) / images[1]
    weights.append(exercise.normal((x.shape[-1], classes), x.shape[-1] ** -0.5))
    logits = _MATMUL(x, weights[-1])
    totals = views.reshape(ops.Reduce("sum", (1,))(ops.Exp()(logits)), (images[0], 1))
    loss = ops.Reduce("sum", (0, 1))(labels * (ops.Log()(totals) - logits)) / images[0]
    gradients = backpropagate([loss], [views.full((), 1, "float32")], weights)
    pairs = zip(weights, gradients, strict=True)
    exercise.outputs = [loss, *[weight - 0.1 * slope for weight, slope in pairs if slope]]
    exercise.updated = len(weights)
    return exercise


def _half_precision() -> Exercise:
    """These products take a GPU's matrix units. Their values are small enough to be exact."""
    exercise, random = Exercise(is_optional=True), np.random.default_rng(0)
    for dtype, depth in (("float16", 72), ("bfloat16", 61)):  # Rows in whole vectors, and not.
        shapes = (40, depth), (depth, 48)
        factors = [ops.Cast(dtype)(exercise.given(random.integers(-1, 2, each))) for each in shapes]
        exercise.outputs.append(ops.Cast("float32")(_MATMUL(*factors)))
    return exercise


def _scatter() -> Exercise:
    """An embedding's gradient, in which many updates meet."""
    exercise = Exercise(is_optional=True)
    rows = ops.Cast("int32")(exercise.given(np.arange(150) ** 2 % 11))
    exercise.outputs = [
        ops.Scatter("sum")(exercise.normal((11, 5)), rows, exercise.normal((150, 5)))
    ]
    return exercise


def _loop() -> Exercise:
    """A recurrent layer, which a GPU runs in one launch with barriers between the steps."""
    exercise = Exercise(is_optional=True)
    first, inputs = exercise.normal((6, 18)), exercise.normal((7, 6, 18))
    weights = exercise.normal((18, 18), 18**-0.5)
    state, step, held = parameter(first.spec), parameter(first.spec), parameter(weights.spec)
    body = Graph([state, step, held], [ops.Tanh()(_MATMUL(state, held) + step)])
    exercise.outputs = scan(body, [first], [inputs], [weights], 7)[:1]
    return exercise


CHECKS: dict[str, Callable[[], Exercise]] = {
    "contraction": _contraction,
    "reduction": _reduction,
    "NaN handling": _nan_handling,
    "training": _training,
    "half precision": _half_precision,
    "scatter": _scatter,
    "loop": _loop,
}


def _started(device: Device, exercise: Exercise) -> Callable[[], list[np.ndarray]]:
    """Return a function that runs one step on `device`, and gives all the graph's outputs."""
    roles = Roles(updated=exercise.updated)
    executable = device.compile(exercise.graph, roles)
    arguments, _, weights = roles.split([device.upload(a) for a in exercise.arrays.values()])
    run = executable.bind(executable.prepare([]), weights)

    def step() -> list[np.ndarray]:
        pairs = zip([*run(arguments), *weights], exercise.outputs, strict=True)
        return [device.download(buffer, node.spec) for buffer, node in pairs]

    return step


def verify(device: Device, exercise: Exercise) -> None:
    """Raise `WrongAnswer` unless `device` agrees with the references at every step."""
    casts = {node.dtype for node in exercise.graph.nodes if isinstance(node.op, ops.Cast)}
    if not exercise.is_optional:
        _compare(device, exercise)
    elif casts.issubset(device.traits.dtypes):
        with contextlib.suppress(UnsupportedOpError, NotImplementedError):
            _compare(device, exercise)


def _compare(device: Device, exercise: Exercise) -> None:
    step, graph, arrays = _started(device, exercise), exercise.graph, [*exercise.arrays.values()]
    for _ in range(exercise.steps):
        expected = graph.evaluate(arrays)
        for found, wanted in zip(step(), expected, strict=True):
            slack = _TOLERANCE * np.abs(wanted[np.isfinite(wanted)]).max(initial=0)
            wrong = ~np.isclose(found, wanted, rtol=0, atol=slack, equal_nan=True)
            if wrong.any():
                raise WrongAnswer(f"it gave {found[wrong][0]:.6g} for {wanted[wrong][0]:.6g}")
        if exercise.updated:
            arrays[-exercise.updated :] = expected[-exercise.updated :]


def step_seconds(device: Device) -> float:
    """Time a training step of 2.4 GFLOP: enough to keep a GPU busy, and little for a CPU."""
    step = _started(device, _training((8, 32, 32, 32), (64, 64)))
    step()
    times: list[float] = []
    while sum(times) < _TIMING_SECONDS:
        start = time.perf_counter()
        step()
        times.append(time.perf_counter() - start)
    return min(times)
