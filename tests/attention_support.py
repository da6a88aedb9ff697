"""Inputs for the attention tests, and a dense float64 oracle that shares no code with labkit."""

import math
import random

import pytest
import torch
from support import CPU, KERNEL_DEVICE

from labkit.attention import eager, flash_attn_with_kvcache
from labkit.kernels.split_kv.plans import plan_for
from labkit.kernels.split_kv.tiles import Machine

INF = math.inf
FP8 = torch.float8_e4m3fn
FORMS = ["fp8", "sinks", "latent"]


def hopper_plan(shape, machine, *choices):
    """Hopper's tiles, without its dependent launches, which cannot be interpreted."""
    return plan_for(shape, machine._replace(hopper=True), *choices)


def use_path(path, monkeypatch):
    if path == "kernel":
        pytest.importorskip("triton")
        if KERNEL_DEVICE == CPU:
            monkeypatch.setattr(eager, "machine_of", lambda device: Machine(6, False))
            monkeypatch.setattr(eager.plans, "plan_for", hopper_plan)


def ints(*values):
    return torch.tensor(values, dtype=torch.int32)


def ramp(batch=1, queries=1, heads=1, kv_heads=1, dim=64, capacity=512, dtype=torch.float16):
    """q = 0, K = 1 and V = slot + 1, so that a result is the mean of the visible slots, plus 1."""
    k = torch.ones(batch, capacity, kv_heads, dim, dtype=dtype)
    v = (k * torch.arange(1, capacity + 1).view(-1, 1, 1)).to(dtype)
    return torch.zeros(batch, queries, heads, dim, dtype=dtype), k, v


def normal(batch=1, queries=1, heads=1, kv_heads=1, dim=64, capacity=512, dtype=torch.float16):
    caches = torch.randn(2, batch, capacity, kv_heads, dim).to(dtype)
    return torch.randn(batch, queries, heads, dim).to(dtype), *caches


def in_form(form, batch, queries, heads, capacity):
    """The inputs and the further arguments of a plain call in one of `FORMS`."""
    q, k, v = normal(batch, queries, heads, 1, 64, capacity, torch.bfloat16)
    if form == "fp8":
        k_descale, v_descale = 0.5 + torch.rand(2, batch, 1)
        return (q, k.to(FP8), v.to(FP8)), {"k_descale": k_descale, "v_descale": v_descale}
    if form == "latent":
        qv, _, v = normal(batch, queries, heads, 1, 512, capacity, torch.bfloat16)
        return (q, k, v), {"qv": qv}
    return (q, k, v), {"sinks": torch.randn(heads)}


def assert_values(out, expected):
    """Every channel is within one unit in the last place; zeros are exact."""
    expected = torch.tensor(expected, dtype=torch.float64).view(-1, 1)
    ulp = torch.finfo(out.dtype).eps * 2 ** expected.abs().log2().floor()
    found = out.double().reshape(len(expected), -1)
    assert ((found - expected).abs() <= ulp).all(), found[:, 0]


def assert_lse(lse, expected):
    assert lse.dtype == torch.float32
    expected = torch.as_tensor(expected, dtype=torch.float64).flatten()
    torch.testing.assert_close(lse.double().flatten(), expected, atol=1e-3, rtol=1e-6)


def rotated(x, position, cos, sin, interleaved):
    """x [heads, D] at one position, as a product of complex numbers."""
    half, y = cos.shape[1], x.double().clone()
    pairs = (
        torch.arange(2 * half).view(half, 2)
        if interleaved
        else torch.arange(2 * half).view(2, half).T
    )
    turn = torch.complex(cos[position].double(), sin[position].double())
    y[:, pairs] = torch.view_as_real(torch.view_as_complex(y[:, pairs].contiguous()) * turn)
    return y.to(x.dtype)


def stored(x, dtype, descale):
    """x [heads, D] as a cache of `dtype` keeps it. In fp8 that is the nearest of all its values."""
    if dtype != FP8:
        return x
    codes = torch.arange(127, dtype=torch.uint8)  # from 0 to 448
    codes = torch.cat([codes[::2], codes[1::2]])  # a tie goes to the even code
    scaled = x.float() / descale[:, None]
    distance = (scaled.abs().clamp(max=500)[..., None] - codes.view(FP8).double()).abs()
    return (codes[distance.argmin(-1)] + 128 * (scaled < 0).byte()).view(FP8)


