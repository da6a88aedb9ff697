"""What a training run is asked to do, and the sizes of its model."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any

from ...errors import whole_number
from ..config import HRMConfig, TRMConfig
from ..sudoku.grids import CELLS, VOCABULARY

_SMALL = {"hidden_size": 256, "num_heads": 8, "L_layers": 2, "pos_encodings": "learned"}
_ARCHITECTURES: dict[str, dict[str, Any]] = {
    "hrm": {**_SMALL, "H_layers": 2},
    "trm": {**_SMALL, "puzzle_emb_len": 1},
    # mlp_t multiplies along the 7 + 81 positions, and a GPU's fast matmuls need a multiple of 8.
    "trm_mlp": {**_SMALL, "puzzle_emb_len": 7, "mlp_t": True, "pos_encodings": "none"},
}
_FIXED = {"seq_len": CELLS, "vocab_size": VOCABULARY, "num_puzzle_identifiers": 1}
_CHOICES = {
    "optimizer": ("muon", "adam_atan2"),
    "loss": ("stablemax", "softmax"),
    "positions": ("grid", "random"),
}


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """The settings of a training run. Each is a flag of `labkit train-hrm`."""

    steps: int
    batch_size: int
    optimizer: str
    learning_rate: float
    weight_decay: float
    warmup_steps: int
    ramp_steps: int  # over which the most steps that a puzzle may take rise from 1
    final_ratio: float  # of the last learning rate to the highest
    loss: str
    positions: str  # how learned positions start
    seed: int
    average: float = 0.0  # the decay of the weights' moving average; 0 keeps the last weights
    act_steps: int = 0  # the most that a puzzle takes in training; 0 for the model's own limit
    hints: float = 0.0  # the greatest share of a puzzle's blanks that are filled in for it
    halting_weight: float = 0.5  # of the Q losses, beside the digits'
    slot_clip: float = 0.0  # the most that a slot's gradient may be, over the mean; 0 for no limit

    def __post_init__(self) -> None:
        for name, choices in _CHOICES.items():
            if (word := getattr(self, name).lower()) not in choices:
                raise ValueError(f"{name} must be {' or '.join(choices)}, not {word!r}")
            object.__setattr__(self, name, word)
        for name in ("steps", "batch_size"):
            whole_number(name, getattr(self, name))
        for name in ("warmup_steps", "ramp_steps", "act_steps", "seed"):
            whole_number(name, getattr(self, name), least=0)
        for name in ("learning_rate", "weight_decay", "final_ratio", "halting_weight", "slot_clip"):
            if not 0 <= (value := getattr(self, name)) < 2**31:
                raise ValueError(f"{name} must be at least 0 and below 2**31, not {value}")
        for name in ("average", "hints"):
            if not 0 <= (value := getattr(self, name)) < 1:
                raise ValueError(f"{name} must be at least 0 and below 1, not {value}")

    def rate(self, step: int, earlier_steps: int = 0) -> float:
        """The learning rate of step 1, 2, ...: a linear rise, then half a cosine down.

        A run that continues after `earlier_steps` has lost the optimiser's moments. So its rate
        rises again from 0, until it meets the same curve.
        """
        if earlier_steps:
            return self.rate(step) * min(1, (step - earlier_steps) / max(1, self.warmup_steps))
        if step < self.warmup_steps:
            return self.learning_rate * step / self.warmup_steps
        share = (step - self.warmup_steps) / max(1, self.steps - self.warmup_steps)
        falling = (1 + math.cos(math.pi * share)) / 2
        return self.learning_rate * (self.final_ratio + (1 - self.final_ratio) * falling)

    def most_steps(self, step: int, limit: int) -> int:
        """The ACT steps that a puzzle may take at training step `step`. They rise from 1.

        They end at `act_steps`, or at the model's `limit` if that is lower. An untrained model
        never halts, and would learn little from one batch that many times.
        """
        limit = min(limit, self.act_steps or limit)
        return int(limit ** min(1, step / max(1, self.ramp_steps)))


def sudoku_config(changes: Mapping[str, Any], model: str | HRMConfig = "hrm") -> HRMConfig:
    """The config of `model`, with `changes`.

    `model` is "hrm", "trm" or "trm_mlp", each of width 256, or else a config.
    """
    if fixed := [name for name in _FIXED if name in changes]:
        raise ValueError(f"Sudoku fixes {fixed[0]} at {_FIXED[fixed[0]]}")
    if isinstance(model, HRMConfig):
        config_type, fields = type(model), asdict(model)
    elif model in _ARCHITECTURES:
        config_type, fields = HRMConfig if model == "hrm" else TRMConfig, _ARCHITECTURES[model]
    else:
        raise ValueError(f"model must be one of {', '.join(_ARCHITECTURES)}, not {model!r}")
    fields = {**fields, **changes, **_FIXED}
    width = whole_number("hidden_size", fields["hidden_size"])
    config = config_type.from_mapping({"puzzle_emb_ndim": width, **fields})
    if config.forward_dtype == "float16":
        raise ValueError("training scales no loss, so forward_dtype is bfloat16 or float32")
    return config
