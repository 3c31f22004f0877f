"""From a file to a `Body`: the protobuf, its tensors, and the data files beside it."""

from __future__ import annotations

import contextlib
import graphlib
import math
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from onnx import AttributeProto, TensorProto, helper, numpy_helper

from gingham.core import dtypes
from gingham.core.dtypes import DType
from gingham.errors import LimitError, OnnxError
from gingham.onnx.elements import DTYPES, NARROW_RANGES, constant
from gingham.onnx.inlining import Function, Reference, inlined
from gingham.onnx.limits import TooLarge, require_table
from gingham.onnx.phases import with_true_phases
from gingham.onnx.preparing import prepared
from gingham.onnx.repeats import without_repeats
from gingham.onnx.structure import Body, Call, Declared, needed_for
from gingham.onnx.wire import without_weights
from gingham.tensor import Tensor

_TYPE_ATTRIBUTES = ("to", "dtype", "output_dtype", "output_datatype")
_STANDARD_DOMAINS = ("", "ai.onnx")
_MOST_SHARED = 8  # Elements.


def read_file(path: Path) -> tuple[onnx.ModelProto, dict[str, np.ndarray]]:
    """Return a model, and the arrays of those of its tensors that it no longer holds."""
    try:
        if path.is_file():
            with contextlib.suppress(EOFError, DecodeError, OnnxError), path.open("rb") as file:
                data, arrays = without_weights(file)
                return parse(data, str(path)), arrays
        return parse(path.read_bytes(), str(path)), {}  # It is a pipe, or this says what is wrong.
    except OSError as error:
        raise OnnxError(f"Could not read {path}: {error.strerror}.") from error


def parse(data: bytes, name: str) -> onnx.ModelProto:
    """`name` is what errors call the model."""
    if data.startswith(b"version https://git-lfs"):
        raise OnnxError(f"{name} is a Git LFS pointer, not the model. Run `git lfs pull`.")
    fault = f"{name} is truncated, or is not an ONNX model ({len(data):,} bytes)"
    try:
        model = onnx.load_model_from_string(data)
    except DecodeError:
        raise OnnxError(f"{fault}. Download or export it again.") from None
    if not (model.graph.output and model.opset_import):
        raise OnnxError(f"{fault}: it lacks a graph or an opset. Download or export it again.")
    return model


def opsets_of(imports: Iterable[onnx.OperatorSetIdProto]) -> dict[str, int]:
    return {"" if i.domain in _STANDARD_DOMAINS else i.domain: i.version for i in imports}


