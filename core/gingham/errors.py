"""The errors that gingham raises on purpose, and its warnings."""

import logging
import sys
import warnings

OWN_PACKAGES = ("gingham", "keras", "keras_gingham")


class GinghamError(Exception):
    """The base of every error below."""


class ShapeError(GinghamError, ValueError):
    """An op was given operands whose shapes do not fit it."""


class DTypeError(GinghamError, TypeError, ValueError):
    """An op was given a dtype that it does not take."""


class LimitError(GinghamError, ValueError):
    """A tensor or a graph is larger than gingham can address."""


class OutOfRangeError(GinghamError, IndexError):
    """An index, an id or a class label picks nothing."""


class GradientError(GinghamError, TypeError):
    """A gradient was asked of something that has none."""


class FormulaError(GinghamError, ValueError):
    """The text of a formula has a mistake, or does not fit what it is called with."""


class TracingError(GinghamError, TypeError):
    """A traced tensor was used where its value is needed, or after its trace ended."""


class ImpureError(TracingError):
    """A function's Python gives something else each time it runs, so no one trace stands for it."""


class DeviceError(GinghamError, RuntimeError):
    """A device is missing or broken, or cannot do what is asked of it."""


class UnsupportedOpError(DeviceError):
    """A device has no way to run an op."""


class DistributedError(GinghamError, RuntimeError):
    """The ranks of a job cannot connect, or are not doing the same thing."""


class SettingsError(GinghamError, ValueError):
    """The settings file cannot be read, or cannot be written."""


class OnnxError(GinghamError, ValueError):
    """An ONNX file cannot be read or run, or a model cannot be written as one."""


class PresetError(GinghamError, ValueError):
    """KerasHub cannot load a model, or would load it wrongly."""


class PromptError(GinghamError, ValueError):
    """A prompt cannot be given to this language model."""


class MissingExtraError(GinghamError, ModuleNotFoundError):
    """A feature needs a package that is not installed."""


class NanError(GinghamError, FloatingPointError):
    """A result holds NaN, while `GINGHAM_DEBUG_NANS` is set."""


class OutOfMemoryError(GinghamError, MemoryError):
    """A device could not provide the memory that was asked of it."""

    @classmethod
    def of(cls, size: int, device: str) -> "OutOfMemoryError":
        return cls(
            f"Out of memory on {device}: could not allocate {size / 2**20:,.0f} MB. "
            "Try a smaller batch_size, smaller inputs, or a mixed-precision dtype policy."
        )


def give_up(what: str, cause: BaseException) -> None:
    """Log why a fast path is not taken. The slower one gives the same results, or the error."""
    logging.getLogger("gingham").info("Gave up on %s: %s", what, cause, exc_info=cause)


def warn(message: str, category: type[Warning] = UserWarning) -> None:
    """Warn, naming the first line on the way here that is neither gingham's nor Keras's."""
    frame, level = sys._getframe(), 1
    while frame.f_back and str(frame.f_globals.get("__name__")).partition(".")[0] in OWN_PACKAGES:
        frame, level = frame.f_back, level + 1
    warnings.warn(message, category, stacklevel=level)