def oracle(q, k_cache, v_cache, precision=torch.float64, **given):
    """(out, lse, k_cache, v_cache) after the call, with the arithmetic in `precision`."""
    get = given.get
    (batch, queries, heads, dim), k_cache, v_cache = q.shape, k_cache.clone(), v_cache.clone()
    table = get("block_table", get("page_table"))
    size = k_cache.shape[1]
    capacity = size if table is None else size * table.shape[1]
    left, right = (-1 if side >= capacity else side for side in get("window_size", (-1, -1)))
    right = 0 if get("causal") else right
    turning = get("rotary_cos"), get("rotary_sin"), get("rotary_interleaved", True)
    kv_heads, v_dim = v_cache.shape[2:]
    out = torch.zeros(batch, queries, heads, v_dim, dtype=precision)
    lse = torch.full((batch, heads, queries), INF)
    k_descale, v_descale = (get(f"{x}_descale", torch.ones(batch, kv_heads)) for x in "kv")
    scale = get("softmax_scale", (dim + v_dim * ("qv" in given)) ** -0.5)

    def of_row(name, b, default):
        value = get(name, default)
        return int(value[b]) if torch.is_tensor(value) else default if value is None else value

    for b in range(batch):
        slots = torch.arange(capacity)
        if table is None:
            rows, within = torch.full_like(slots, of_row("cache_batch_idx", b, b)), slots
        else:
            rows, within = table[b, slots // size].long(), slots % size
        end = length = of_row("cache_seqlens", b, capacity)
        query = q[b].clone()
        for key, value in zip(get("k")[b], get("v")[b], strict=True) if "k" in given else ():
            key = key if turning[0] is None else rotated(key, end, *turning)
            k_cache[rows[end], within[end]] = stored(key, k_cache.dtype, k_descale[b])
            v_cache[rows[end], within[end]] = stored(value, v_cache.dtype, v_descale[b])
            end += 1
        for i in range(queries if turning[0] is not None else 0):
            query[i] = rotated(q[b, i], length + i * (left >= 0 or right >= 0), *turning)
        j = slots[of_row("cache_leftpad", b, 0) : end]
        keys, values = (
            (cache[rows[j], within[j]].double() * descale[b, :, None])
            .repeat_interleave(heads // kv_heads, 1)
            .to(precision)
            for cache, descale in ((k_cache, k_descale), (v_cache, v_descale))
        )
        s = torch.einsum("ihd,jhd->hij", query.to(precision), keys * scale)
        if "qv" in given:
            s = s + torch.einsum("ihd,jhd->hij", get("qv")[b].to(precision), values * scale)
        if cap := get("softcap"):
            s = cap * (s / cap).tanh()
        x = torch.arange(end - queries, end)[:, None]
        if "alibi_slopes" in given:
            s = s - (get("alibi_slopes").expand(batch, -1)[b, :, None, None] * (x - j).abs()).to(s)
        visible = ((j >= x - left) | (left < 0)) & ((j <= x + right) | (right < 0))
        s, some = s.masked_fill(~visible, -INF), visible.any(1)
        if "sinks" in given:
            s = torch.cat([s, get("sinks").to(s)[:, None, None].expand(-1, queries, 1)], -1)
            values, some = torch.cat([values, values.new_zeros(1, heads, v_dim)]), some | True
        out[b, some] = torch.einsum("hij,jhd->ihd", s[:, some].softmax(-1), values)
        lse[b][:, some] = s[:, some].logsumexp(-1).float()
    return out, lse, k_cache, v_cache


def check_call(q, k_cache, v_cache, call=flash_attn_with_kvcache, **given):
    """FlashAttention's rule: at most 3 times (5 with ALiBi) the error of plain low precision."""
    exact, lse, k_after, v_after = oracle(q, k_cache, v_cache, **given)
    low = oracle(q, k_cache, v_cache, q.dtype, **given)[0]
    rounded = exact.to(q.dtype).double()
    # With a handful of results, plain low precision can be exact by chance: allow one rounding.
    plain = max((low - rounded).abs().max(), torch.finfo(q.dtype).eps * exact.abs().max() / 3)
    limit = (5 if "alibi_slopes" in given else 3) * plain + 1e-5
    assert exact.abs().max() > 2 * limit or not exact.any(), "zeros would pass"
    inputs = {name: x.clone() for name, x in {"q": q, **given}.items() if torch.is_tensor(x)}

    out, found = call(q, k_cache, v_cache, **given, return_softmax_lse=True)
    assert (out.shape, out.dtype, found.shape) == (exact.shape, q.dtype, lse.shape)
    assert (out - rounded).abs().max() <= limit
    assert not out.transpose(1, 2)[lse == INF].any()
    last_place = torch.finfo(q.dtype).eps * ("rotary_cos" in given)  # rounding the turned q and k
    torch.testing.assert_close(found, lse, atol=1e-3 + 2 * last_place, rtol=1e-6)
    close = {"equal_nan": True, "atol": last_place / 8}
    torch.testing.assert_close(k_cache.float(), k_after.float(), rtol=last_place, **close)
    torch.testing.assert_close(v_cache.float(), v_after.float(), rtol=0, atol=0, equal_nan=True)
    for name, before in inputs.items():
        assert torch.equal({"q": q, **given}[name], before), f"{name} changed"
    return out


def random_call(seed, form=None):
    """Dead slots hold NaN. A call of one of `FORMS` may have sinks too."""
    rng = random.Random(seed)
    torch.manual_seed(seed)
    pick, maybe = rng.choice, lambda share=0.35: rng.random() < share
    batch, queries, kv_heads = pick([1, 2, 3, 5]), pick([1, 1, 2, 5, 19]), pick([1, 2])
    heads, dim = kv_heads * pick([1, 2, 3, 8]), pick([8, 16, 40, 59, 64, 128, 160, 256])
    if form == "fp8":
        dim += dim % 2
    elif form == "latent":
        dim = min(dim, 64)
    dtype, paged, new = (
        pick([torch.float16, torch.bfloat16]),
        maybe(),
        maybe(0.5) * pick([1, queries, 3]),
    )
    size = pick([1, 7, 16, 256]) if paged else pick([24, 130, 400])
    pages = -(-pick([24, 300]) // size) if paged else 1
    capacity, rows = size * pages, batch * pages + 2
    q, k, v = normal(rows, queries, heads, kv_heads, dim, size, dtype)
    q = q[:batch]
    given = {"num_splits": pick([0, 0, 1, 2, 5]), "pack_gqa": pick([None, True, False])}
    if form == "latent":
        qv, _, v = normal(rows, queries, heads, kv_heads, pick([512, 512, 200, 64, 9]), size, dtype)
        given["qv"] = qv[:batch] if maybe(0.7) else qv[:batch].mT.contiguous().mT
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
    k[dead] = v[dead] = math.nan

    if new:
        given["k"], given["v"] = torch.randn(2, batch, new, kv_heads, dim).to(dtype)
        if form == "latent":
            given["v"] = torch.randn(batch, new, kv_heads, v.shape[3]).to(dtype)
        # The interpreter cuts a turned key short in bfloat16, which can move it by a step of fp8.
        if dim >= 16 and maybe(0.7) and (form, dtype) != ("fp8", torch.bfloat16):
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
    if form == "sinks" or (form and maybe()):
        given["sinks"] = torch.randn(heads).to(pick([torch.float32, torch.float64, dtype]))
    if form == "latent" and maybe():
        k, v = torch.cat([k, v], -1).split([dim, v.shape[3]], -1)  # as engines keep them
    if form == "fp8":
        k, v = k.to(FP8), v.to(FP8)
        for name in ("k_descale", "v_descale"):
            shape = pick([(batch, kv_heads), (batch, kv_heads), (kv_heads,), (), None])
            if shape is not None:
                given[name] = (0.5 + torch.rand(shape)).expand(batch, kv_heads)
    return (q, k, v), given
