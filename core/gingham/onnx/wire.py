"""Take a model's large tensors out of its file before protobuf parses it.

Parsed, each would be copied three times: into the file's bytes, the message, and an array.
"""

from __future__ import annotations

import math
import os
from collections.abc import Callable
from typing import BinaryIO

import numpy as np
from onnx import GraphProto, ModelProto, TensorProto

from gingham.core import dtypes
from gingham.onnx.elements import DTYPES, NARROW_RANGES

_LEAST_BYTES = 2**14  # Of a field that is worth looking into.
_RAW_DATA = TensorProto.RAW_DATA_FIELD_NUMBER
_FIXED_BYTES = {1: 8, 5: 4}  # By wire type. 0 is a varint, and 2 has a length.


def without_weights(file: BinaryIO) -> tuple[bytes, dict[str, np.ndarray]]:
    """Return a model whose large initializers are marked as external, and their arrays."""
    arrays: dict[str, np.ndarray] = {}

    def graph(end: int) -> bytes:
        return _rewritten(file, end, GraphProto.INITIALIZER_FIELD_NUMBER, tensor)

    def tensor(end: int) -> bytes:
        start, found = file.tell(), []

        def take(end: int) -> bytes:
            found.append(np.empty(end - file.tell(), "uint8"))
            if file.readinto(found[-1]) != len(found[-1]):  # type: ignore[attr-defined]
                raise EOFError
            return b""

        proto = TensorProto.FromString(_rewritten(file, end, _RAW_DATA, take))
        dtype = None if proto.data_type in NARROW_RANGES else DTYPES.get(proto.data_type)
        size = dtype and math.prod(proto.dims) * dtypes.itemsize(dtype)
        if not dtype or [len(each) for each in found] != [size] or min(proto.dims, default=0) < 0:
            file.seek(start)
            return file.read(end - start)
        arrays[proto.name] = found[0].view(dtypes.numpy_dtype(dtype)).reshape(tuple(proto.dims))
        proto.ClearField("raw_data")
        proto.data_location = TensorProto.EXTERNAL
        return proto.SerializeToString()

    size = os.fstat(file.fileno()).st_size
    return _rewritten(file, size, ModelProto.GRAPH_FIELD_NUMBER, graph), arrays


def _rewritten(file: BinaryIO, end: int, number: int, rewrite: Callable[[int], bytes]) -> bytes:
    """Copy a message, but pass each large field of one number through `rewrite`."""
    parts = []
    while file.tell() < end:
        tag = _read_varint(file)
        parts.append(_varint(tag))
        if tag & 7 == 0:
            parts.append(_varint(_read_varint(file)))
            continue
        length = _read_varint(file) if tag & 7 == 2 else _FIXED_BYTES.get(tag & 7, end)
        if (stop := file.tell() + length) > end:
            raise EOFError
        body = rewrite(stop) if tag >> 3 == number and length >= _LEAST_BYTES else file.read(length)
        parts += [_varint(len(body)), body] if tag & 7 == 2 else [body]
    return b"".join(parts)


def _read_varint(file: BinaryIO) -> int:
    value = 0
    for shift in range(0, 70, 7):
        if not (byte := file.read(1)):
            break
        value |= (byte[0] & 127) << shift
        if byte[0] < 128:
            return value
    raise EOFError


def _varint(value: int) -> bytes:
    return bytes([value]) if value < 128 else bytes([value & 127 | 128]) + _varint(value >> 7)
