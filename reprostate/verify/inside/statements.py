"""What the script's statements mention, read from its source."""

import ast
import linecache
from collections.abc import Iterator
from functools import cache
from typing import NamedTuple


class Statement(NamedTuple):
    line: int
    text: str
    reads: tuple[str, ...]  # dotted names
    writes: tuple[str, ...]
    returns: bool


@cache
def statements(filename: str) -> dict[int, Statement]:
    """By each line that they span. Of a compound statement, only the header counts."""
    lines, found = linecache.getlines(filename), {}
    for node in ast.walk(ast.parse("".join(lines))):  # outer ones first
        if not isinstance(node, ast.stmt) or isinstance(node, (ast.FunctionDef, ast.ClassDef)):
            continue
        header = [it for it in ast.iter_child_nodes(node) if isinstance(it, (ast.expr, ast.withitem))]
        names = [pair for part in header for pair in _names(part)]
        inner = [it for part in header for it in ast.walk(part)]
        augments = isinstance(node, ast.AugAssign)
        statement = Statement(
            node.lineno,
            lines[node.lineno - 1].strip(),
            tuple(dict.fromkeys(name for name, stored in names if augments or not stored)),
            tuple(dict.fromkeys(name for name, stored in names if stored)),
            isinstance(node, ast.Return) or any(isinstance(it, ast.Yield) for it in inner),
        )
        end = max((getattr(it, "end_lineno", 0) for it in inner), default=0)
        found.update(dict.fromkeys(range(node.lineno, max(end, node.lineno) + 1), statement))
    return found


def _names(node: ast.AST) -> Iterator[tuple[str, bool]]:
    """Each dotted name, and whether it is assigned to."""
    base = node
    while isinstance(base, ast.Attribute):
        base = base.value
    if isinstance(base, ast.Name):
        yield ast.unparse(node), isinstance(getattr(node, "ctx", None), ast.Store)
    else:
        for child in ast.iter_child_nodes(node):
            yield from _names(child)
