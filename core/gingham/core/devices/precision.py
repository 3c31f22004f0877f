"""`GINGHAM_PRECISION`: which shortcuts a device may take with float32."""

import os

from gingham.errors import DeviceError


def precision() -> str:
    """Return "exact" for none, "float32" for Winograd's method, or "tf32" for tensor cores too."""
    setting = os.environ.get("GINGHAM_PRECISION", "").strip().lower() or "float32"
    if setting not in ("exact", "float32", "tf32"):
        raise DeviceError(f"GINGHAM_PRECISION is {setting!r}, but must be exact, float32 or tf32.")
    return setting
