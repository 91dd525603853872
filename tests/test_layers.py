"""Imports inside the package are relative, and point down the table in docs/architecture.md."""

import ast
import re
from collections import Counter
from pathlib import Path

ROOT = Path(__file__).parents[1]
PACKAGE = ROOT / "optimize_model"


def layers():
    """The row of each package and top-level module."""
    table = (ROOT / "docs/architecture.md").read_text().partition("| Package |")[2].partition("\n\n")[0]
    cells = [row.split("|")[1] for row in table.splitlines()[2:]]
    return {name: row for row, cell in enumerate(cells) for name in re.findall(r"`(\w+)", cell)}


def imports(node):
    """Those that run, so not the ones for the type checker alone."""
    if isinstance(node, ast.Import | ast.ImportFrom):
        yield node
    elif not (isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING"):
        for child in ast.iter_child_nodes(node):
            yield from imports(child)


def test_imports_are_relative_and_point_down():
    rows = layers()
    for path in set(PACKAGE.rglob("*.py")) - set(PACKAGE.glob("__*__.py")):
        parts = path.relative_to(PACKAGE).with_suffix("").parts
        for node in imports(ast.parse(path.read_text())):
            where = f"{path}:{node.lineno}"
            assert not re.match("(from|import) optimize_model", ast.unparse(node)), where
            if getattr(node, "level", 0) == len(parts):
                names = [node.module.partition(".")[0]] if node.module else [alias.name for alias in node.names]
                assert all(rows[name] >= rows[parts[0]] for name in names), where


def test_only_targets_compares_the_name_of_a_target():
    for path in set(PACKAGE.rglob("*.py")) - {
        *PACKAGE.glob("targets/**/*.py"),
        PACKAGE / "passes/lower/attention/order.py",
    }:
        for node in ast.walk(ast.parse(path.read_text())):
            compared = isinstance(node, ast.Compare) and re.search(r"'(cpu|cuda|onnx|web)'", ast.unparse(node))
            assert not compared and getattr(node, "attr", "") != "provider", f"{path}:{node.lineno}"


def test_no_two_classes_share_a_name():
    nodes = (node for path in PACKAGE.rglob("*.py") for node in ast.walk(ast.parse(path.read_text())))
    names = Counter(node.name for node in nodes if isinstance(node, ast.ClassDef))
    assert [name for name, count in names.items() if count > 1] == []
