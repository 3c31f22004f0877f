"""Turn recorded nodes into values: with NumPy if they are few and small, else compiled."""

from __future__ import annotations

import os
from collections.abc import Sequence

from gingham.core.devices import Device, Executable, Roles, compile_on, current_device
from gingham.core.ops import Graph, Node
from gingham.core.ops.filling import Filler
from gingham.core.ops.graph import ancestors
from gingham.core.ops.node import Parameter
from gingham.core.ops.pruning import prune
from gingham.support.lru import LruCache
from gingham.tensor import timing
from gingham.tensor.context import context
from gingham.tensor.nans import debugging_nans, watched
from gingham.tensor.storage import Storage, Stored

SMALL_OP = 2**16  # NumPy needs about 50 us for this much; compiling a kernel needs 20,000.
SMALL_GRAPH = 16 * SMALL_OP
_EAGER = "Eager ops"

_executables: LruCache[Executable] = LruCache(128)


def compile_all() -> bool:
    """Whether even small eager ops go to the device."""
    return os.environ.get("GINGHAM_COMPILE_ALL", "0") not in ("", "0") or debugging_nans()


def close_over(inputs: Sequence[Node], outputs: Sequence[Node]) -> tuple[Graph, list[Storage]]:
    """Return the graph whose inputs are the stored leaves and then `inputs`, and those leaves."""
    leaves = [node for node in ancestors(outputs) if isinstance(node.op, Stored)]
    if not leaves and all(isinstance(node.op, Parameter) for node in inputs):
        return Graph(inputs, outputs), []
    return Graph.between([*leaves, *inputs], outputs), [leaf.op.storage for leaf in leaves]


@timing.spent(timing.COMPILING)
def _compile(device: Device, graph: Graph) -> Executable:
    return compile_on(device, graph, Roles())


def evaluate(nodes: Sequence[Node]) -> list[Storage]:
    graph, stored = close_over([], nodes)
    is_open = context.has_open_extents and Filler(graph).is_open  # Its references pin the extents.
    if is_open or context.is_exporting or (graph.work <= SMALL_GRAPH and not compile_all()):
        arrays = prune(graph).evaluate([storage.array() for storage in stored])
        return [Storage.of_array(array) for array in arrays]
    device = current_device()
    executable = _executables.get((device, graph), lambda: _compile(device, graph))
    executable = watched(executable, device, graph, Roles())
    run = executable.bind(executable.prepare([]), [])
    given = [storage.on(device) for storage in stored]
    if (timings := timing.current.timings) is None:
        buffers = run(given)
    else:
        buffers = timings.run(
            _EAGER, device, executable, lambda: (given, [], []), lambda: run(given)
        )
    return [Storage.of_buffer(n.spec, device, b) for n, b in zip(nodes, buffers, strict=True)]
