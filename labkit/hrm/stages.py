"""One inference step as named stages, so that a caller can observe each of them."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Generic, TypeVar

from torch import Tensor

from .carry import Batch, Carry, Outputs, States
from .config import HRMConfig

Z = TypeVar("Z")  # a level's state, in the form that the implementation keeps it


def _call(name: str, stage: Callable[..., Any], *args: Any) -> Any:
    return stage(*args)


@dataclass(frozen=True)
class Stages(Generic[Z]):
    """The four functions of which an ACT step is made, and the order in which they run."""

    config: HRMConfig
    begin: Callable[[Carry, Batch], tuple[Carry, Z, Z, Tensor]]  # -> next carry, z_H, z_L, x
    inject: Callable[[Z, Z, Tensor | None], Tensor]  # own state + the other level's + x
    level: Callable[[str, Tensor], Z]  # "L" or "H", and that sum -> the level's next state
    finish: Callable[[Z, Z], tuple[States, Outputs]]  # of z_H and z_L

    def run(
        self, carry: Carry, batch: Batch, call: Callable[..., Any] = _call
    ) -> tuple[Carry, Outputs]:
        """Take one ACT step, in which `call(name, stage, *args)` runs each stage.

        The names are begin, h_to_l, L, l_to_h, H and finish.
        """
        carry, z_H, z_L, x = call("begin", self.begin, carry, batch)
        # Each result replaces the state that it came from, which frees that state's memory.
        for _ in range(self.config.H_cycles):
            for _ in range(self.config.L_cycles):
                z_L = call("h_to_l", self.inject, z_L, z_H, x)
                z_L = call("L", self.level, "L", z_L)
            z_H = call("l_to_h", self.inject, z_H, z_L, None)
            z_H = call("H", self.level, "H", z_H)
        states, outputs = call("finish", self.finish, z_H, z_L)
        return replace(carry, inner_carry=states), outputs
