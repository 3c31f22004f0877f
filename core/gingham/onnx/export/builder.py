"""The protobuf of a model: its names, nodes and weights, and the files that they go to."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeGuard

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from gingham.core import dtypes
from gingham.core.dtypes import DType
from gingham.onnx.elements import ELEMENT_TYPES
from gingham.support.files import replacing

MOST_EMBEDDED_BYTES = 2**31 - 2**26  # A protobuf ends at 2 GB, and the graph needs some of that.
_SMALL_BYTES = 1024  # Shapes and axes must be in the protobuf, where shape inference reads them.
_ALIGNMENT = 2**16  # Runtimes map external data, which on Windows must start at such a multiple.


def stored_dtype(dtype: DType) -> DType:
    """ONNX Runtime has next to no bfloat16 ops on a CPU, so those are written in float32."""
    return "float32" if dtype == "bfloat16" else dtype


def element_type(dtype: DType) -> int:
    return ELEMENT_TYPES[stored_dtype(dtype)]


@dataclass(eq=False)
class Fixed:
    """Values that are known. They go into the file only if a node reads them."""

    array: np.ndarray
    name: str = "constant"


Symbol = str | Fixed


def _is_integer_one(x: Symbol) -> TypeGuard[Fixed]:
    return isinstance(x, Fixed) and x.array.dtype.kind == "i" and x.array.ravel().tolist() == [1]


def integers(values: Sequence[int] | int) -> Fixed:
    return Fixed(np.array(values, "int64"))


class Builder:
    """Makes the nodes of one graph. Its subgraphs share its names and its initializers."""

    def __init__(self, opset: int, outer: Builder | None = None) -> None:
        self.opset, self.prefix = opset, ""
        self.nodes: list[onnx.NodeProto] = []
        self._uses: Counter[str] = outer._uses if outer else Counter()
        self._names: dict[Any, str] = outer._names if outer else {}
        self.arrays: dict[str, np.ndarray] = outer.arrays if outer else {}

    def fresh(self, wanted: str) -> str:
        name = wanted
        while self._uses[name]:
            name = f"{wanted}_{self._uses[wanted]}"
            self._uses[wanted] += 1
        self._uses[name] += 1
        return name

    def name_of(self, symbol: Symbol) -> str:
        if isinstance(symbol, str):
            return symbol
        array = symbol.array
        key = (array.dtype, array.shape, array.tobytes()) if array.size <= 8 else symbol
        if key not in self._names:
            self._names[key] = self.fresh(symbol.name)
            self.arrays[self._names[key]] = array
        return self._names[key]

    def add(self, type_: str, *inputs: Symbol, **attributes: Any) -> str:
        if type_ == "Div" and _is_integer_one(inputs[0]):
            # ONNX Runtime's optimiser turns `1 / x * y` into `y / x`, even for integers.
            minus_one = Fixed(np.negative(inputs[0].array))
            return self.add("Neg", self.add("Div", minus_one, inputs[1]))
        return self.add_several(type_, inputs, 1, **attributes)[0]

    def add_several(
        self, type_: str, inputs: Sequence[Symbol], outputs: int | list[str], **attributes: Any
    ) -> list[str]:
        name = self.fresh(f"{self.prefix}/{type_}" if self.prefix else type_)
        if isinstance(outputs, int):
            outputs = [self.fresh(f"{name}:{index}") for index in range(outputs)]
        sources = list(map(self.name_of, inputs))
        self.nodes.append(helper.make_node(type_, sources, outputs, name, **attributes))
        return outputs

    def initializers(self) -> list[TensorProto]:
        """Return the small tensors whole, and the others as external ones with no place yet."""
        tensors = []
        for name, array in self.arrays.items():
            self.arrays[name] = array = dtypes.convert(array, stored_dtype(array.dtype.name))
            if array.nbytes <= _SMALL_BYTES:
                tensors.append(numpy_helper.from_array(array, name))
            else:
                kind, where = element_type(array.dtype.name), TensorProto.EXTERNAL
                tensors.append(
                    TensorProto(name=name, dims=array.shape, data_type=kind, data_location=where)
                )
        return tensors


def save(model: onnx.ModelProto, arrays: dict[str, np.ndarray], path: Path) -> None:
    """Write the weights into the file if they fit, and else beside it. Each is whole or absent."""
    large = [each for each in model.graph.initializer if each.data_location == TensorProto.EXTERNAL]
    fits = sum(array.nbytes for array in arrays.values()) <= MOST_EMBEDDED_BYTES
    with replacing(path) as draft:
        if fits:
            for tensor in large:
                tensor.ClearField("data_location")
                tensor.raw_data = arrays[tensor.name].tobytes()
        else:
            _write_data(large, arrays, draft.with_name(f"{path.name}.data"))
        draft.write_bytes(model.SerializeToString())


def _write_data(tensors: list[TensorProto], arrays: dict[str, np.ndarray], path: Path) -> None:
    with path.open("wb") as file:
        for tensor in tensors:
            array = np.ascontiguousarray(arrays[tensor.name])
            file.write(bytes(-file.tell() % _ALIGNMENT))
            place = {"location": path.name, "offset": file.tell(), "length": array.nbytes}
            for key, value in place.items():
                tensor.external_data.add(key=key, value=str(value))
            file.write(array.reshape(-1).view("uint8").data)
