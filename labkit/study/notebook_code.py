"""The statements of a notebook that a sweep depends on, so that a run resumes on the same code.

Names are followed backwards from the sweep, through the cells that have run. So an edit to a
figure, a comment or another suite changes nothing, and neither does running a cell twice.
"""

from __future__ import annotations

import ast
import contextlib
import inspect
import symtable
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

_BLOCKS = (ast.If, ast.For, ast.While, ast.With, ast.Try, ast.ExceptHandler)
_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)


class _Statement:
    def __init__(self, node: ast.stmt, heads: tuple[ast.expr, ...], certain: bool) -> None:
        """`heads` are what the blocks around it test or enter. `certain` is whether it did run."""
        self.node, self.heads, self.certain = node, heads, certain
        self.binds: set[str] = set()
        self.changes: set[str] = set()  # as `x.y = 1`, `x[0] = 1` and `x.half()` may change x
        if isinstance(node, _DEFINITIONS):
            self.binds = {node.name}
        elif isinstance(node, ast.Import | ast.ImportFrom):
            self.binds = {(name.asname or name.name).partition(".")[0] for name in node.names}
            self.certain &= not any("." in name.name for name in node.names)
        elif isinstance(node, ast.Expr) and isinstance(node.value, ast.Call):
            self.changes = _root(node.value)
        elif isinstance(node, ast.AugAssign):
            self.changes = _root(node.target)
        elif isinstance(node, ast.Assign | ast.AnnAssign):
            for target in node.targets if isinstance(node, ast.Assign) else [node.target]:
                for part in ast.walk(target):
                    if isinstance(getattr(part, "ctx", None), ast.Store):
                        (self.binds if isinstance(part, ast.Name) else self.changes).update(
                            _root(part)
                        )

    def sources(self) -> list[str]:
        return [ast.unparse(node) for node in (*self.heads, self.node)]


def sweep_sources(namespace: Mapping[str, Any], given: Collection[str]) -> list[str]:
    """Of the sweep that is being called, but for its points. Empty outside a notebook.

    The names `given` are not followed.
    """
    history, line = namespace.get("In", ()), _running_line(namespace)
    if not history or line is None:
        return []
    statements = [found for cell in history[:-1] for found in _cell(cell)]
    statements += [found for found in _cell(history[-1]) if found.node.lineno <= line]
    if not statements:
        return []
    last = len(statements) - 1
    _drop_points(statements[last].node)
    kept, pending = {last}, [last]
    while pending:
        at = pending.pop()
        for name, later in _reads(statements[at].sources()):
            if name not in given:
                found = {*_writers(name, statements, at), *_writers(name, statements, last * later)}
                pending += found - kept
                kept |= found
    return sorted({source for at in kept for source in statements[at].sources()})


def _writers(name: str, statements: list[_Statement], before: int) -> Iterator[int]:
    for at in reversed(range(before)):
        statement = statements[at]
        if name in statement.binds | statement.changes or "*" in statement.binds:
            yield at
            if name in statement.binds and statement.certain:
                return


def _reads(sources: Iterable[str]) -> Iterator[tuple[str, bool]]:
    """Each global name, and whether it is read later on, from within a function."""
    for source in sources:
        with contextlib.suppress(SyntaxError):
            tables = [top := symtable.symtable(source, "<cell>", "exec")]
            for table in tables:
                tables += table.get_children()
                for symbol in table.get_symbols():
                    if symbol.is_referenced() and (table is top or symbol.is_global()):
                        yield symbol.get_name(), table is not top


def _cell(source: str) -> list[_Statement]:
    try:
        return list(_flattened(ast.parse(source).body, (), True))
    except SyntaxError:  # so it did not run
        return []


def _flattened(
    nodes: Iterable[ast.AST], heads: tuple[ast.expr, ...], certain: bool
) -> Iterator[_Statement]:
    for node in nodes:
        if isinstance(node, _BLOCKS):
            own: list[tuple[ast.expr | None, ast.expr]] = []  # the target, and the expression
            if isinstance(node, ast.With):
                own = [(item.optional_vars, item.context_expr) for item in node.items]
            elif isinstance(node, ast.For):
                own = [(node.target, node.iter)]
            elif isinstance(node, ast.If | ast.While):
                own = [(None, node.test)]
            inner = certain and isinstance(node, ast.With)
            for target, value in own:
                if target is not None:
                    yield _Statement(ast.Assign([target], value, lineno=node.lineno), heads, inner)
            around = (*heads, *(value for _, value in own))
            yield from _flattened(ast.iter_child_nodes(node), around, inner)
        elif isinstance(node, ast.stmt):
            yield _Statement(node, heads, certain)


def _root(node: ast.AST) -> set[str]:
    while isinstance(node, ast.Attribute | ast.Subscript | ast.Call):
        node = node.func if isinstance(node, ast.Call) else node.value
    return {node.id} if isinstance(node, ast.Name) else set()


def _drop_points(statement: ast.stmt) -> None:
    """A grid may grow, since each row names its point."""
    for call in ast.walk(statement):
        if isinstance(call, ast.Call) and getattr(call.func, "attr", None) == "sweep":
            del call.args[1:2]
            call.keywords = [word for word in call.keywords if word.arg != "points"]


def _running_line(namespace: Mapping[str, Any]) -> int | None:
    frame, line = inspect.currentframe(), None
    while frame:
        if frame.f_globals is namespace and frame.f_code.co_name == "<module>":
            line = frame.f_lineno
        frame = frame.f_back
    return line
