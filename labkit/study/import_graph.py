"""Find the files that some code reaches by its imports, without importing them.

The text is read, so an import inside a function counts before that function is first called.
Installed libraries are not entered: a run records their versions.
"""

from __future__ import annotations

import ast
import contextlib
import functools
import importlib.util
import sys
from collections.abc import Iterable, Iterator
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path

LIBRARY_FOLDERS = ("site-packages", "dist-packages")
OURS = ("labkit", "labkit_studies")  # followed even where they are installed
# These run a notebook, and measure nothing.
_FRAMEWORK = ("labkit.study", "labkit.cluster", "labkit.cli")
# labkit's other packages use these only to draw. They count where a study itself imports them.
_DRAWING = ("labkit.report", "labkit.widgets")
NATIVE_SUFFIXES = (".so", ".pyd", ".cu", ".cuh", ".cpp", ".h")
_IMPORT_FUNCTIONS = {"import_module", "__import__", "run_module"}
_FOR_TYPES = ("TYPE_CHECKING", "typing.TYPE_CHECKING")


def reached_files(modules: Iterable[str]) -> dict[str, Path]:
    """Return the files of `modules`, of the packages above them, and of all that those import.

    The keys are module names, and so the same on every machine.
    """
    files: dict[str, Path] = {}
    seen: set[str] = set()
    pending = list(modules)
    while pending:
        name = pending.pop()
        if not name or name in seen or _is_within(name, _FRAMEWORK):
            continue
        seen.add(name)
        parent = name.rpartition(".")[0]
        pending.append(parent)
        if name.endswith(".*"):
            pending += _submodules(parent)
            continue
        spec = _find(name)
        if spec is None:
            continue
        folders = spec.submodule_search_locations
        for folder in map(Path, folders or ()):
            for file in _native_files(folder):
                files[f"{name}/{file.relative_to(folder).as_posix()}"] = file
        if spec.origin and Path(spec.origin).is_file():
            files[name] = file = Path(spec.origin)
            if file.suffix == ".py":
                imported = imported_names(file.read_bytes(), name if folders else parent)
                pending += [other for other in imported if not _only_draws_for(name, other)]
    return files


@functools.lru_cache(maxsize=1024)
def imported_names(source: str | bytes, package: str = "") -> frozenset[str]:
    """Return every name that may be a module which `source`, in `package`, imports.

    `from a import b` gives `a.b`, though b may be a function. `a.*` is any module in package a.
    """
    try:
        nodes = list(_executed_nodes(ast.parse(source)))
    except (SyntaxError, ValueError):
        return frozenset()
    names: set[str] = set()
    for node in nodes:
        if isinstance(node, ast.Import):
            names.update(alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = "." * node.level + (f"{node.module}." if node.module else "")
            names.update(module + alias.name for alias in node.names)
    if any(map(_imports_by_name, nodes)):
        names.update(_quoted_names(nodes))
    absolute = set()
    for name in names:
        with contextlib.suppress(ImportError):  # a relative name that leads out of the package
            absolute.add(importlib.util.resolve_name(name, package))
    return frozenset(absolute)


def is_followed(name: str, place: str) -> bool:
    """Whether the module at `place` is labkit's, a study's or the user's, and so no library's."""
    top = name.partition(".")[0]
    if top in OURS:
        return True
    return top not in sys.stdlib_module_names and set(Path(place).parts).isdisjoint(LIBRARY_FOLDERS)


def _executed_nodes(node: ast.AST) -> Iterator[ast.AST]:
    """Walk the tree, but for what stands under `if TYPE_CHECKING:`."""
    yield node
    children: Iterable[ast.AST] = ast.iter_child_nodes(node)
    if isinstance(node, ast.If) and ast.unparse(node.test) in _FOR_TYPES:
        children = node.orelse
    for child in children:
        yield from _executed_nodes(child)


def _imports_by_name(node: ast.AST) -> bool:
    """Whether it mentions a function such as `import_module`, or the flag of `python -m`."""
    if isinstance(node, ast.Name):
        return node.id in _IMPORT_FUNCTIONS
    if isinstance(node, ast.Attribute):
        return node.attr in _IMPORT_FUNCTIONS
    return isinstance(node, ast.Constant) and node.value == "-m"


def _quoted_names(nodes: Iterable[ast.AST]) -> Iterator[str]:
    """Each string that could name a module. `f"kernels.{name}"` could name any in `kernels`."""
    for node in nodes:
        if isinstance(node, ast.Constant) and isinstance(node.value, str):
            if node.value.replace(".", "").isidentifier():
                yield node.value
        elif isinstance(node, ast.JoinedStr) and node.values:
            start = node.values[0]
            if isinstance(start, ast.Constant) and "." in str(start.value):
                yield str(start.value).rpartition(".")[0] + ".*"


def _find(name: str) -> ModuleSpec | None:
    """Find a module that is followed. `find_spec` alone would import the packages above it."""
    parent, _, last = name.rpartition(".")
    if not last.isidentifier():
        return None
    if parent:
        package = _find(parent)
        folders = package.submodule_search_locations if package else None
        return PathFinder.find_spec(last, list(folders)) if folders else None
    with contextlib.suppress(ImportError, ValueError):
        if spec := importlib.util.find_spec(name):
            places = spec.submodule_search_locations or [spec.origin or ""]
            if any(is_followed(name, place) for place in places):
                return spec
    return None


def _submodules(package: str) -> Iterator[str]:
    spec = _find(package)
    for folder in (spec and spec.submodule_search_locations) or ():
        yield from (f"{package}.{path.name.partition('.')[0]}" for path in Path(folder).iterdir())


def _native_files(folder: Path) -> Iterator[Path]:
    """A package's C++ and CUDA files, which no import names. Its subpackages have their own."""
    for path in folder.iterdir() if folder.is_dir() else ():
        if path.name.startswith("."):
            continue
        if path.is_file():
            if path.suffix in NATIVE_SUFFIXES:
                yield path
        elif not (path.is_symlink() or (path / "__init__.py").exists()):
            yield from _native_files(path)


def _only_draws_for(importer: str, name: str) -> bool:
    is_labkits = _is_within(importer, ["labkit"]) and not _is_within(importer, _DRAWING)
    return is_labkits and _is_within(name, _DRAWING)


def _is_within(name: str, packages: Iterable[str]) -> bool:
    return any(name == package or name.startswith(f"{package}.") for package in packages)
