"""The conformance kit passes devices that only round differently, and catches wrong ones."""

from dataclasses import dataclass

import numpy as np
import pytest
import typer
from typer.testing import CliRunner

from gingham.core import dtypes, ops
from gingham.core.devices import Executable, Interpreter, Traits, find_device, using
from gingham.core.ops.graph import run_reference
from gingham.core.ops.node import parameter
from gingham.testing import (
    Case,
    DeviceConformance,
    Mismatch,
    all_cases,
    fuzz,
    run_cases,
    uncovered_ops,
)
from gingham.testing.bounds import Bounded, evaluate
from gingham.testing.generator import random_trial


class Regrouping(Interpreter):
    """Correct, in other bits: sums run backward one by one, and halves stay float32 when fused."""

    def compile(self, graph, roles):
        executable = super().compile(graph, roles)
        self.stored = set(executable.graph.outputs)
        return executable

    def compute(self, node, arrays):
        op = node.op
        if node.dtype not in dtypes.FLOATS:
            return run_reference(node, self.rounded(node, arrays))
        if isinstance(op, ops.Add | ops.Subtract | ops.Multiply | ops.Exp | ops.Tanh | ops.Log):
            with np.errstate(all="ignore"):
                wide = op.reference(*[array.astype("float64") for array in arrays])
                keeps = node.dtype in dtypes.HALVES and node not in self.stored
                return np.asarray(wide, "float32" if keeps else dtypes.numpy_dtype(node.dtype))
        arrays = self.rounded(node, arrays)
        if (
            isinstance(op, ops.Reduce)
            and op.kind == "sum"
            and node.dtype == "float32"
            and arrays[0].size
        ):
            terms = np.moveaxis(arrays[0], op.axes, range(len(op.axes))).reshape(-1, *node.shape)
            with np.errstate(all="ignore"):
                return np.cumsum(terms[::-1], 0)[-1, ...]
        if isinstance(op, ops.Dot):
            arrays = [
                np.flip(array, [axis for axis, label in enumerate(labels) if label not in op.out])
                for array, labels in zip(arrays, (op.left, op.right), strict=True)
            ]
        return run_reference(node, arrays)

    def rounded(self, node, arrays):
        return [
            dtypes.convert(array, source.dtype) if source.dtype else array
            for array, source in zip(arrays, node.inputs, strict=True)
        ]


class TestDeviceThatRoundsDifferently(DeviceConformance):
    seeds = range(100)

    @pytest.fixture
    def device(self):
        return Regrouping("regrouping", "", Traits())


def faulty(op, kernel):
    def checked(device, node, *arrays):
        with np.errstate(all="ignore"):
            return np.asarray(kernel(node.op, *arrays), dtypes.numpy_dtype(node.dtype))

    return Interpreter("faulty", "", Traits(), {op: checked})


def dropping_a_term(op, x):
    x = x.copy()
    if op.kind == "sum" and x.size > 100_000:
        x.flat[-7:] = 0
    return op.reference(x)


def in_tf32(op, left, right):
    return op.reference(
        *[(np.array(a).view("uint32") & 0xFFFFE000).view("float32") for a in (left, right)]
    )


FAULTS = {
    "accuracy/float32": (ops.Exp, lambda op, x: np.exp(x) * 1.000002),
    "elementwise/float32": (ops.Maximum, lambda op, *arrays: np.fmax(*arrays)),
    "elementwise/int32": (ops.ShiftLeft, lambda op, x, count: x << (count & 31)),
    "elementwise/int64": (ops.Add, lambda op, x, y: (x + y) | (np.abs(x) > 2**60)),
    "elementwise/signed_zeros": (ops.Negative, lambda op, x: 0 - x),
    "cast/float32": (ops.Cast, lambda op, x: x),
    "gather/embedding": (ops.Gather, lambda op, x, at: np.take(x, at % len(x), 0)),
    "reduce/long": (ops.Reduce, dropping_a_term),
    "dot/dense_layers": (ops.Dot, in_tf32),
    "conv/3x3": (ops.Conv, in_tf32),
}


@pytest.mark.parametrize("name", FAULTS)
def test_a_slightly_wrong_kernel_is_caught(name):
    (outcome,) = run_cases(
        faulty(*FAULTS[name]), [case for case in all_cases() if case.name == name]
    )
    assert isinstance(outcome.error, Mismatch)
    assert "is wrong in" in str(outcome.error)


@dataclass
class Careless(Executable):
    """An executable with one of the faults that in-place updates invite."""

    graph: ops.Graph
    fault: str
    prepared: list | None = None

    def prepare(self, fixed):
        if self.prepared is None or self.fault != "stale":
            self.prepared = fixed
        return self.prepared

    def bind(self, prepared, updated):
        def run(arguments):
            values = self.graph.evaluate([*arguments, *prepared, *updated])
            count = len(values) - len(updated)
            results = [x if self.fault == "aliasing" else x.copy() for x in values[:count]]
            new = [x if self.fault == "hasty" else x.copy() for x in values[count:]]
            for buffer, value in zip(updated, new, strict=True):
                buffer[...] = value
            return results

        return run


