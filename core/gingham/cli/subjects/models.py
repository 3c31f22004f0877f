"""A user's saved model, with inputs for it, as a graph."""

from __future__ import annotations

import importlib
import os
import sys
import zipfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer

import gingham
from gingham.core import dtypes
from gingham.core.devices import Device, Roles, compile_on, current_device, find_device
from gingham.core.devices.discovery import describe
from gingham.core.feeds import to_array
from gingham.core.ops import Graph, Node, Spec
from gingham.core.ops.pruning import prune
from gingham.errors import GinghamError
from gingham.support.launch import KERAS_ENVIRONMENT
from gingham.transforms.jit import Traced

OPEN_EXTENT = 64  # For an axis of any length. It survives the five halvings of an image network.
_LONGEST_AXIS = 2**24

InputOption = Annotated[
    list[Path] | None,
    typer.Option(
        "--input",
        exists=True,
        dir_okay=False,
        metavar="FILE.npy",
        help="A batch to use instead of random values. Give one for each of the model's inputs.",
    ),
]
ImportOption = Annotated[
    list[str] | None,
    typer.Option(
        "--import", metavar="MODULE", help="A module or .py file that registers custom layers."
    ),
]
AxisOption = Annotated[
    list[str] | None,
    typer.Option(
        "--axis",
        metavar="[NAME=]N",
        help=f"The extent of an open axis, or of all. It is {OPEN_EXTENT} by default.",
    ),
]
BatchSizeOption = Annotated[int, typer.Option(min=1, max=2**20, help="Rows in a batch.")]


class ModelError(GinghamError):
    """A model could not be loaded, or could not be run on its inputs."""


@dataclass(frozen=True)
class Sample:
    """What a model is to be run on, and the modules that it needs, as plain data."""

    files: Sequence[str]
    batch_size: int
    extents: dict[str, int]  # By the axis's name, and under "" for all the others.
    modules: Sequence[str]
    longer: int = 0  # Added to each open axis but the batch's.

    @classmethod
    def of(
        cls,
        files: Sequence[Path] | None,
        batch_size: int,
        axes: Sequence[str] | None,
        modules: Sequence[str] | None,
    ) -> Sample:
        extents = {}
        for text in axes or ():
            name, _, number = map(str.strip, text.rpartition("="))
            if not number.isdecimal() or int(number) > _LONGEST_AXIS:
                message = f"{text!r} is not N or NAME=N, with N from 0 to {_LONGEST_AXIS:,}."
                raise typer.BadParameter(message, param_hint="--axis")
            extents[name] = int(number)
        if files and extents:
            raise typer.BadParameter("--input has its own extents.", param_hint="--axis")
        return cls([*map(str, files or ())], batch_size, extents, modules or [])

    def shapes(self, declared: Mapping[str, Sequence[int | str | None]]) -> list[list[int]]:
        """An axis goes by the name that the model gives it, or as in `image_axis1`."""
        known: dict[str, None] = {}
        shapes: list[list[int]] = []
        for owner, shape in declared.items():
            shapes.append(extents := [])
            for axis, extent in enumerate(shape):
                if not isinstance(extent, int):
                    names = [f"{owner}_axis{axis}", *([extent] if extent else [])]
                    known[names[-1]] = None
                    given = [self.extents[name] for name in names if name in self.extents]
                    usual = self.extents.get("", OPEN_EXTENT) if axis else self.batch_size
                    extent = (given[0] if given else usual) + self.longer * bool(axis)
                    known.update(dict.fromkeys(self.extents.keys() & names))
                extents.append(extent)
        if unknown := [name for name in self.extents if name and name not in known]:
            listed = ", ".join(known) or "none"
            raise ModelError(f"No open axis is named {unknown[0]!r}. The model has: {listed}.")
        return shapes


def chosen_device(name: str | None) -> Device:
    """Return the device that --device names, or the usual one, and run everything on it."""
    device = current_device() if name is None else find_device(name, "--device")
    gingham.use(device)
    return device


def import_keras() -> Any:
    os.environ.update(KERAS_ENVIRONMENT)
    return importlib.import_module("keras")


@dataclass(frozen=True)
class Computation:
    """A traced function with a value for each input of its graph."""

    graph: Graph
    roles: Roles
    arrays: list[np.ndarray]
    given: int | None = None  # How many arguments are the user's, if stages pass others on.

    @classmethod
    def of(cls, traced: Traced, arguments: Sequence[np.ndarray]) -> Computation:
        held = [storage.array() for storage in traced.constants]
        held += [state.numpy() for state in (*traced.reads, *traced.writes)]
        return cls(prune(traced.graph), traced.roles, [*arguments, *held])

    @property
    def argument_specs(self) -> list[str]:
        return [str(node.spec) for node in self.roles.split(self.graph.inputs)[0][: self.given]]

    def values_of(self, nodes: Sequence[Node], device: Device) -> list[np.ndarray]:
        """Compute any of the graph's nodes on a device, updating nothing."""
        roles = Roles(fixed=self.roles.fixed + self.roles.updated)
        executable = compile_on(device, Graph(self.graph.inputs, nodes), roles)
        arguments, fixed, _ = roles.split([device.upload(array) for array in self.arrays])
        results = executable.bind(executable.prepare(fixed), [])(arguments)
        return [device.download(each, n.spec) for each, n in zip(results, nodes, strict=True)]


