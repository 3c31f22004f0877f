"""Recognise a step that was written for JAX, torch or TensorFlow, and say how to write it here."""

import inspect
import traceback
from collections.abc import Callable, Iterable
from types import CodeType
from typing import Any

from gingham.errors import GradientError

_SIGNS = {
    "TensorFlow": {"GradientTape"},
    "torch": {"zero_grad", "backward", "autograd"},
    "JAX": {"jax", "compute_loss_and_updates"},
}
_BACKEND_NAMES = {"jax", "tensorflow", "torch"}
_RECIPE = """\
On gingham a step takes the data alone, returns the logs, and gets gradients from
gingham.value_and_grad. Variables are updated in place:

    def train_step(self, data):
        x, y = data

        def objective():
            y_pred = self(x, training=True)
            return self.compute_loss(x, y, y_pred), y_pred

        variables = self.trainable_weights
        (loss, y_pred), gradients = gingham.value_and_grad(objective, variables, has_aux=True)()
        self.optimizer.apply(gradients, variables)
        return {**self.compute_metrics(x, y, y_pred), "loss": loss}"""


def explaining(step: Callable[..., Any], name: str) -> Callable[[Any], Any]:
    """Return a user's step, made to fail with the remedy if it is another backend's."""

    def refusal(fault: str) -> GradientError:
        return GradientError(f"This model's {name} {fault}. {_RECIPE}")

    def explained(data: Any) -> Any:
        if _takes_state(step):
            raise refusal("takes (state, data), so it was written for JAX")
        try:
            result = step(data)
        except Exception as error:
            frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
            own = [frame.f_code for frame in frames if _is_users(frame.f_globals, step)]
            if library := _library_in(_words(own)):
                raise refusal(f"was written for {library}") from error
            raise
        words = _words([getattr(step, "__code__", None)]) if result is None else set()
        if words & _BACKEND_NAMES and "gingham" not in words:
            raise refusal("has a branch for each of the other backends, but none for gingham")
        return result

    return explained


def _takes_state(step: Callable[..., Any]) -> bool:
    parameters = inspect.signature(step).parameters.values()
    positional = [each for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD]
    return sum(each.default is each.empty for each in positional) == 2


def _is_users(namespace: dict[str, Any], step: Callable[..., Any]) -> bool:
    return namespace.get("__name__") == getattr(step, "__module__", None)


def _words(parts: Iterable[Any]) -> set[str]:
    """Return the names and the texts in some code objects and their constants."""
    words: set[str] = set()
    for part in parts:
        if isinstance(part, CodeType):
            words |= _words([*part.co_names, *part.co_freevars, *part.co_consts])
        elif isinstance(part, tuple | frozenset):
            words |= _words(part)
        elif isinstance(part, str):
            words.add(part)
    return words


def _library_in(words: set[str]) -> str | None:
    if "gingham" in words:
        return None
    return next((library for library, signs in _SIGNS.items() if signs & words), None)