class Reader:
    """Reads graphs. What has a type that no tensor can have is noted in `unsupported_types`."""

    def __init__(
        self, opsets: Mapping[str, int], path: Path | None, data: dict[str, np.ndarray]
    ) -> None:
        self._opsets, self._path, self._data = opsets, path, data
        self._names: dict[str, str] = {}
        self._tensors: dict[bytes, Tensor] = {}
        self.unsupported_types: list[tuple[str, str]] = []
        """Pairs of a type's name and the place that has it."""

    @classmethod
    def read(
        cls, model: onnx.ModelProto, path: Path | None, data: dict[str, np.ndarray]
    ) -> tuple[Body, list[tuple[str, str]]]:
        """`data` holds external tensors that are already in memory."""
        reader = cls(opsets_of(model.opset_import), path, data)
        body = reader.body(model.graph)
        defined = {_op_name(f.domain, f.name, f.overload): f for f in model.functions}
        functions: dict[str, Function] = {}
        pending = [body]
        while pending:
            for op in {call.op for call in pending.pop().walk()}.intersection(defined):
                functions[op] = reader.function(defined.pop(op))
                pending.append(functions[op].body)
                pending += [x for x in functions[op].defaults.values() if isinstance(x, Body)]
        body = prepared(without_repeats(with_true_phases(inlined(body, functions))), {})
        if body.captured:
            names = ", ".join(map(repr, body.captured))
            raise OnnxError(f"The graph is broken: nothing in it gives {names}.")
        return body, reader.unsupported_types

    def body(self, graph: onnx.GraphProto) -> Body:
        outputs = tuple(self._declared(each, "output") for each in graph.output)
        calls = self.calls(graph.node, [each.name for each in outputs])
        inputs = tuple(self._declared(each, "input") for each in graph.input)
        users = {name: call for call in reversed(calls) for name in call.reads}
        stored = [(each.name, each) for each in graph.initializer]
        stored += [(each.values.name, each) for each in graph.sparse_initializer]
        constants = {}
        for name, proto in stored:
            place = f"the tensor {name!r}" + (f" of {users[name]}" if name in users else "")
            constants[name] = constant(self._array(proto, place))
        narrow = {each.name: each.narrow for each in inputs if each.narrow}
        narrow |= {x.name: x.data_type for x in graph.initializer if x.data_type in NARROW_RANGES}
        return Body(inputs, outputs, constants, calls, narrow)

    def function(self, proto: onnx.FunctionProto) -> Function:
        reader = Reader({**self._opsets, **opsets_of(proto.opset_import)}, self._path, self._data)
        reader.unsupported_types = self.unsupported_types
        inputs, outputs = (
            tuple([Declared(name, None, None) for name in side])
            for side in (proto.input, proto.output)
        )
        body, place = Body(inputs, outputs, {}, reader.calls(proto.node, proto.output)), proto.name
        defaults = {each.name: reader.attribute(each, place) for each in proto.attribute_proto}
        return Function(body, defaults)

    def calls(self, nodes: Iterable[onnx.NodeProto], outputs: Sequence[str]) -> tuple[Call, ...]:
        """Return the calls that `outputs` need, in an order in which they can run."""
        return needed_for(outputs, _in_order([self._call(node) for node in nodes]))

    def _call(self, node: onnx.NodeProto) -> Call:
        domain = "" if node.domain in _STANDARD_DOMAINS else node.domain
        op = _op_name(domain, node.op_type, node.overload)
        name = node.name or next(filter(None, node.output), op)
        inputs, outputs = (*map(self._name, node.input),), (*map(self._name, node.output),)
        call = Call(self._name(op), name, self._opsets.get(domain, 0), inputs, outputs, {})
        for attribute in node.attribute:
            call.attributes[self._name(attribute.name)] = self.attribute(attribute, str(call))
        return call

    def attribute(self, attribute: AttributeProto, place: str) -> Any:
        if attribute.ref_attr_name:
            return Reference(attribute.ref_attr_name)
        value = helper.get_attribute_value(attribute)
        match attribute.type:
            case AttributeProto.GRAPH:
                return self.body(value)
            case AttributeProto.TENSOR | AttributeProto.SPARSE_TENSOR:
                return self._tensor(attribute, place)
            case AttributeProto.STRING:
                return value.decode(errors="replace")
            case AttributeProto.STRINGS:
                return [each.decode(errors="replace") for each in value]
            case AttributeProto.TYPE_PROTO:
                return None  # Only an empty optional has one, and nothing depends on it.
            case AttributeProto.INT if attribute.name in _TYPE_ATTRIBUTES and value:
                self._dtype(value, place)
        return value

    def _name(self, name: str) -> str:
        return self._names.setdefault(name, name)

    def _tensor(self, attribute: AttributeProto, place: str) -> Tensor:
        """Exporters write the same few axes and shapes thousands of times. Each is read once."""
        is_shared = attribute.t.data_type in DTYPES and math.prod(attribute.t.dims) <= _MOST_SHARED
        key = attribute.SerializeToString() if is_shared else b""
        if (tensor := self._tensors.get(key)) is None:
            tensor = constant(self._array(helper.get_attribute_value(attribute), place))
            vars(tensor)["narrow"] = _narrow(attribute.t.data_type)
            if is_shared:
                self._tensors[key] = tensor
        return tensor

    def _dtype(self, number: int, place: str) -> DType | None:
        if number and number not in DTYPES:
            known = number in TensorProto.DataType.values()
            name = TensorProto.DataType.Name(number).lower() if known else f"number {number}"
            self.unsupported_types.append((name, place))
        return DTYPES.get(number)

    def _declared(self, info: onnx.ValueInfoProto, role: str) -> Declared:
        place, held = f"the {role} {info.name!r}", info.type
        if is_optional := held.HasField("optional_type"):
            held = held.optional_type.elem_type
        if is_sequence := held.HasField("sequence_type"):
            held = held.sequence_type.elem_type
        if (form := held.WhichOneof("value")) not in (None, "tensor_type"):
            self.unsupported_types.append((form.removesuffix("_type"), place))
        tensor = held.tensor_type
        extents = [
            each.dim_value
            if each.HasField("dim_value") and each.dim_value >= 0
            else each.dim_param or None
            for each in tensor.shape.dim
        ]
        shape = tuple(extents) if tensor.HasField("shape") else None
        dtype = self._dtype(tensor.elem_type, place)
        kind: Any = "sequence" if is_sequence else "tensor"
        return Declared(info.name, dtype, shape, kind, is_optional, _narrow(tensor.elem_type))

    def _array(self, proto: TensorProto | onnx.SparseTensorProto, place: str) -> np.ndarray:
        if isinstance(proto, onnx.SparseTensorProto):
            values, indices = self._array(proto.values, place), self._array(proto.indices, place)
            try:
                require_table(proto.dims, values.size)
            except LimitError as error:
                raise TooLarge(f"In {place}, which is sparse: {error}") from None
            dense = np.zeros(tuple(proto.dims), values.dtype)
            flat = indices if indices.ndim == 1 else np.ravel_multi_index(indices.T, dense.shape)
            dense.flat[flat] = values
            return dense
        if (dtype := self._dtype(proto.data_type, place)) is None:
            return np.zeros(0, bool)  # The model is refused, once all such have been found.
        if proto.data_location == TensorProto.EXTERNAL:
            held = self._data.get(proto.name)
            return self._external(proto, dtype, place) if held is None else held
        try:
            return np.require(numpy_helper.to_array(proto), dtypes.numpy_dtype(dtype), "A")
        except ValueError as error:
            raise OnnxError(f"The data of {place} does not fill its shape: {error}.") from None

    def _external(self, proto: TensorProto, dtype: DType, place: str) -> np.ndarray:
        entries = {entry.key: entry.value for entry in proto.external_data}
        file = self._data_file(entries.get("location", ""), place)
        count, offset = math.prod(proto.dims), entries.get("offset", "0")
        size = count * dtypes.itemsize(dtype)
        if limits := NARROW_RANGES.get(proto.data_type):
            size = -(-count * (limits[1] - limits[0]).bit_length() // 8)
        if not offset.isdecimal() or entries.get("length", "0") not in ("0", str(size)):
            raise OnnxError(f"The offset or the length that the model gives for {place} is wrong.")
        if (found := file.stat().st_size) < (end := int(offset) + size):
            raise OnnxError(
                f"The external data file {file} is truncated: it has {found:,} bytes, and {place} "
                f"ends at {end:,}. Download or export it again."
            )
        if limits:
            packed = np.fromfile(file, "uint8", size, offset=int(offset)).tobytes()
            whole = TensorProto(dims=proto.dims, data_type=proto.data_type, raw_data=packed)
            return self._array(whole, place)
        return np.fromfile(file, dtypes.numpy_dtype(dtype), count, offset=int(offset)).reshape(
            tuple(proto.dims)
        )

    def _data_file(self, location: str, place: str) -> Path:
        if self._path is None:
            raise OnnxError(
                f"The data of {place} is in the external file {location!r}. Load the model by its "
                "path, so that the file can be found."
            )
        file = self._path.parent / location
        # A model hub's cache makes links of both files, into one other folder.
        folders = (self._path.parent.resolve(), self._path.resolve().parent)
        if Path(location).is_absolute() or not any(map(file.resolve().is_relative_to, folders)):
            raise OnnxError(
                f"The external data of {place}, {location!r}, is outside the model's folder, so it "
                "is not read. Save the model with its data beside it."
            )
        if not file.is_file():
            raise OnnxError(
                f"The external data file {file}, which holds {place}, is missing. Copy or download "
                "it together with the model."
            )
        return file


def _narrow(element_type: int) -> int:
    return element_type if element_type in NARROW_RANGES else 0


def _op_name(domain: str, name: str, overload: str) -> str:
    name = name if domain in _STANDARD_DOMAINS else f"{domain}.{name}"
    return f"{name}:{overload}" if overload else name


def _in_order(calls: list[Call]) -> list[Call]:
    """The standard asks for sorted nodes, but ONNX Runtime does not, so some writers skip it."""
    makers = {name: index for index, call in enumerate(calls) for name in call.outputs}
    needs = {i: [makers[n] for n in call.reads if n in makers] for i, call in enumerate(calls)}
    if all(maker < index for index, each in needs.items() for maker in each):
        return calls
    try:
        return [calls[index] for index in graphlib.TopologicalSorter(needs).static_order()]
    except graphlib.CycleError as error:
        raise OnnxError(f"The graph is broken: {calls[error.args[1][0]]} needs itself.") from None
