"""What ops mean where hardware leaves them undefined, written once for any code generator."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from gingham.core import dtypes
from gingham.core.dtypes import DType


@dataclass(frozen=True)
class SafeArithmetic:
    """It is given a generator's plain instructions, for values with a dtype and operators."""

    select: Callable[[Any, Any, Any], Any]
    bitcast: Callable[[Any, DType], Any]
    convert: Callable[[Any, DType], Any]  # Integers wrap. A float out of range gives anything.
    divide: Callable[[Any, Any], Any]  # Integers, toward zero. It may trap.
    is_nan: Callable[[Any], Any]

    def _unsigned(self, x: Any) -> Any:
        return self.bitcast(x, f"uint{8 * dtypes.itemsize(x.dtype)}")

    def _divisor(self, y: Any) -> Any:
        """Dividing by 0 may trap, as may dividing the lowest integer by -1, even if unused."""
        traps = y.equals(0) | y.equals(-1) if y.dtype in dtypes.SIGNED else y.equals(0)
        return self.select(traps, 1, y)

    def negated(self, x: Any) -> Any:
        return self.bitcast(0 - self._unsigned(x), x.dtype)

    def quotient(self, x: Any, y: Any) -> Any:
        result = self.divide(x, self._divisor(y))
        if x.dtype in dtypes.SIGNED:
            result = self.select(y.equals(-1), self.negated(x), result)
        return self.select(y.equals(0), 0, result)

    def remainder(self, x: Any, y: Any) -> Any:
        divisor = self._divisor(y)
        return x - self.divide(x, divisor) * divisor

    def shifted(self, x: Any, count: Any, to_left: bool) -> Any:
        width, count = 8 * dtypes.itemsize(x.dtype), self._unsigned(count)
        is_within = count < width
        limited = self.select(is_within, count, width - 1)
        if x.dtype in dtypes.SIGNED and not to_left:
            return x >> self.bitcast(limited, x.dtype)
        moved = self._unsigned(x) << limited if to_left else x >> limited
        return self.select(is_within, self.bitcast(moved, x.dtype), 0)

    def cast(self, x: Any, dtype: DType) -> Any:
        """A float saturates as it becomes an integer, and NaN becomes 0."""
        converted, select = self.convert(x, dtype), self.select
        if not (dtypes.is_float(x.dtype) and dtypes.is_integer(dtype)):
            return converted
        low, high = dtypes.lowest(dtype), dtypes.highest(dtype)
        return select(self.is_nan(x), 0, select(x >= high, high, select(x <= low, low, converted)))

    def round_bfloat16(self, x: Any) -> Any:
        """Return the nearest bfloat16, as a float32. A tie goes to the even one."""
        bits = self._unsigned(x)
        rounded = (bits + 0x7FFF + (bits >> 16 & 1)) & 0xFFFF0000
        return self.bitcast(self.select(self.is_nan(x), 0x7FC00000, rounded), "float32")

    def pack_float16(self, x: Any) -> Any:
        """Return the bits of the nearest float16. A subnormal's unit is the last place of 0.5."""
        size = self._unsigned(x) & 0x7FFFFFFF
        normal = (size - 0x38000000 + 0xFFF + (size >> 13 & 1)) >> 13
        subnormal = self._unsigned(self.bitcast(size, "float32") + 0.5) - 0x3F000000
        finite = self.select(size < 0x38800000, subnormal, normal)
        bits = self.select(
            size > 0x7F800000, 0x7E00, self.select(size < 0x47800000, finite, 0x7C00)
        )
        return self.convert(bits | self._unsigned(x) >> 16 & 0x8000, "uint16")

    def unpack_float16(self, half: Any) -> Any:
        bits = self.convert(half, "uint32")
        size = bits & 0x7FFF
        subnormal = self._unsigned(self.convert(self.bitcast(size, "int32"), "float32") * 2.0**-24)
        finite = self.select(size < 0x400, subnormal, (size << 13) + 0x38000000)
        wide = self.select(size < 0x7C00, finite, size << 13 | 0x7F800000)
        return self.bitcast(wide | (bits & 0x8000) << 16, "float32")
