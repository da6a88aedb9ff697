"""Send checked arguments to the kernels or to the torch path.

Each function is also registered as a torch operator, which `torch.compile` calls without tracing.
They are two so that a call that appends nothing is not taken to change the caches.
"""

import contextlib
import functools
from typing import Any

import torch
from torch import Tensor

from ..hardware.device import is_hopper, runs_triton
from ..kernels.split_kv import plans, reference
from ..kernels.split_kv.operands import UNLIMITED, Cache, Rotary, Scoring
from .bounds import check_bounds


@functools.cache
def machine_of(device: torch.device) -> plans.Machine | None:
    """None where the kernels cannot run."""
    if not runs_triton(device):
        return None
    sms = torch.cuda.get_device_properties(device).multi_processor_count
    return plans.Machine(sms, is_hopper(device))


def shape_of(q: Tensor, cache: Cache, left: int) -> plans.Shape:
    batch, queries, heads, dim = q.shape
    keys = min(cache.capacity, left + queries)
    keys += -keys % 32  # no block is smaller, and growing lengths then share their plans
    ragged = batch > 1 and (cache.lengths is not None or cache.leftpad is not None)
    paged = cache.table is not None
    return plans.Shape(batch, queries, heads, cache.k.shape[2], dim, keys, ragged, paged)


def attend(
    q: Tensor, k_cache: Tensor, v_cache: Tensor, lengths: Tensor | None, extra: int,
    rows: Tensor | None, leftpad: Tensor | None, table: Tensor | None,
    scale: float | None, softcap: float, slopes: Tensor | None, left: int, right: int,
    splits: int, packed: bool | None, with_lse: bool, checking: bool,
) -> list[Tensor]:  # fmt: skip
    """The result, and the log-sum-exp if it is asked for."""
    cache = _cache(q, k_cache, v_cache, lengths, extra, rows, leftpad, table, checking)
    if q.shape[1] == 0:
        return _results_like(q, with_lse)
    left, right = UNLIMITED if left < 0 else left, UNLIMITED if right < 0 else right
    scale = q.shape[3] ** -0.5 if scale is None else scale
    scoring = Scoring(scale, softcap, _dense(slopes), left, right)
    if (machine := machine_of(q.device)) is None:
        with torch.autocast(q.device.type, enabled=False):
            return list(reference.attend(q, cache, scoring, splits)[: 1 + with_lse])
    plan = plans.plan_for(shape_of(q, cache, left), machine, splits, packed)
    with _current(q.device):
        out, lse = _launch().attend(_dense(q), cache, scoring, plan, with_lse, machine.hopper)
    return [out, lse] if with_lse else [out]


def append(
    q: Tensor, k_cache: Tensor, v_cache: Tensor, lengths: Tensor | None, extra: int,
    rows: Tensor | None, leftpad: Tensor | None, table: Tensor | None, k: Tensor, v: Tensor,
    cos: Tensor | None, sin: Tensor | None, interleaved: bool, advancing: bool, checking: bool,
) -> Tensor:  # fmt: skip
    """The rotated queries; without rotary tables, an empty tensor."""
    cache = _cache(q, k_cache, v_cache, lengths, extra, rows, leftpad, table, checking)
    rotary = None
    if cos is not None and sin is not None:
        rotary = Rotary(cos.contiguous(), sin.contiguous(), interleaved, advancing)
    if (machine := machine_of(q.device)) is None:
        turned = reference.append(q, cache, k, v, rotary)
    else:
        with _current(q.device):
            turned = _launch().append(
                _dense(q), cache, _dense(k), _dense(v), rotary, machine.hopper
            )
    return turned if rotary else q.new_empty(0)


def _cache(
    q: Tensor, k: Tensor, v: Tensor, lengths: Any, extra: int, rows: Any, leftpad: Any, table: Any,
    checking: bool,
) -> Cache:  # fmt: skip
    cache = Cache(k, v, _dense(lengths), extra, _dense(rows), _dense(leftpad), _dense(table))
    if checking:
        check_bounds(cache, len(q))
    return cache


def _dense(x: Any) -> Any:
    """With a last stride of 1."""
    return x if x is None or x.stride(-1) == 1 else x.contiguous()


def _current(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    """Triton launches on the current GPU."""
    if device.type == "cuda" and device.index != torch.cuda.current_device():
        return torch.cuda.device(device)
    return contextlib.nullcontext()


@functools.cache
def _launch() -> Any:
    from ..kernels.split_kv import launch

    return launch


def _results_like(q: Tensor, with_lse: bool) -> list[Tensor]:
    lse = q.new_empty((q.shape[0], q.shape[2], q.shape[1]), dtype=torch.float32)
    return [q.new_empty(q.shape), lse][: 1 + with_lse]


attend_operator = torch.library.custom_op("labkit::attend_to_cache", attend, mutates_args=())
attend_operator.register_fake(lambda q, *rest: _results_like(q, with_lse=rest[-2]))
append_operator = torch.library.custom_op(
    "labkit::append_to_cache", append, mutates_args=("k_cache", "v_cache")
)
append_operator.register_fake(lambda q, *rest: q.new_empty(0 if rest[-5] is None else q.shape))
