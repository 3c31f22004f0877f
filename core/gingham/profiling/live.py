"""`gingham.profile`: time whatever a block of a running program does."""

from __future__ import annotations

import contextlib
import os
import statistics
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from gingham.core.devices.device import StepProfile
from gingham.profiling import rows
from gingham.profiling.rows import Row, duration
from gingham.tensor import flush, timing

_SHOWN_ROWS = 12  # Four such tables fill a tall terminal.
_OTHER = "other Python"


@dataclass(repr=False)
class Report:
    """What `profile` found. It is filled when the block ends, and prints as tables."""

    seconds: dict[str, float] = field(default_factory=dict)
    """The block's time, by activity."""
    functions: list[Row] = field(default_factory=list)
    layers: list[Row] = field(default_factory=list)
    kernels: list[Row] = field(default_factory=list)

    def write_trace(self, path: str | os.PathLike[str]) -> None:
        """Write the kernels and the other activities end to end, for Chrome or Perfetto."""
        if not os.fspath(path).endswith(".json"):  # A slip must not overwrite a model.
            raise ValueError(f"A trace's name must end in .json, but is {os.fspath(path)!r}.")
        others = [
            {"name": name, "layers": [], "source": "host", "seconds": seconds}
            for name, seconds in self.seconds.items()
            if name != timing.RUNNING
        ]
        rows.write_trace(path, [*self.kernels, *others])

    def __repr__(self) -> str:
        if not self.seconds:
            return "A profile whose block has not ended."
        total = sum(self.seconds.values())
        tables = {
            "Activity": list(self.seconds.items()),
            "Function": [
                (f"{row['name']} on {row['device']}, {row['calls']} calls", row["seconds"])
                for row in self.functions
            ],
            "Layer": [(row["name"], row["seconds"]) for row in self.layers],
            "Kernel": [
                (f"{row['layers'][0]}: {row['name']}", row["seconds"]) for row in self.kernels
            ],
        }
        return "\n\n".join(_table(title, lines, total) for title, lines in tables.items() if lines)


@contextlib.contextmanager
def profile() -> Iterator[Report]:
    """Time what this thread does in a block, such as `fit`, `generate` or a `jit` function."""
    flush()
    report, outer, timings = Report(), timing.current.timings, timing.Timings()
    if outer is not None:
        raise RuntimeError("A profile is open already, and one cannot be put inside another.")
    timing.current.timings, start = timings, time.perf_counter()
    try:
        yield report
        flush()
    finally:
        timing.current.timings = None
        _fill(report, timings, time.perf_counter() - start)


def _fill(report: Report, timings: timing.Timings, elapsed: float) -> None:
    activities = (timing.RUNNING, timing.COMPILING, timing.WAITING)
    report.seconds = {activity: timings.seconds[activity] for activity in activities}
    report.seconds[_OTHER] = elapsed - sum(timings.seconds.values())
    functions: dict[tuple[str, str], Row] = {}
    for _, calls in timings.calls.values():
        first = {"name": calls.function, "device": calls.device.name, "calls": 0, "seconds": 0.0}
        function = functions.setdefault((calls.function, calls.device.name), first)
        function["calls"] += calls.count
        function["seconds"] += calls.seconds
        report.kernels += _kernels(calls)
    report.functions, report.layers = list(functions.values()), rows.layer_rows(report.kernels)


def _kernels(calls: timing.Calls) -> list[Row]:
    """Share the time of the calls among their kernels, as it was shared in the samples."""
    repeats: dict[tuple[object, ...], list[StepProfile]] = {}
    for step in [step for sample in calls.samples for step in sample]:
        repeats.setdefault((step.name, *step.nodes), []).append(step)
    kernels: list[Row] = []
    for steps in repeats.values():
        runs = sum(step.runs for step in steps) * calls.count / len(calls.samples)
        once = statistics.median_low(step.seconds / step.runs for step in steps)  # Undisturbed.
        row = rows.kernel_row(steps[0], once * runs, calls.device, calls.function)
        kernels.append(row | {"function": calls.function, "runs": round(runs)})
    scale = calls.seconds / (sum(row["seconds"] for row in kernels) or 1.0)
    return [row | {"seconds": row["seconds"] * scale} for row in kernels]


def _table(title: str, lines: Sequence[tuple[str, float]], total: float) -> str:
    slowest = sorted(lines, key=lambda line: -line[1])
    shown, rest = slowest[:_SHOWN_ROWS], slowest[_SHOWN_ROWS:]
    if rest:
        shown.append((f"({len(rest)} more)", sum(seconds for _, seconds in rest)))
    body = [f"{duration(seconds):>10} {seconds / total:>6.1%}  {name}" for name, seconds in shown]
    return "\n".join([f"{'Time':>10} {'Share':>6}  {title}", *body])
