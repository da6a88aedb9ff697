"""Do what a finding says, and no more, so that its saving can be measured."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from labkit import bench
from labkit.cost import Finding
from labkit.kernels import capture

from .workloads import Workload

_MOST_COMPILED_FORMS = 256  # of one function. A layer's number can be a constant of its code
_COMPARED_ROWS = 64
TOLERANCE = 0.05  # fused kernels round less often, and the differences grow through the layers


def apply_finding(finding: Finding, workload: Workload, device: torch.device) -> Callable[[], Any]:
    """Return the workload's function with the finding applied. This changes its model."""
    if finding.kind == "graph":
        graph, result = capture(workload.run, device)

        def replay() -> Tensor:
            graph.replay()
            return result

        replay.workload = workload  # type: ignore[attr-defined]  # a graph keeps no weights alive
        return replay
    if finding.kind == "fuse" and finding.modules:
        _compile_own_code(workload.model, finding.modules)
        many_forms = torch._dynamo.config.patch(recompile_limit=_MOST_COMPILED_FORMS)
        with many_forms, bench.unsupported_on_error(device):  # as on a CPU without a C++ compiler
            workload.run()
        return workload.run
    raise bench.Unsupported(f"the study cannot apply the first finding, of the kind {finding.kind}")


def check_fix(before: Callable[[], Tensor], after: Callable[[], Tensor], seed: int) -> float:
    """Return the relative error of the last outputs, or raise `WrongResult` if it is too large."""
    outputs = []
    for run in (after, before):
        torch.manual_seed(seed)  # for dropout
        outputs.append(run().flatten(0, -2)[-_COMPARED_ROWS:].clone())
    error = bench.relative_error(*outputs)
    if error > TOLERANCE:
        raise bench.WrongResult(f"the fix changes the output by {error:.2g}, past {TOLERANCE}")
    return error


def _compile_own_code(model: torch.nn.Module, folded_names: tuple[str, ...]) -> None:
    """Submodules stay as they are, since the finding counts only the modules' own operators."""
    pattern = "|".join(re.escape(name).replace(r"\*", r"\d+") for name in folded_names)
    for name, module in model.named_modules():
        if re.fullmatch(pattern, name or type(model).__name__):
            for inner in list(module.modules())[1:]:
                inner.forward = torch.compiler.disable(inner.forward)
            module.forward = torch.compile(module.forward, dynamic=False)
