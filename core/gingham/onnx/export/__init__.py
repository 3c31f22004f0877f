"""Write a function of tensors as an ONNX file, whose open axes stay open.

The function is traced (`tracing`) with a number for each open axis that carries its formula
(`core.extents`, `stand_ins`). Where Python asks about such a size (`guards`), the other
answer is traced too (`paths`). Each trace is put in ONNX's terms (`layers`, `lowering`) and
written with the nodes for its formulas (`writer`, `sizes`). Last, `verification` runs the result.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import onnx

from gingham.errors import OnnxError
from gingham.onnx.export.builder import save
from gingham.onnx.export.paths import explore
from gingham.onnx.export.tracing import Tracer
from gingham.onnx.export.verification import verify
from gingham.onnx.export.writer import write_model
from gingham.onnx.structure import Declared
from gingham.onnx.support import NEWEST_OPSET
from gingham.support.collector import collector_paused
from gingham.tensor import State

DEFAULT_OPSET = 23  # The first with Attention and RMSNormalization.
OLDEST_OPSET = 13  # Before it, Softmax means something else, and axes are attributes.


@collector_paused()
def export(
    function: Callable[..., Mapping[str, Any]],
    inputs: Sequence[Declared],
    path: Path,
    opset: int | None = None,
    variable_names: Mapping[State, str] | None = None,
) -> None:
    """`function` takes a tensor for each of `inputs`, and returns its outputs by name."""
    opset = DEFAULT_OPSET if opset is None else opset
    newest = min(NEWEST_OPSET, onnx.defs.onnx_opset_version())
    if not (isinstance(opset, int) and OLDEST_OPSET <= opset <= newest):
        raise OnnxError(f"opset_version must be from {OLDEST_OPSET} to {newest}, not {opset!r}.")
    tracer = Tracer(function, inputs, variable_names or {})
    model, arrays = write_model(explore(tracer, opset), tracer, opset, path.stem)
    verify(model, arrays, tracer)
    save(model, arrays, path)
