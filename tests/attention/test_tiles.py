"""The tiles that only large calls get: those that load by TMA, and those of a crowded GPU."""

import math

import pytest
import torch
from attention_support import check_call, in_form, ints, normal, use_path
from support import KERNEL_DEVICE

from labkit.attention import eager, flash_attn_with_kvcache
from labkit.kernels.split_kv import plans
from labkit.kernels.split_kv.tiles import Machine, Shape

H100 = Machine(132, True)


def h100_plan(heads, kv_heads, dim, keys, batch, latent=0):
    shape = Shape(batch, 1, heads, kv_heads, dim, keys, False, False, latent=latent)
    return plans.plan_for(shape, H100, 0, None)


@pytest.fixture
def force(monkeypatch):
    """Give every call one plan. A GPU before Hopper has neither TMA nor the room for these."""
    use_path("kernel", monkeypatch)
    if KERNEL_DEVICE.type == "cuda" and not eager.machine_of(KERNEL_DEVICE).hopper:
        pytest.skip("needs Hopper")
    with torch.device(KERNEL_DEVICE):
        yield lambda plan: monkeypatch.setattr(eager.plans, "plan_for", lambda *_: plan)


@pytest.mark.parametrize(("workers", "balanced"), [(1, False), (3, False), (4, True)])
@pytest.mark.parametrize("latent", [0, 512])
def test_tma_reads_no_dead_slot(force, latent, workers, balanced):
    plan = h100_plan(64, 1, 64, 2**17, 132, latent)
    assert plan.tile.tma
    force(plan._replace(workers=workers, balanced=balanced, interleaved=workers == 3))
    (q, k, v), given = in_form("latent" if latent else "sinks", 4, 1, 64, 300)
    pads, lengths = (0, 70, 0, 3), (300, 201, 0, 4)
    for cache in (k, v):
        for row, pad, length in zip(cache, pads, lengths, strict=True):
            row[:pad] = row[length:] = math.nan
    check_call(q, k, v, **given, cache_seqlens=ints(*lengths), cache_leftpad=ints(*pads))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_wide_tile_follows_scores_that_keep_rising(force, dtype):
    """Some heads outgrow their lagging maximum in every block, some at times, and some never."""
    force(h100_plan(64, 1, 64, 2**17, 132, latent=512))
    inputs, given = in_form("latent", 1, 1, 64, 600)
    slopes = torch.logspace(-3, 0, 64)[torch.randperm(64)]
    check_call(*(x.to(dtype) for x in inputs), qv=given["qv"].to(dtype), alibi_slopes=slopes)


def test_a_wide_tile_follows_a_small_rise_of_a_huge_maximum(force):
    """The scores are 2**27 + 16 and then 2**27 + 32. A weight of 2**16 would overflow float16."""
    force(h100_plan(64, 1, 64, 2**17, 132, latent=512))
    q, k = torch.zeros(1, 1, 64, 64).half(), torch.zeros(1, 128, 1, 64).half()
    q[..., :2] = torch.tensor([8192, 1])
    k[..., :2] = torch.tensor([16384, 16])
    k[:, 64:, :, 1] = 32
    v, qv = torch.ones(1, 128, 1, 512).half(), torch.zeros(1, 1, 64, 512).half()
    out = flash_attn_with_kvcache(q, k, v, qv=qv, softmax_scale=math.log(2))
    assert torch.equal(out, torch.ones_like(out))


@pytest.mark.parametrize("layout", ["odd start", "odd stride", "one slot repeated"])
def test_a_cache_that_tma_cannot_read_is_loaded_without_it(force, layout):
    force(h100_plan(64, 1, 64, 2**17, 132))
    q, k, v = normal(2, 1, 64, 1, 64, 150)
    if layout == "one slot repeated":
        k = k[:, :1].expand_as(v)
    else:
        width, start = (72, 1) if layout == "odd start" else (65, 0)
        k = k.new_empty(2, 150, 1, width)[..., start : start + 64].copy_(k)
    check_call(q, k, v)


@pytest.mark.parametrize(
    ("layout", "batch", "keys_and_warps"),
    [
        ((32, 8, 64), 20, (64, 2)),
        ((32, 8, 64), 40, (32, 1)),
        ((64, 8, 128), 40, (16, 1)),
        ((16, 8, 256), 40, (16, 2)),
    ],
)
def test_programs_that_outnumber_the_sms_get_smaller_tiles(force, layout, batch, keys_and_warps):
    heads, kv_heads, dim = layout
    plan = h100_plan(*layout, 640, batch)
    assert (plan.tile.n, plan.tile.warps) == keys_and_warps
    force(plan)
    check_call(*normal(1, 1, heads, kv_heads, dim, 150))
