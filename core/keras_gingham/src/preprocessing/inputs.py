"""What the layers are given, as arrays and as batches, and what they hand back."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from keras.src.utils.progbar import Progbar

from gingham.core import dtypes, feeds
from gingham.core.feeds import Source, cells, containers
from gingham.core.ops import Fusion, Node, Op, Spec
from gingham.tensor import Tensor, apply
from gingham.tensor.storage import Storage

Tokens = list[str] | list[bytes]

_BLOCK = 2**14  # Strings lie all over memory. So many stay in the cache from one pass to the next.


@dataclass(frozen=True)
class Texts:
    """Some strings, all `str` or all `bytes`. Joining them is the quickest check that they are."""

    tokens: Tokens
    joined: bytes  # With a NUL between two.

    @classmethod
    def of(cls, tokens: list[bytes]) -> "Texts":
        return cls(tokens, b"\0".join(tokens))

    def __len__(self) -> int:
        return len(self.tokens)

    def picked(self, places: np.ndarray | None = None) -> list[bytes]:
        tokens: Any = self.tokens
        return encoded(tokens if places is None else map(tokens.__getitem__, places.tolist()))


class Array(np.ndarray):
    """An array where Keras would give a TensorFlow tensor, on which programs call `numpy()`."""

    def numpy(self) -> np.ndarray:
        return np.asarray(self)


def source_for(layer: Any) -> Source:
    return Source(f"the data for {layer.name!r}")


def cells_of(value: Any, source: Source) -> tuple[np.ndarray, Source]:
    """Return an array of any dtype, and the source with the names that `value` carried."""
    source = containers.describe(value, source)
    if isinstance(value, str | bytes):
        return np.array(value, object), source
    if isinstance(value, list | tuple) and set(map(type, value)) <= {str, bytes}:
        return np.array(value, object), source  # NumPy would first pad them all to the longest.
    return containers.cells_in(value, source), source


def tokens_in(array: np.ndarray, source: Source) -> list[Any]:
    """Return the cells in order. Any that is not text is refused."""
    return [token for block in token_blocks(array, source) for token in block.tokens]


def token_blocks(array: np.ndarray, source: Source, size: int = _BLOCK) -> Iterator[Texts]:
    """Yield the cells in order, a block at a time."""
    flat = array.ravel()
    for start in range(0, len(flat), size):
        block = flat[start : start + size].tolist()
        try:
            joined = "\0".join(block).encode("utf-8", "surrogateescape")
        except TypeError:
            if not all(issubclass(kind, str | bytes) for kind in set(map(type, block))):
                cells.require_text(array, source)
            joined = b"\0".join(block := encoded(block))
        yield Texts(block, joined)


def encoded(tokens: Iterable[str | bytes]) -> list[bytes]:
    """TensorFlow's strings are bytes, and it reads a `str` as UTF-8."""
    return [
        token.encode("utf-8", "surrogateescape") if isinstance(token, str) else bytes(token)
        for token in tokens
    ]


def decoded(tokens: Iterable[bytes], encoding: str = "utf-8") -> list[str]:
    return [token.decode(encoding, "surrogateescape") for token in tokens]


def integers_in(array: np.ndarray, source: Source) -> np.ndarray:
    """Return the cells as int64. Fractions are cut off, as TensorFlow cuts them."""
    if array.dtype.kind == "f":
        array = np.trunc(array)
    return np.asarray(feeds.check(array, source, "int64").array, np.int64)


def mapped(
    find: Callable[[Any], np.ndarray], array: np.ndarray, source: Source, is_text: bool, dtype: str
) -> np.ndarray:
    """Return what `find` gives each cell. It gets a block at a time, of `Texts` or of int64."""
    blocks: Iterable[Any] = token_blocks(array, source)
    if not is_text:
        flat = integers_in(array, source).ravel()
        blocks = np.split(flat, range(2 * _BLOCK, len(flat), 2 * _BLOCK))
    found, start = np.empty(array.size, dtype), 0
    for block in blocks:
        found[start : (start := start + len(block))] = find(block)
    return found.reshape(array.shape)


def is_stream(data: Any) -> bool:
    """Return whether `data` yields batches, rather than being an array, a table or a list."""
    is_array = hasattr(data, "shape") or hasattr(data, "__array__")
    return isinstance(data, Iterable) and not (is_array or isinstance(data, Sequence | Mapping))


def batches_of(
    stream: Any, source: Source, steps: int | None = None, verbose: bool = True
) -> Iterator[tuple[Any, Source]]:
    """Yield the x of each batch with its place, and show the progress as Keras does."""
    bar, count = Progbar(steps, verbose=int(verbose), unit_name="step"), 0
    for count, batch in enumerate(itertools.islice(stream, steps), 1):
        yield batch[0] if isinstance(batch, tuple) else batch, replace(source, batch=count - 1)
        bar.update(count, finalize=False)
    bar.update(count, finalize=True)


def is_traced(*values: Any) -> bool:
    return any(isinstance(value, Tensor) and value.traced_by is not None for value in values)


@dataclass(frozen=True)
class LookUp(Op):
    """An id for each element of its operands, found on the host inside a compiled step."""

    find: Callable[..., np.ndarray]
    dtype: str
    fusion = Fusion.HOST

    def infer(self, first: Node, *others: Node) -> Spec:
        return Spec(first.shape, self.dtype)

    def reference(self, *arrays: np.ndarray) -> np.ndarray:
        return self.find(self.dtype, *arrays)

    def gradient(self, upstream: Node, result: Node, *inputs: Node) -> tuple[None, ...]:
        return (None,) * len(inputs)


def looked_up(find: Callable[..., np.ndarray], dtype: str, *inputs: Any) -> np.ndarray | Tensor:
    """Return `find(dtype, *inputs)`, or the tensor that stands for it if they are traced."""
    if is_traced(*inputs):
        return apply(LookUp(find, dtype), *inputs)
    return find(dtype, *inputs)


def to_tensor(result: np.ndarray | Tensor) -> Tensor:
    """Return a new array as a tensor, without the copy that a user's array would need."""
    if isinstance(result, Tensor):
        return result
    return Tensor(Storage.of_array(np.asarray(result, order="C")))


def id_dtype(count: int) -> str:
    """Return the dtype for ids below `count`: 32 bits, unless Keras is set to 64."""
    return dtypes.narrow("int64") if count <= 2**31 else "int64"
