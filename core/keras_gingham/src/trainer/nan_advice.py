"""The one line that `fit` prints when its loss has turned to NaN."""

import math
from collections.abc import Mapping
from typing import Any

from gingham.errors import warn


def give_once(model: Any, logs: Mapping[str, Any]) -> None:
    """Look at an epoch's logs. Looking at each step's would make the host wait for the device."""
    loss = logs.get("loss")
    if isinstance(loss, float) and math.isnan(loss) and not hasattr(model._gingham, "has_had_nan"):
        model._gingham.has_had_nan = True
        warn(
            f"The loss of {model.name!r} has turned to NaN. To stop at the layer and the op that "
            "first make one, use `gingham run --debug-nans SCRIPT`, or set GINGHAM_DEBUG_NANS=1.",
            RuntimeWarning,
        )
