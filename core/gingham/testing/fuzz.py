"""Compare a device with the references on random graphs, and shrink any that fails.

Run it as `python -m gingham.testing.fuzz --device llvm_cpu --seconds 60 --seed 0`.
"""

from __future__ import annotations

import faulthandler
import itertools
import time
from collections.abc import Iterator, Sequence
from typing import Annotated

import numpy as np
import typer

from gingham.core.devices import Device, Roles, current_device, find_device
from gingham.core.ops import Graph, Node
from gingham.core.ops.graph import ancestors, substitute
from gingham.core.ops.node import parameter
from gingham.errors import DeviceError
from gingham.testing.generator import random_trial, with_hostile_data
from gingham.testing.listing import listing
from gingham.testing.trial import Mismatch, Trial

_MOST_SHRINKING_TRIES = 150  # Each compiles, so this is some tens of seconds.


def check_seed(device: Device, seed: int, hostile: bool = False) -> None:
    """Run one random graph. If it fails, raise with the smallest part of it that fails alike."""
    trial = random_trial(seed, device.traits.dtypes)
    trial = with_hostile_data(trial, seed) if hostile else trial
    if (error := _failure(device, trial)) is not None:
        trial, error = _shrink(device, trial, error)
        raise Mismatch(
            f"Seed {seed} fails on {device.name}, with {trial.roles}:\n{listing(trial.graph)}\n"
            f"{type(error).__name__}: {str(error).partition(chr(10))[0]}"
        ) from error


def _failure(device: Device, trial: Trial) -> Exception | None:
    try:
        trial.check(device)
    except Exception as error:
        return error
    return None


def _shrink(device: Device, trial: Trial, error: Exception) -> tuple[Trial, Exception]:
    candidates = _smaller(trial)
    for _ in range(_MOST_SHRINKING_TRIES):
        if (candidate := next(candidates, None)) is None:
            break
        found = _failure(device, candidate)
        if found is not None and type(found) is type(error):
            trial, error, candidates = candidate, found, _smaller(candidate)
    return trial, error


def _smaller(trial: Trial) -> Iterator[Trial]:
    """Yield simpler trials, the boldest first."""
    graph = trial.graph
    values = dict(zip(graph.inputs, trial.arrays, strict=True))
    _, fixed, updated = trial.roles.split(graph.inputs)
    count = len(graph.outputs) - len(updated)
    results, updates = graph.outputs[:count], dict(zip(updated, graph.outputs[count:], strict=True))
    inner = [node for node in graph.nodes if node.inputs and not node.has_several_results]

    def rebuilt(results: Sequence[Node], fixed: Sequence[Node], updates: dict[Node, Node]) -> Trial:
        outputs = [*results, *updates.values()]
        needed = [node for node in ancestors(outputs) if node in values and node not in updates]
        kept = [node for node in needed if node in fixed]
        inputs = [*[node for node in needed if node not in fixed], *kept, *updates]
        arrays = [values[node] for node in inputs]
        return Trial(Graph(inputs, outputs), arrays, Roles(len(kept), len(updates)))

    if fixed or updates:
        yield rebuilt(graph.outputs, [], {})
    for index in range(count if len(graph.outputs) > 1 else 0):
        yield rebuilt(results[:index] + results[index + 1 :], fixed, updates)
    for dropped in updates if len(graph.outputs) > 1 else ():
        yield rebuilt(results, fixed, {k: v for k, v in updates.items() if k is not dropped})
    for node in inner:
        if node not in graph.outputs:
            yield rebuilt([node], fixed, {})
    computed = Graph(graph.inputs, inner).evaluate(trial.arrays)
    for node, value in reversed(list(zip(inner, computed, strict=True))):
        given = parameter(node.spec)
        values[given] = np.array(value, order="C")
        outputs = substitute(graph.outputs, {node: given} | {each: each for each in graph.inputs})
        yield rebuilt(outputs[:count], fixed, dict(zip(updates, outputs[count:], strict=True)))


def main(
    device: Annotated[str | None, typer.Option(help="By default, the current device.")] = None,
    seconds: Annotated[float, typer.Option(help="How long to go on. 0 runs one graph.")] = 60,
    seed: Annotated[int, typer.Option(help="The first graph's seed.")] = 0,
    failures: Annotated[int, typer.Option(min=1, help="Stop after this many.")] = 1,
    hostile: Annotated[bool, typer.Option(help="Add zeros, outliers, NaN and infinities.")] = False,
    verbose: Annotated[bool, typer.Option(help="Print each seed first, to find a crash.")] = False,
) -> None:
    """Compare a device with the NumPy references on random graphs."""
    try:
        chosen = find_device(device, "The option") if device else current_device()
    except DeviceError as error:
        raise typer.BadParameter(str(error), param_hint="--device") from error
    end, failed = time.monotonic() + seconds, []
    for current in itertools.count(seed):
        if verbose:
            typer.echo(f"Seed {current}")
        try:
            check_seed(chosen, current, hostile)
        except Mismatch as error:
            typer.echo(f"{error}\n")
            failed.append(current)
        if len(failed) == failures or time.monotonic() >= end:
            break
    typer.echo(f"Ran seeds {seed} to {current} on {chosen.name}. Failed: {failed or 'none'}.")
    raise typer.Exit(1 if failed else 0)


if __name__ == "__main__":
    faulthandler.enable()
    typer.run(main)
