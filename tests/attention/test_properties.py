"""Random combinations of every argument, against the float64 oracle."""

import random
from math import nan

import pytest
import torch
from attention_support import check_call, ints, normal, use_path
from support import KERNEL_DEVICE

from labkit.attention import operators
from labkit.kernels.split_kv import plans


def random_call(seed):
    """Dead slots hold NaN."""
    rng = random.Random(seed)
    torch.manual_seed(seed)
    pick, maybe = rng.choice, lambda share=0.35: rng.random() < share
    batch, queries, kv_heads = pick([1, 2, 3, 5]), pick([1, 1, 2, 5, 19]), pick([1, 2])
    heads, dim = kv_heads * pick([1, 2, 3, 8]), pick([8, 16, 40, 59, 64, 128, 160, 256])
    dtype, paged, new = pick([torch.float16, torch.bfloat16]), maybe(), maybe(0.5) * pick([1, queries, 3])
    size = pick([1, 7, 16, 256]) if paged else pick([24, 130, 400])
    pages = -(-pick([24, 300]) // size) if paged else 1
    capacity, rows = size * pages, batch * pages + 2
    q, k, v = normal(rows, queries, heads, kv_heads, dim, size, dtype)
    q = q[:batch]
    given = {"num_splits": pick([0, 0, 1, 2, 5]), "pack_gqa": pick([None, True, False])}
    given["causal"] = maybe(0.5)

    longest = capacity - max(new, queries)
    lengths = [pick([0, 1, longest, rng.randint(0, longest), rng.randint(0, longest)]) for _ in q]
    if maybe(0.2):
        lengths = lengths[:1] * batch
        given["cache_seqlens"] = lengths[0]
    else:
        given["cache_seqlens"] = ints(*lengths)
    table, pads = torch.randperm(rows)[: batch * pages].int().view(batch, pages), [0] * batch
    if paged:
        given[pick(["block_table", "page_table"])] = table
    elif maybe(0.5):
        given["cache_batch_idx"] = table[:, 0]
    else:
        table = torch.arange(batch)[:, None]
    if not paged and maybe():
        pads = [rng.randint(0, length) for length in lengths]
        given["cache_leftpad"] = ints(*pads)
    dead = torch.ones(rows, size, dtype=torch.bool)
    for b in range(batch):
        slots = torch.arange(pads[b], lengths[b])
        dead[table[b, slots // size], slots % size] = False
    k[dead] = v[dead] = nan

    if new:
        given["k"], given["v"] = torch.randn(2, batch, new, kv_heads, dim).to(dtype)
        if dim >= 16 and maybe(0.7):
            angles = 6.3 * torch.rand(capacity, 8 * rng.randint(1, dim // 16))
            given |= {"rotary_cos": angles.cos().to(dtype), "rotary_sin": angles.sin().to(dtype)}
            given["rotary_interleaved"] = maybe(0.5)
    if maybe():
        given["window_size"] = (pick([-1, 0, 9, 100, capacity]), pick([-1, 0, 2, capacity]))
    if maybe():
        given["softcap"] = pick([1.5, 30])
    if maybe():
        given["softmax_scale"] = pick([0.05, 0, -0.1])
    if maybe():
        given["alibi_slopes"] = 0.3 * torch.rand(pick([(heads,), (batch, heads)]))
    if maybe():
        k, v = (x.transpose(1, 2).contiguous().transpose(1, 2) for x in (k, v))
    if maybe(0.2):
        q = q.mT.contiguous().mT
    return (q, k, v), given


@pytest.mark.parametrize("seed", range(60))
def test_any_combination_matches_the_oracle(path, seed):
    inputs, given = random_call(seed)
    check_call(*inputs, **given)


@pytest.mark.parametrize("seed", range(10))
def test_float32_on_a_cpu(seed):
    def widen(x):
        return x.float() if torch.is_tensor(x) and x.is_floating_point() else x

    inputs, given = random_call(seed)
    check_call(*map(widen, inputs), **{name: widen(x) for name, x in given.items()})


@pytest.mark.parametrize("workers", [1, 2, 3, 7, 40])
@pytest.mark.parametrize("lengths", [(700, 3, 0, 64, 65, 0), (0, 0, 1, 0), (256,) * 4, (9, 700)])
def test_the_balanced_schedule_covers_every_key_once(monkeypatch, workers, lengths):
    use_path("kernel", monkeypatch)
    plan = plans.Plan(2, plans.Tile(16, 32, 4, 2), workers, True, plans.Merge(2, 4, 16, 1))
    monkeypatch.setattr(operators.plans, "plan_for", lambda *_: plan)
    with torch.device(KERNEL_DEVICE):
        inputs = normal(len(lengths), 3, 2, 1, 32, 700)
        check_call(*inputs, cache_seqlens=ints(*lengths), causal=True)
