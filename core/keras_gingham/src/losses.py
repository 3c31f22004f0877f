"""Losses of integer predictions. Keras converts targets and constants to the predictions' dtype."""

from types import ModuleType
from typing import Any

from keras.src.backend.common import KerasTensor, standardize_dtype

from gingham.core import dtypes
from keras_gingham.src import patches


def install() -> None:
    patches.LOSS_OPS.replace(_Ops)


def _float_for(dtype: str) -> str:
    is_wide = dtype in dtypes.NARROWER and not dtypes.narrows()
    return "float64" if is_wide else dtypes.promote("float32", dtypes.default_float())


class _Ops:
    """`keras.ops`, as the losses see it: no conversion drops a fraction, and no square wraps."""

    def __init__(self, ops: ModuleType) -> None:
        self._stock = ops

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stock, name)

    def _holding(self, x: Any, dtype: Any) -> Any:
        """Return `dtype`, or in place of an integer one, a dtype that holds `x` too."""
        if dtype not in dtypes.ALL or dtypes.is_float(dtype):
            return dtype
        given = x if isinstance(x, KerasTensor) else self._stock.convert_to_tensor(x)
        own = standardize_dtype(given.dtype)
        return dtypes.promote(own, _float_for(dtype) if dtypes.is_float(own) else dtype)

    def convert_to_tensor(self, x: Any, dtype: Any = None) -> Any:
        """Short and unsigned integers become floats. The others subtract best as they are."""
        x = self._stock.convert_to_tensor(x, self._holding(x, dtype))
        is_kept = dtypes.is_float(x.dtype) or x.dtype in ("int32", "int64")
        return x if is_kept else self._stock.cast(x, _float_for(x.dtype))

    def cast(self, x: Any, dtype: Any) -> Any:
        return self._stock.cast(x, self._holding(x, dtype))

    def square(self, x: Any) -> Any:
        is_whole = not dtypes.is_float(x.dtype)
        return self._stock.square(self._stock.cast(x, _float_for(x.dtype)) if is_whole else x)

    def take_along_axis(self, x: Any, indices: Any, axis: int) -> Any:
        """Labels that came as floats are still floats."""
        return self._stock.take_along_axis(x, self._stock.cast(indices, "int32"), axis=axis)
