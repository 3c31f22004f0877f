"""Reuse the passes' work on a graph for others that differ from it only in their extents.

Once a function has come with two shapes, the passes run on a copy of its graph that has `symbols`
for the numbers that differed. If a later graph has the same outline (`outlines`) and passes the
guards which that run left, its numbers are put into the result (`filling`), and no pass runs.

So a pass needs only to treat extents as numbers. Whatever takes a true int, such as `range`, pins
the extent, which is right but prevents reuse. A cost model goes through `decided`.
"""

from gingham.compiler.reuse.families import reusing
from gingham.compiler.reuse.filling import decided

__all__ = ["decided", "reusing"]
