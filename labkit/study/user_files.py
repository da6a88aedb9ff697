"""Run a user's Python files as modules, and hash the source that was run.

Their folders go last on `sys.path`. So they can import the files beside them, and none of those
can hide a library from the study.
"""

from __future__ import annotations

import ast
import importlib
import importlib.util
import json
import sys
import traceback
from collections.abc import Iterator, Sequence
from importlib.machinery import PathFinder
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

from ..errors import Refused
from .endings import cause_of
from .fingerprint import module_hashes, source_hash
from .import_graph import NATIVE_SUFFIXES, OURS, imported_names, reached_files
from .provenance import short_hash

# What the last call of `load_files` added, for the next to take away.
_added_folders: list[str] = []
_added_modules: set[str] = set()


class LoadedFile(NamedTuple):
    module: ModuleType
    source_hash: str


def load_files(files: Sequence[Path]) -> dict[Path, LoadedFile]:
    """Run each of `files` once. They are read anew, and so are the user's modules beside them."""
    _forget_earlier_files()
    for file in files:
        for folder in map(str, _import_folders(file)):
            if folder not in sys.path:
                sys.path.append(folder)
                _added_folders.append(folder)
    # A cached file is known by its size and its time in seconds, so it can outlive a quick edit.
    writes_no_cache, sys.dont_write_bytecode = sys.dont_write_bytecode, True
    try:
        return {file: _load(file) for file in dict.fromkeys(files)}
    finally:
        sys.dont_write_bytecode = writes_no_cache


def _forget_earlier_files() -> None:
    for name in _added_modules:
        module = sys.modules.pop(name, None)
        package, _, last = name.rpartition(".")
        if module and getattr(sys.modules.get(package), last, None) is module:
            delattr(sys.modules[package], last)  # or `from package import last` would find it
    sys.path[:] = [folder for folder in sys.path if folder not in _added_folders]
    _added_modules.clear()
    _added_folders.clear()
    importlib.invalidate_caches()


def _load(file: Path) -> LoadedFile:
    package = _package_of(file)
    try:
        source = file.read_bytes()
        code = compile(source, file, "exec", dont_inherit=True)
    except (OSError, SyntaxError, ValueError) as error:
        raise Refused(f"{file} cannot be loaded: {cause_of(error)}") from None
    imported = imported_names(source, package)
    beside = _modules_beside(file, imported)
    _added_modules.update(beside.keys() - sys.modules.keys())  # the notebook keeps its own
    _refuse_hidden_modules(file, imported)
    for name, module_file in beside.items():
        _refuse_hidden_modules(file, imported_names(module_file.read_bytes(), name))
    compiled = {path.name: source_hash(path) for path in _named_native_files(file, source)}
    hashes = [source_hash(file), module_hashes(imported), json.dumps(compiled, sort_keys=True)]

    # Two files may have one name, and a file may be named like a library.
    own_name = f"user_file_{short_hash(bytes(file))}"
    spec = importlib.util.spec_from_file_location(f"{package}.{own_name}".lstrip("."), file)
    assert spec is not None
    module = importlib.util.module_from_spec(spec)
    sys.modules[spec.name] = module  # where dataclasses, inspect and torch.compile look for it
    _added_modules.add(spec.name)
    try:
        exec(code, vars(module))
    except (Exception, SystemExit) as error:
        frames = traceback.extract_tb(error.__traceback__)
        line = [frame.lineno for frame in frames if frame.filename == str(file)][-1]
        cause = f"{type(error).__name__}: {error}"
        raise Refused(f"{file} cannot be loaded: line {line} raised {cause}") from None
    return LoadedFile(module, short_hash("\n".join(hashes).encode()))


def _import_folders(file: Path) -> list[Path]:
    """The file's folder. If that is a package, also the folder from which it is imported."""
    root = next(folder for folder in file.parents if not (folder / "__init__.py").is_file())
    return list(dict.fromkeys([file.parent, root]))


def _package_of(file: Path) -> str:
    return ".".join(file.parent.relative_to(_import_folders(file)[-1]).parts)


def _modules_beside(file: Path, imported: frozenset[str]) -> dict[str, Path]:
    """The Python modules that it reaches, and that are imported from its folders. By name."""
    beside = {}
    for name, path in reached_files(imported).items():
        top = name.partition(".")[0]
        places = [folder / top for folder in _import_folders(file)]
        is_beside = any(path.resolve().with_suffix("").is_relative_to(place) for place in places)
        if is_beside and path.suffix == ".py" and top not in OURS:
            beside[name] = path
    return beside


def _refuse_hidden_modules(file: Path, imported: frozenset[str]) -> None:
    """Python has one module of each name, so another could run in place of one beside `file`."""
    root = str(_import_folders(file)[-1])  # within a package, `import triton` means the library
    tops = {name.partition(".")[0] for name in imported}
    for name in sorted(tops - {*OURS, *sys.stdlib_module_names, file.stem}):
        beside = PathFinder.find_spec(name, [root])
        if beside is None or beside.origin is None:
            continue
        found = importlib.util.find_spec(name)
        if found and found.origin and not Path(found.origin).samefile(beside.origin):
            raise Refused(
                f"{file} needs {beside.origin}, but the name {name} is taken by {found.origin}; "
                "rename one of the two"
            )


def _named_native_files(file: Path, source: bytes) -> Iterator[Path]:
    """The C++ and CUDA files beside it that it names, as it does to have torch compile them."""
    for node in ast.walk(ast.parse(source)):
        text = node.value if isinstance(node, ast.Constant) else None
        if isinstance(text, str) and text.endswith(NATIVE_SUFFIXES) and "\n" not in text:
            path = file.parent / text
            if path.is_file():
                yield path
