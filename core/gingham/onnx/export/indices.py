"""Make a file fail on an index out of range, where the model would raise an IndexError."""

from __future__ import annotations

from gingham.core import ops
from gingham.core.ops import Node, views
from gingham.core.ops.graph import ancestors
from gingham.core.ops.node import on_behalf_of
from gingham.onnx.export.native import take
from gingham.onnx.export.spellings import match
from gingham.tensor.checks import Alarm

_WRAPPED = ("select", ("less", "index", 0), ("add", "index", "extent"), "index")


class FileAlarm(Alarm):
    def guarding(self, outputs: list[Node]) -> list[Node]:
        """ONNX's Gather checks its own indices. Any other check guards the first output."""
        limits = {(index, allowed.count): allowed for index, allowed in self._unconditional}
        copies: dict[Node, Node] = {}
        for node in ancestors(outputs) if limits else ():
            inputs = tuple([copies[source] for source in node.inputs])
            copies[node] = node if inputs == node.inputs else node.with_inputs(inputs)
            if isinstance(node.op, ops.Gather) and (found := match(node.inputs[1], _WRAPPED)):
                key = index, count = found["index"], node.inputs[0].shape[node.op.axis]
                if key in limits and limits[key].extent == count:
                    copies[node] = on_behalf_of(node, take, inputs[0], copies[index], node.op.axis)
                    self._unconditional = [
                        x for x in self._unconditional if x != (index, limits[key])
                    ]
        self.finish([], outputs)
        first, *others = [copies.get(node, node) for node in outputs]
        if self.states:
            first = take(views.reshape(first, (1, *first.shape)), self.states[0].read().node, 0)
        return [first, *others]
