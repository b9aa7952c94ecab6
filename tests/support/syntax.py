"""Syntax trees of the repository's own files, for the tests of its structure."""

import ast


def parsed(folder):
    """The tree of each Python file, by its path within the folder."""
    paths = sorted(folder.rglob("*.py"))
    return {path.relative_to(folder): ast.parse(path.read_bytes()) for path in paths}


def imported_names(node):
    """The dotted names that a node imports. Ruff allows no relative imports."""
    if isinstance(node, ast.Import):
        return [alias.name for alias in node.names]
    if isinstance(node, ast.ImportFrom):
        return [f"{node.module}.{alias.name}" for alias in node.names]
    return []
