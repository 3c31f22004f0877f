"""Rules for the source that neither ruff nor import-linter can state."""

import ast
import graphlib
from pathlib import Path

import grimp

ROOT = Path(__file__).parents[1]
PACKAGES = [
    path.parent for top in ("core", "plugins/*") for path in ROOT.glob(f"{top}/*/__init__.py")
]


def test_no_imports_form_a_cycle(monkeypatch):
    """Those inside functions count, and so do those for type checking."""
    for package in PACKAGES:
        monkeypatch.syspath_prepend(package.parent)
    graph = grimp.build_graph(*[package.name for package in PACKAGES], cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    assert "gingham.tensor.context" in imports["gingham.tensor.tensor"]
    graphlib.TopologicalSorter(imports).prepare()  # Its error lists the modules of a cycle.


def test_no_text_is_multiplied_by_a_condition():
    def is_text(node):
        return isinstance(node, ast.JoinedStr) or isinstance(getattr(node, "value", None), str)

    found = [
        f"{path}:{node.lineno}"
        for package in PACKAGES
        for path in package.rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text("utf-8")))
        if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Mult) and is_text(node.left)
        if isinstance(node.right, ast.Compare | ast.BoolOp | ast.UnaryOp)
    ]
    assert not found
