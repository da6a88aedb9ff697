"""The marks that labkit leaves in a trace, and the names of the modules that a trace marks."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from torch.profiler import record_function

from .events import PYTHON_MODULE

WHOLE = "labkit.whole"  # around the work
REGION = "region: "
MODULE = "module: "  # then the module's class, a space, and its name


def region(name: str) -> contextlib.AbstractContextManager[Any]:
    """`with region("router"):` names a part of your own. A CUDA graph's replay does not keep it."""
    return record_function(REGION + name)


@contextlib.contextmanager
def marking_modules(names: Mapping[nn.Module, str]) -> Iterator[None]:
    """Mark each call of these modules. Compiled code calls no hook that is added after it."""
    open_marks: dict[int, list[Any]] = defaultdict(list)  # of each thread

    @torch.compiler.disable
    def enter(label: str, *_: Any) -> None:
        open_marks[threading.get_ident()].append(record_function(label).__enter__())

    @torch.compiler.disable
    def leave(*_: Any) -> None:
        if marks := open_marks[threading.get_ident()]:
            marks.pop().__exit__(None, None, None)

    with contextlib.ExitStack() as hooks:
        for module in _safe_to_hook(names):
            mark = functools.partial(enter, f"{MODULE}{type(module).__name__} {names[module]}")
            hooks.enter_context(module.register_forward_pre_hook(mark, prepend=True))
            hooks.enter_context(module.register_forward_hook(leave, always_call=True))
        yield


def _safe_to_hook(modules: Iterable[nn.Module]) -> list[nn.Module]:
    """TorchScript takes no hooks, and with one, torch's own encoder layer leaves its fast path."""
    fast = (x for x in modules if isinstance(x, nn.TransformerEncoderLayer) and not x.training)
    spared = {inner for layer in fast for inner in layer.modules()}
    return [x for x in modules if x not in spared and not isinstance(x, torch.jit.ScriptModule)]


@dataclass(eq=False)
class Module:
    """A module that a trace marks."""

    kind: str  # its class
    name: str = ""  # with its layer number folded. `Modules.name_all` sets it
    children: list[Module] = field(default_factory=list)  # known only from `with_stack=True`


class Modules:
    """The modules of one trace, from labkit's marks or from those of `with_stack=True`."""

    def __init__(self) -> None:
        self._by_path: dict[str, Module] = {}
        self._by_instance: dict[tuple[Module, str], Module] = {}
        self._top = Module("")

    def marked(self, mark: str, parent: Module | None) -> Module | None:
        """Return the module that a mark names, if it names one."""
        if mark.startswith(MODULE):
            kind, _, path = mark.removeprefix(MODULE).partition(" ")
            return self._by_path.setdefault(path, Module(kind))
        if not mark.startswith(PYTHON_MODULE):
            return None
        parent = parent or self._top
        if (parent, mark) not in self._by_instance:  # such as `nn.Module: Linear_17`
            module = Module(mark.removeprefix(PYTHON_MODULE).rpartition("_")[0])
            parent.children.append(module)
            self._by_instance[parent, mark] = module
        return self._by_instance[parent, mark]

    def name_all(self) -> None:
        siblings: dict[str, Counter[str]] = defaultdict(Counter)  # the classes under each parent
        for path, module in self._by_path.items():
            siblings[path.rpartition(".")[0]][module.kind] += 1
        for path, module in self._by_path.items():
            parts = path.split(".")
            folded = []
            for depth, part in enumerate(parts):
                numbered = self._by_path.get(".".join(parts[: depth + 1]))
                is_layer = part.isdecimal() and _is_layer(
                    numbered, siblings[".".join(parts[:depth])]
                )
                folded.append("*" if is_layer else part)
            module.name = ".".join(folded)
        _name_by_class([self._top, *self._by_instance.values()])


def _is_layer(module: Module | None, siblings: Counter[str]) -> bool:
    """Whether a numbered module is one of a stack, and not a step of a mixed `Sequential`."""
    if module is None or len(siblings) == 1:
        return True
    is_basic = hasattr(nn, module.kind) and module.kind != "Sequential"
    return siblings[module.kind] > 1 and not is_basic


def _name_by_class(modules: list[Module]) -> None:
    """Such a trace has no attribute names. Blocks built alike fold, and others get numbers.

    `modules` has each parent before its children.
    """
    builds: dict[Module, int] = {}
    for module in reversed(modules):
        builds[module] = hash((module.kind, frozenset(builds[x] for x in module.children)))
    for parent in modules:
        of_class = Counter(child.kind for child in parent.children)
        of_build = Counter(builds[child] for child in parent.children)
        seen: Counter[str] = Counter()
        for child in parent.children:
            own = child.kind
            if child.children and of_build[builds[child]] > 1:
                own += ".*"
            elif of_class[child.kind] > 1:
                own += f"_{seen[child.kind]}"
            child.name = f"{parent.name}.{own}" if parent.name else own
            seen[child.kind] += 1
