"""`model.export`: ONNX is written here, and every other format needs another framework's graph."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from keras.src import tree
from keras.src.backend.common import standardize_dtype
from keras.src.export.export_utils import get_input_signature
from keras.src.export.saved_model_export_archive import BaseSavedModelExportArchive
from keras.src.utils import io_utils

from gingham.core import dtypes
from gingham.errors import OnnxError
from gingham.tensor import Tensor
from gingham.tensor.context import context
from gingham.transforms import vmap
from keras_gingham.src import patches
from keras_gingham.src.internals import inside

_BACKEND_FOR_FORMAT = {
    "tf_saved_model": "tensorflow",
    "xla_saved_model": "jax",
    "openvino": "openvino",
    "litert": "tensorflow",
    "torch": "torch",
}


class SavedModelExportArchive(BaseSavedModelExportArchive):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        raise _refusal("tf_saved_model")


def _refusal(format: str) -> NotImplementedError:
    return NotImplementedError(
        f"The gingham backend cannot export the format {format!r}. It exports ONNX: "
        f"model.export('model.onnx', format='onnx'). For {format!r}, call "
        "model.save('model.keras'), then load that file and export it in a program that runs "
        f"with KERAS_BACKEND={_BACKEND_FOR_FORMAT[format]}."
    )


def export(
    model: Any,
    filepath: str | os.PathLike[str],
    verbose: bool | None = None,
    input_signature: Any = None,
    opset_version: int | None = None,
    **options_of_other_backends: Any,
) -> None:
    from gingham.onnx import export as exporting  # Deferred: the onnx package is an extra.
    from gingham.onnx.structure import Declared

    signature = get_input_signature(model) if input_signature is None else input_signature
    signature = list(signature) if isinstance(signature, list | tuple) else [signature]
    if len(signature) > 1 and len(getattr(model, "inputs", None) or ()) == len(signature):
        signature = [signature]  # A functional model takes its several inputs as one argument.
    specs = {path: spec for path, spec in tree.flatten_with_path(signature) if spec is not None}
    names = [
        getattr(spec, "name", None) or (path[-1] if isinstance(path[-1], str) else f"input_{index}")
        for index, (path, spec) in enumerate(specs.items())
    ]
    inputs = [
        Declared(n, *_dtype_and_shape(n, spec))
        for n, spec in zip(names, specs.values(), strict=True)
    ]
    training = {"training": False} if inside(model).call_has_training_arg else {}

    def forward(*tensors: Any) -> Mapping[str, Any]:
        given = iter(tensors)
        leaves = [spec if spec is None else next(given) for spec in tree.flatten(signature)]
        return _by_name(model, model(*tree.pack_sequence_as(signature, leaves), **training))

    states = {variable.__gingham_state__(): variable.path for variable in model.variables}
    exporting.export(forward, inputs, Path(filepath), opset_version, states)
    if verbose is None or verbose:
        io_utils.print_msg(f"Saved artifact at '{filepath}'.")


def _dtype_and_shape(name: str, spec: Any) -> tuple[str, tuple[int | None, ...]]:
    """As in Keras, a spec is taken at its word, and a tensor's first axis is left open."""
    if getattr(spec, "shape", None) is None or getattr(spec, "dtype", None) is None:
        raise OnnxError(
            f"input_signature needs a shape and a dtype for the input {name!r}, as in "
            f"keras.InputSpec(shape=(None, 28, 28), dtype='float32'), but has {spec!r}."
        )
    if (dtype := standardize_dtype(spec.dtype)) not in dtypes.ALL:
        raise OnnxError(
            f"The input {name!r} is of dtype {dtype}, which gingham cannot export. Export the "
            "part of the model that follows its lookups, and give that numbers."
        )
    shape = tuple(spec.shape)
    return dtype, shape if type(spec).__name__.endswith("Spec") or not shape else (None, *shape[1:])


def _by_name(model: Any, outputs: Any) -> dict[str, Any]:
    """Name outputs by their keys, by the layers that give them, or by their positions."""
    found = [(path, value) for path, value in tree.flatten_with_path(outputs) if value is not None]
    names = list(getattr(model, "output_names", None) or ())
    if any(isinstance(key, str) for path, _ in found for key in path):
        names = ["_".join(map(str, path)) for path, _ in found]
    if len(set(names)) != len(found):
        names = [f"output_{index}" for index in range(len(found))]
    return {name: value for name, (_, value) in zip(names, found, strict=True)}


def _with_onnx(original: Callable[..., None]) -> Callable[..., None]:
    """Return `Model.export` for this backend. Keras still refuses a format it does not know."""

    @functools.wraps(original)
    def by_format(
        self: Any, filepath: Any, format: str = "tf_saved_model", *args: Any, **kwargs: Any
    ) -> None:
        if format in _BACKEND_FOR_FORMAT:
            raise _refusal(format)
        if format == "onnx":
            return export(self, filepath, *args, **kwargs)
        return original(self, filepath, format, *args, **kwargs)

    return by_format


def _over_time(layer: Any, inputs: Tensor, training: Any = None, mask: Any = None) -> Tensor:
    """`TimeDistributed.call`, as Keras has it for a length that is not known."""
    inner = layer.layer
    keywords = {"training": training} if inside(inner).call_has_training_arg else {}
    masks = {"mask": mask} if inside(inner).call_has_mask_arg and mask is not None else {}
    steps = tree.map_structure(lambda x: x.swapaxes(0, 1), (inputs, masks))
    return vmap(lambda x, own: inner.call(x, **own, **keywords))(*steps).swapaxes(0, 1)


def _distributing(stock: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
    return (_over_time if context.has_open_extents else stock)(*args, **kwargs)


patches.EXPORT.replace(_with_onnx)  # Keras imports this module after its models.
patches.TIME_DISTRIBUTED.wrap(_distributing)