def load(path: Path, modules: Sequence[str], to_train: bool = False) -> Any:
    """With `to_train`, the model has the loss, metrics and optimizer that it was saved with."""
    if path.suffix == ".keras" and not zipfile.is_zipfile(path):
        raise ModelError(f"{path} is not a Keras model: a .keras file is a whole zip archive.")
    keras = import_keras()
    for module in modules:
        _import(module)
    try:
        return keras.saving.load_model(path, compile=to_train)
    except Exception as error:
        cause: BaseException = error
        while (deeper := cause.__cause__ or cause.__context__) is not None:
            cause = deeper  # Keras wraps the cause in the whole of the model's configuration.
        reason = str(cause).partition(" Full object config")[0]
        hint = " Name the file that defines it with --import." if "locate" in reason else ""
        raise ModelError(f"Could not load {path}: {reason}{hint}") from error


def _import(module: str) -> None:
    path = Path(module)
    folder, name = (path.parent, path.stem) if path.suffix == ".py" else (Path(), module)
    sys.path.insert(0, str(folder.resolve()))
    try:
        importlib.import_module(name)
    except Exception as error:
        raise ModelError(f"Could not import {module}: {describe(error)}") from error


def inputs_for(model: Any, sample: Sample) -> Any:
    """Return a batch for a model, nested as the model takes it."""
    keras = import_keras()
    declared, files = _declared_inputs(model), list(map(Path, sample.files))
    if declared is None:
        if not files:
            raise ModelError(f"The model {model.name!r} states no inputs. Give them with --input.")
        arrays = [read_array(file, None) for file in files]
        return arrays[0] if len(arrays) == 1 else arrays
    leaves = keras.tree.flatten(declared)
    if not files:
        from keras_gingham.src.internals import inside  # Keras is loaded by now.

        layers = inside(model).flatten_layers()
        tables = [each.input_dim for each in layers if isinstance(each, keras.layers.Embedding)]
        random = np.random.default_rng(0)
        shapes = sample.shapes({leaf.name: (None, *leaf.shape[1:]) for leaf in leaves})
        pairs = zip(leaves, shapes, strict=True)
        arrays = [_invented(*pair, min(tables, default=0), random) for pair in pairs]
    elif len(files) == len(leaves):
        is_typed = hasattr(model, "inputs")  # A subclassed model saves its shapes alone.
        dtypes_ = [leaf.dtype if is_typed else None for leaf in leaves]
        arrays = list(map(read_array, files, dtypes_))
    else:
        names = ", ".join(leaf.name for leaf in leaves)
        raise ModelError(f"Give one --input for each of: {names}. There are {len(files)}.")
    return keras.tree.pack_sequence_as(declared, arrays)


def _declared_inputs(model: Any) -> Any:
    keras = import_keras()
    if getattr(model, "inputs", None):
        return model.inputs[0] if isinstance(model, keras.Sequential) else model.input
    shapes = (model.get_build_config() or {}).get("input_shape")
    return shapes and keras.tree.map_shape_structure(keras.KerasTensor, shapes)


def _invented(leaf: Any, shape: list[int], vocabulary: int, random: np.random.Generator) -> Any:
    if leaf.dtype == "string":
        raise ModelError(f"The input {leaf.name!r} is text. Save the model without its lookups.")
    # Keras takes ids as floats too. Values below 1 are a valid id, and a sane pixel.
    is_float = dtypes.is_float(leaf.dtype)
    values = random.random(shape) if is_float else random.integers(0, vocabulary or 2, shape)
    return values.astype(dtypes.numpy_dtype(leaf.dtype))


def read_array(path: Path, dtype: str | None) -> np.ndarray:
    try:
        with path.open("rb") as file:
            array = np.lib.format.read_array(file)
    except ValueError as error:
        raise ModelError(f"{path} is not an array saved with numpy.save: {error}") from error
    return to_array(array, dtype, str(path))


def traced(function: Any, x: Any, model: Any) -> Computation:
    """Trace a function of one batch."""
    arrays = import_keras().tree.flatten(x)
    pack = import_keras().tree.pack_sequence_as
    try:
        compiled = gingham.jit(lambda *leaves: function(pack(x, leaves))).compiled_for(*arrays)
    except Exception as error:
        specs = ", ".join(str(Spec(array.shape, array.dtype.name)) for array in arrays)
        raise ModelError(f"The model {model.name!r} cannot run on {specs}: {error}") from error
    return Computation.of(compiled.traced, arrays)


def forward(model: Any, x: Any) -> Computation:
    return traced(model.predict_step, (x,), model)


def layer_of(node: Node, model: Any) -> str:
    """Return the path of a node's layer within the model."""
    return node.origin.removeprefix(f"{model.name}/") or model.name
