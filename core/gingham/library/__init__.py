"""The layers that every front end needs, each written once, as a composite of nodes.

Front ends translate names and arguments into these, and ONNX export translates them back. They are
not in the registry, which leaves names such as `Gelu` free for plugins.
"""
