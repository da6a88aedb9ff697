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
        kinds_in = defaultdict(set)
        for path, module in self._by_path.items():
            kinds_in[path.rpartition(".")[0]].add(module.kind)
        for path, module in self._by_path.items():
            parts = path.split(".")
            folded = ["*" if part.isdecimal() else part for part in parts]
            if len(kinds_in[path.rpartition(".")[0]]) > 1 and _is_basic(module):
                folded[-1] = parts[-1]  # the steps of a Sequential are not layers
            module.name = ".".join(folded)
        _name_by_class(self._top)


def _is_basic(module: Module) -> bool:
    return hasattr(nn, module.kind) and module.kind != "Sequential"


def _name_by_class(top: Module) -> None:
    """Such a trace has no attribute names. Blocks of one class fold, and leaves are numbered."""
    waiting = [top]
    while waiting:
        parent = waiting.pop()
        totals = Counter(child.kind for child in parent.children)
        seen: Counter[str] = Counter()
        for child in parent.children:
            suffix = ".*" if child.children else f"_{seen[child.kind]}"
            own = child.kind + suffix if totals[child.kind] > 1 else child.kind
            child.name = f"{parent.name}.{own}" if parent.name else own
            seen[child.kind] += 1
        waiting += parent.children
