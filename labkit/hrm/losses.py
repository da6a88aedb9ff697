"""The training losses of HRM and TRM: tokens, halting and the bootstrapped continue target."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from .carry import Carry, Outputs

IGNORED_LABEL = -100


def _log_stablemax(logits: Tensor) -> Tensor:
    u = logits.double()
    # log s(u), where s is u + 1 above zero and 1 / (1 - u) below. Clamping keeps the branch that
    # is not taken finite, and so its gradient.
    log_s = torch.where(u >= 0, u.clamp(min=0).log1p(), -(-u).clamp(min=0).log1p())
    return log_s.log_softmax(-1)


_LOG_PROBABILITIES = {
    "stablemax_cross_entropy": _log_stablemax,
    "softmax_cross_entropy": lambda logits: logits.float().log_softmax(-1),
}


def act_losses(
    carry: Carry,
    outputs: Outputs,
    loss_type: str = "stablemax_cross_entropy",
    halting_weight: float = 0.5,
) -> dict[str, Tensor]:
    """Return the losses of one ACT step, from the `carry` and `outputs` that the step gave.

    They are `lm_loss`, `q_halt_loss`, `q_continue_loss` and `total`, each summed over the slots.
    `q_continue_loss` is 0 where `outputs` has no target for it, as with a TRM's `no_ACT_continue`.
    `loss_type` is `stablemax_cross_entropy` or `softmax_cross_entropy`. `halting_weight` is that
    of the two Q losses in `total`.
    """
    if loss_type not in _LOG_PROBABILITIES:
        raise ValueError(f"loss_type must be one of {list(_LOG_PROBABILITIES)}, not {loss_type!r}")
    if "labels" not in carry.current_data:
        raise ValueError("the losses need 'labels' in the batch")
    labels, logits = carry.current_data["labels"].long(), outputs["logits"]
    counted = labels != IGNORED_LABEL
    log_p = _LOG_PROBABILITIES[loss_type](logits).transpose(1, 2)
    tokens = F.nll_loss(log_p, labels, ignore_index=IGNORED_LABEL, reduction="none")
    lm = (tokens.sum(1) / counted.sum(1).clamp(min=1)).sum()

    solved = ((logits.argmax(-1) == labels) | ~counted).all(1)
    bce = F.binary_cross_entropy_with_logits
    q_halt = bce(outputs["q_halt_logits"], solved.float(), reduction="sum")
    q_continue = torch.zeros_like(q_halt)
    if "target_q_continue" in outputs:
        target = outputs["target_q_continue"]
        q_continue = bce(outputs["q_continue_logits"], target, reduction="sum")
    total = lm + halting_weight * (q_halt + q_continue)
    return {"lm_loss": lm, "q_halt_loss": q_halt, "q_continue_loss": q_continue, "total": total}
