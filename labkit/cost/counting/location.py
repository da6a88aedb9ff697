"""Follow which module is running, and in which phase of a training step."""

from __future__ import annotations

import bisect
import contextlib
import threading
import warnings
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)


class ModuleNames:
    """Names modules as `named_modules` does. One that no known module holds is a new root.

    A root goes by its class. The modules of any root but the first have that name in front.
    """

    def __init__(self, model: nn.Module | None = None) -> None:
        self.names: dict[nn.Module, str] = {}
        if model is not None:
            self.name(model)

    def name(self, module: nn.Module) -> str:
        if module not in self.names:
            root = type(getattr(module, "_orig_mod", module)).__name__
            prefix = [root] if self.names else []
            for path, inner in module.named_modules():
                parts = [part for part in path.split(".") if part not in ("", "_orig_mod")]
                self.names.setdefault(inner, ".".join(prefix + parts) or root)
        return self.names[module]


class _Running(NamedTuple):
    module: str
    in_backward: bool  # as when a checkpoint runs its forward pass again


class Location:
    """Says where the operation that runs now belongs, while `following` is entered."""

    def __init__(self, names: ModuleNames) -> None:
        self._names = names
        self._thread = threading.get_ident()
        self._running: list[_Running] = []
        self._optimizing = False
        # Each thread numbers its nodes of autograd. From a number on, they are that module's.
        self._owners: dict[int, list[tuple[int, str | None]]] = defaultdict(lambda: [(0, None)])
        self._recomputing_pass: int | None = None  # the backward pass that last ran a module
        self._last_owner: str | None = None

    def now(self) -> tuple[str | None, str]:
        """Return the module and the phase."""
        innermost = self._running[-1] if self._running else None
        node = torch._C._current_autograd_node()
        if node is None:
            phase = "optimizer" if self._optimizing and not innermost else "forward"
            return innermost.module if innermost else None, phase
        if innermost and innermost.in_backward:
            return innermost.module, "backward"
        if not hasattr(node, "variable"):  # a leaf's gradient goes with the node that made it
            # A reentrant checkpoint starts a pass of its own, over nodes that this thread made.
            is_inner = self._recomputing_pass not in (None, torch._C._current_graph_task_id())
            owners = self._owners[threading.get_ident() if is_inner else self._thread]
            index = bisect.bisect_right(owners, node._sequence_nr(), key=lambda owner: owner[0])
            self._last_owner = owners[index - 1][1]
        return self._last_owner, "backward"

    @contextlib.contextmanager
    def following(self) -> Iterator[None]:
        hooks = nn.modules.module
        with (
            hooks.register_module_forward_pre_hook(self._enter),
            hooks.register_module_forward_hook(self._leave, always_call=True),
            register_optimizer_step_pre_hook(lambda *_: setattr(self, "_optimizing", True)),
            register_optimizer_step_post_hook(lambda *_: setattr(self, "_optimizing", False)),
            warnings.catch_warnings(),
        ):
            # A compiled module fires a global hook twice, which does no harm here.
            warnings.filterwarnings("ignore", ".*when there are global hooks")
            yield

    def _enter(self, module: nn.Module, *_: Any) -> None:
        if self._is_followed():
            in_backward = torch._C._current_autograd_node() is not None
            # A module that no model holds, such as a loss made on the spot, is part of its caller.
            is_part = self._running and module not in self._names.names
            name = self._running[-1].module if is_part else self._names.name(module)
            self._running.append(_Running(name, in_backward))
            self._note_owner()

    def _leave(self, *_: Any) -> None:
        if self._is_followed() and self._running:
            self._running.pop()
            self._note_owner()

    def _is_followed(self) -> bool:
        """On a GPU, the backward pass runs in a thread of autograd's own."""
        in_backward = torch._C._current_autograd_node() is not None
        return in_backward or threading.get_ident() == self._thread

    def _note_owner(self) -> None:
        module = self._running[-1].module if self._running else None
        self._owners[threading.get_ident()].append((torch.autograd._get_sequence_nr(), module))
        in_backward = torch._C._current_autograd_node() is not None
        self._recomputing_pass = torch._C._current_graph_task_id() if in_backward else None
