"""AMX's instructions in NumPy, after Intel's manual, so that its kernels run on any processor."""

import ctypes
import functools
import re
import threading

import llvmlite.binding as llvm
import ml_dtypes
import numpy as np

faults = []
"""What the processor would have refused. An exception could not pass through the kernel."""


class Registers(threading.local):
    def __init__(self):
        self.tilerelease()

    def tilerelease(self):
        self.config, self.data = bytes(64), np.zeros((8, 16, 64), "uint8")

    def ldtilecfg(self, address):
        self.tilerelease()
        self.config = config = ctypes.string_at(address, 64)
        assert config[0] == 1 and not any(config[1:16] + config[32:48] + config[56:])
        for rows, width in map(self._shape, range(8)):
            assert rows <= 16 and width <= 64 and bool(rows) == bool(width)

    def sttilecfg(self, address):
        ctypes.memmove(address, self.config, 64)

    def _shape(self, number):
        return self.config[48 + number], int.from_bytes(
            self.config[16 + 2 * number :][:2], "little"
        )

    def _tile(self, number):
        rows, width = self._shape(number & 0xFF)
        assert rows, "the register has no shape"
        return self.data[number & 0xFF, :rows, :width]

    def tilezero(self, number):
        self._tile(number)[:] = 0

    def tileloadd64(self, number, address, stride):
        for index, row in enumerate(self._tile(number)):
            ctypes.memmove(row.ctypes.data, address + index * stride, row.size)

    tileloaddt164 = tileloadd64

    def tilestored64(self, number, address, stride):
        for index, row in enumerate(self._tile(number)):
            ctypes.memmove(address + index * stride, row.ctypes.data, row.size)

    def _multiply(self, numbers, *dtypes):
        sums, left, right = (self._tile(n).view(d) for n, d in zip(numbers, dtypes, strict=True))
        assert len({number & 0xFF for number in numbers}) == 3
        assert len(sums) == len(left) and sums[0].nbytes == right[0].nbytes
        assert left[0].nbytes == 4 * len(right)
        by_depth = right.reshape(len(right), sums.shape[1], -1).transpose(0, 2, 1)
        with np.errstate(all="ignore"):
            terms = left.astype(sums.dtype), by_depth.reshape(left.shape[1], -1).astype(sums.dtype)
            sums += np.einsum("mk,kn->mn", *terms)

    def tdpbf16ps(self, *numbers):
        self._multiply(numbers, "float32", ml_dtypes.bfloat16, ml_dtypes.bfloat16)

    def tdpbssd(self, *numbers):
        self._multiply(numbers, "int32", "int8", "int8")

    def tdpbsud(self, *numbers):
        self._multiply(numbers, "int32", "int8", "uint8")

    def tdpbusd(self, *numbers):
        self._multiply(numbers, "int32", "uint8", "int8")

    def tdpbuud(self, *numbers):
        self._multiply(numbers, "int32", "uint8", "uint8")


registers = Registers()
_INTRINSIC = re.compile(r"@llvm\.x86\.(\w*tile\w+|tdp\w+)")


@functools.cache
def _provide(name, count):
    def call(*arguments):
        try:
            getattr(registers, name)(*arguments)
        except Exception as error:
            faults.append(f"{name}: {error!r}")

    function = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * count)(call)
    llvm.add_symbol(f"model_{name}", ctypes.cast(function, ctypes.c_void_p).value)
    return function


def modelled(source):
    """Return a kernel's source with calls of the model in place of the instructions."""
    for name, types in re.findall(rf"declare void {_INTRINSIC.pattern}\((.*)\)", source):
        _provide(name, len(types.split()))
    return _INTRINSIC.sub(r"@model_\1", source)
