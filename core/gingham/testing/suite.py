"""The two ways to run the kit: from a program, and from pytest."""

from __future__ import annotations

import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, ClassVar

from gingham.core.devices import Device
from gingham.testing.cases import all_cases, uncovered_ops
from gingham.testing.trial import Case


@dataclass(frozen=True)
class Outcome:
    name: str
    error: Exception | None
    seconds: float


def run_cases(device: Device, cases: Iterable[Case] | None = None) -> Iterator[Outcome]:
    """Run cases, by default all, yielding as each ends. Those of dtypes it lacks are left out."""
    for case in all_cases() if cases is None else cases:
        if case.dtype in device.traits.dtypes:
            start, error = time.perf_counter(), None
            try:
                case.check(device)
            except Exception as caught:
                error = caught
            yield Outcome(case.name, error, time.perf_counter() - start)


class DeviceConformance:
    """Subclass this as `TestSomething`, where a pytest fixture named `device` gives the device."""

    quick: ClassVar[bool] = False
    """Whether to run only the quick cases."""
    seeds: ClassVar[Iterable[int]] = range(20)
    """The random graphs to run."""

    def pytest_generate_tests(self, metafunc: Any) -> None:
        if "case" in metafunc.fixturenames:
            metafunc.parametrize("case", all_cases(self.quick), ids=lambda case: case.name)
        if "seed" in metafunc.fixturenames:
            metafunc.parametrize("seed", self.seeds)

    def test_case(self, device: Device, case: Case) -> None:
        import pytest

        if case.dtype not in device.traits.dtypes:
            pytest.skip(f"{device.name} has no {case.dtype}")
        case.check(device)

    def test_random_graph(self, device: Device, seed: int) -> None:
        from gingham.testing.fuzz import check_seed  # Deferred, so that it can run as a script.

        check_seed(device, seed)

    def test_every_op_has_a_case(self) -> None:
        assert not (missing := uncovered_ops()), f"These ops have no conformance case: {missing}"
