"""`gingham check`: whether a device gives the right answers, in general or for one model."""

from __future__ import annotations

import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import typer

from gingham.cli import output, trials
from gingham.cli.output import DeviceOption, JsonOption
from gingham.cli.subjects import comparison, model_files, models
from gingham.cli.subjects.models import (
    AxisOption,
    BatchSizeOption,
    ImportOption,
    InputOption,
    Sample,
)
from gingham.cli.trials import Choice, Trials
from gingham.core.devices import Device
from gingham.core.devices.discovery import describe
from gingham.errors import DeviceError

_CASE_SECONDS = 300.0  # The slowest case takes a tenth of this under an emulator.


def check(
    model: Annotated[
        Path | None,
        typer.Argument(
            exists=True,
            dir_okay=False,
            metavar="[MODEL]",
            help="A .keras or .onnx file to compare.",
        ),
    ] = None,
    device: DeviceOption = None,
    quick: Annotated[bool, typer.Option("--quick", help="Run only the quick cases.")] = False,
    only: Annotated[
        str, typer.Option(metavar="TEXT", help="Run only the cases whose names hold this.")
    ] = "",
    inputs: InputOption = None,
    modules: ImportOption = None,
    batch_size: BatchSizeOption = 2,
    axes: AxisOption = None,
    tolerance: Annotated[
        float | None, typer.Option(min=0, max=1, help="By default 0.001, or more for half floats.")
    ] = None,
    timeout: Annotated[
        float,
        typer.Option(min=1, max=86_400, metavar="SECONDS", help="How long one case may take."),
    ] = _CASE_SECONDS,
    as_json: JsonOption = False,
) -> None:
    """Run the conformance kit on a device, or compare a model with the reference."""
    if model is None and (inputs or axes or modules or tolerance is not None):
        raise typer.BadParameter("--input, --axis, --import and --tolerance go with a model.")
    if model is not None and (quick or only):
        raise typer.BadParameter(
            "--quick and --only choose cases of the kit, and go with no model."
        )
    if model is None:
        report, show = _run_kit(Trials(device), quick, only, timeout), _show_kit
    else:
        job = str(model), vars(Sample.of(inputs, batch_size, axes, modules)), tolerance
        with output.working(f"Comparing {model.name} with the reference"):
            account = Trials(device).run(_compare_file, *job, watch=lambda stage: None)
        if account.died:
            raise DeviceError(f"{account.items[-1]}: {account.failure}")
        report, show = account.items[-1], _show_comparison
    (output.print_json if as_json else show)(report)
    raise typer.Exit(0 if report["passed"] else 1)


def _run_kit(device: Trials, quick: bool, only: str, seconds: float) -> dict[str, Any]:
    """Each time a case takes the process down, note that, and go on from the next."""
    about: dict[str, Any] = {}
    errors: list[str | None] = []
    with output.working("Checking") as update:

        def note(item: Any) -> None:
            (about.update if isinstance(item, dict) else errors.append)(item)
            failed = sum(error is not None for error in errors)
            progress = f"{len(errors)} of {len(about['cases'])}, {failed} failed"
            update(f"Checking {about['device']}: {progress}")

        while not about or len(errors) < len(about["cases"]):
            account = device.run(_cases, quick, only, len(errors), watch=note, seconds=seconds)
            if account.died and len(errors) < len(about["cases"]):
                note(account.failure)
    if not errors:
        raise typer.BadParameter(
            f"No case for {about['device']} holds {only!r}.", param_hint="--only"
        )
    outcomes = zip(about["cases"], errors, strict=True)
    failures = {name: error for name, error in outcomes if error is not None}
    return about | {"passed": not failures, "cases": len(errors), "failures": failures}


def _cases(choice: Choice, quick: bool, only: str, first: int) -> Iterator[Any]:
    """Yield what there is to do, and then each case's error or None, from the `first` on."""
    from gingham import testing  # Deferred, so that other commands start sooner.

    device = trials.opened(choice)
    cases = [case for case in testing.all_cases(quick) if only in case.name]
    runnable = [case for case in cases if case.dtype in device.traits.dtypes]
    yield {
        "device": device.name,
        "description": device.description,
        "cases": [case.name for case in runnable],
        "skipped": len(cases) - len(runnable),
    }
    for outcome in testing.run_cases(device, runnable[first:]):
        yield outcome.error and describe(outcome.error)


def _show_kit(report: dict[str, Any]) -> None:
    for name, error in report["failures"].items():
        output.say(f"FAILED {name}", output.BAD)
        output.say(textwrap.indent("\n".join(error.splitlines()[:3]), "  "))
    passed = report["cases"] - len(report["failures"])
    style = output.GOOD if report["passed"] else output.BAD
    output.say(f"{report['device']} passed {passed} of {report['cases']} cases.", style)
    if report["skipped"]:
        output.say(f"{report['skipped']} more need dtypes that it does not have.")


def _compare_file(
    choice: Choice,
    path: str,
    sample: dict[str, Any],
    tolerance: float | None,
) -> Iterator[Any]:
    """Yield what is about to be done, and at the end the report."""
    device = trials.opened(choice)
    yield f"Loading {path} on {device.name}"
    model, computation, _ = model_files.traced(Path(path), Sample(**sample))
    yield f"Comparing {model.name} on {device.name}"
    yield _compare(model, computation, device, tolerance)


def _compare(
    model: Any, computation: models.Computation, device: Device, tolerance: float | None
) -> dict[str, Any]:
    if tolerance is None:
        tolerance = comparison.tolerance_for(computation.graph)
    found = comparison.compare(computation, device, tolerance)
    first = found.first and {
        "layer": models.layer_of(found.first, model),
        "result": str(found.first.spec),
        "difference": output.finite(found.first_difference),
        "only_when_fused": found.only_when_fused,
    }
    return {
        "model": model.name,
        "device": device.name,
        "inputs": computation.argument_specs,
        "passed": first is None,
        "layers": found.layers,
        "tolerance": tolerance,
        "difference": output.finite(found.difference),
        "first_differing": first,
    }


def _show_comparison(report: dict[str, Any]) -> None:
    output.say(f"{report['model']} on {report['device']}, given {', '.join(report['inputs'])}")
    allowed = f"{report['tolerance']:g} is allowed"
    if (first := report["first_differing"]) is None:
        output.say(f"All {report['layers']} layers agree with the reference.", output.GOOD)
        output.say(f"The largest relative difference is {report['difference']:.2g}; {allowed}.")
        return
    output.say(f"The first layer that differs is {first['layer']!r}.", output.BAD)
    if first["difference"] is None:
        output.say(f"Its result, {first['result']}, has NaN or infinity in other places.")
    else:
        output.say(
            f"Its result, {first['result']}, is off by {first['difference']:.2g}; {allowed}."
        )
    if first["only_when_fused"]:
        output.say("It differs only when it is fused with the layers before it.")