@pytest.mark.parametrize(
    ("fault", "name"),
    [("hasty", "state/swaps"), ("stale", "state/inference"), ("aliasing", "state/passing_through")],
)
def test_careless_state_is_caught(fault, name):
    device = Interpreter("careless", "", Traits())
    (case,) = [case for case in all_cases() if case.name == name]
    device.compile = lambda graph, roles: Careless(graph, "none")
    case.check(device)
    device.compile = lambda graph, roles: Careless(graph, fault)
    with pytest.raises(Mismatch):
        case.check(device)


def test_only_the_devices_dtypes_are_used():
    available = ("bool", "int32", "uint32", "float32")
    trials = [case.trial(available) for case in all_cases() if case.dtype in available]
    trials += [random_trial(seed, available) for seed in range(30)]
    assert {node.dtype for trial in trials for node in trial.graph.nodes} <= {*available, ""}


def test_an_op_is_uncovered_until_it_supplies_a_case(monkeypatch):
    class Halve(ops.Op):
        def infer(self, x):
            return x.spec

        def reference(self, x):
            return x / 2

    monkeypatch.setitem(ops.REGISTRY, "halve", Halve)
    assert uncovered_ops() == ["halve"]
    case = Case("halve", lambda inputs: [Halve()(inputs.normal((5,)))])
    Halve.conformance_cases = staticmethod(lambda: [case])
    assert uncovered_ops() == []
    case.check(find_device("numpy"))
    with pytest.raises(Mismatch):
        case.check(faulty(Halve, lambda op, x: x / 2.001))


@pytest.mark.parametrize(
    ("score", "value", "right", "wrong"),
    [
        (-110, 1e30, [0, np.exp(-110.0) * 1e30], [1e-17, np.nan]),  # The weight underflows.
        (-95, np.inf, [np.inf, np.nan], []),  # It is subnormal, and may be flushed.
        (-80, np.inf, [np.inf], [np.nan, 0]),
        (-np.inf, np.inf, [np.nan], [np.inf, 0]),
    ],
)
def test_a_vanishing_weight_may_count_as_zero_or_as_itself(score, value, right, wrong):
    scores, values = (parameter(ops.Spec((1,), "float32")) for _ in range(2))
    graph = ops.Graph([scores, values], [ops.Dot("k", "k", "")(ops.Exp()(scores), values)])
    (bound,) = evaluate(graph, [Bounded.exact(np.float32([x])) for x in (score, value)])
    assert not bound.excludes(np.float32(right)).any() and bound.excludes(np.float32(wrong)).all()


def run_fuzzer(*arguments):
    app = typer.Typer()
    app.command()(fuzz.main)
    return CliRunner().invoke(app, arguments)


def test_the_fuzzer_shrinks_a_failure_to_the_faulty_op():
    with using(faulty(ops.Pad, lambda op, x, fill: np.flip(op.reference(x, fill)))):
        result = run_fuzzer("--seconds", "600")
    assert result.exit_code == 1
    (line,) = [line for line in result.output.splitlines() if line.startswith("  v")]
    assert "= pad(" in line


def test_the_fuzzer_reports_success_and_a_missing_device():
    result = run_fuzzer("--device", "numpy", "--seconds", "0", "--seed", "7")
    assert (result.exit_code, result.output) == (0, "Ran seeds 7 to 7 on numpy. Failed: none.\n")
    assert run_fuzzer("--device", "abacus").exit_code == 2


def test_a_quotient_is_unbounded_only_where_its_divisor_may_be_zero():
    divisor = parameter(ops.Spec((2,), "float32"))
    doubtful = Bounded(np.float32([1, 1]), np.array([0.25, 3.0]))
    (quotient,) = evaluate(ops.Graph([divisor], [1 / divisor]), [doubtful])
    assert quotient.excludes(np.float32([2, 2])).tolist() == [True, False]


def test_a_remainder_is_unbounded_only_where_it_may_jump():
    divisor = parameter(ops.Spec((2,), "float32"))
    doubtful = Bounded(np.float32([3, 3.6]), np.array([0.25, 0.25]))
    (rest,) = evaluate(
        ops.Graph([divisor], [ops.Remainder()(divisor * 0 + 7, divisor)]), [doubtful]
    )
    assert rest.excludes(np.float32([0.01, 0.01])).tolist() == [True, False]


def test_a_sine_may_reach_a_crest_between_the_ends_of_its_operand():
    x = parameter(ops.Spec((2,), "float32"))
    doubtful = Bounded(np.float32([0, 0]), np.array([0.5, 3.0]))
    (sine,) = evaluate(ops.Graph([x], [ops.Sin()(x)]), [doubtful])
    assert sine.excludes(np.float32([1, 1])).tolist() == [True, False]


def test_a_seed_always_gives_the_same_trial():
    for seed in range(20):
        first, second = random_trial(seed), random_trial(seed)
        assert (first.graph, first.roles) == (second.graph, second.roles)
        assert [a.tobytes() for a in first.arrays] == [a.tobytes() for a in second.arrays]
