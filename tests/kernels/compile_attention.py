"""Compile decode calls for a GPU that need not be here; print each kernel's facts as JSON.

A program of its own, because the test process may have Triton's interpreter switched on.
"""

import contextlib
import io
import json
import re
import sys

import torch
import triton

from labkit.attention import eager, flash_attn_with_kvcache
from labkit.kernels.offline import compiling_for
from labkit.kernels.split_kv import launch, tiles

capability, facts, variants = int(sys.argv[1]), [], set()


def compile_only(kernel, grid, tensors, numbers, constants, per_sm=0, **options):
    with compiling_for(capability), contextlib.redirect_stdout(io.StringIO()) as log:
        compiled = kernel.warmup(*tensors, *numbers, *constants, grid=grid, **options)
    variants.add(compiled.hash)
    ptx = re.sub(r"//.*", "", compiled.asm["ptx"])
    before, waits, _ = ptx.partition("griddepcontrol.wait")
    facts.append({
        "name": compiled.name,
        "shared": compiled.metadata.shared,
        "waits": bool(waits),
        "early": sorted(set(re.findall(r"(?:ld|st|cp\.async\S*)\.global", before))),
        "wide_loads": bool(re.search(r"cp\.async\.cg\.shared\.global.*0x10|cp\.async\.bulk", ptx)),
        "ballot": [ptx.count(step) for step in (".reg .pred ballot", "ballot, %", "bar.red.or")],
        "serialised": "C7515" in log.getvalue(),  # ptxas then waits after every single wgmma
    })  # fmt: skip


def call(batch, queries, dim, capacity, page=0, everything=False, form=None, **given):
    q = torch.empty(batch, queries, 16, dim, dtype=torch.bfloat16)
    k = v = q.new_empty(batch, page or capacity, 2, dim)
    if form == "fp8":
        k = v = torch.empty_like(k, dtype=torch.float8_e4m3fn)
        given |= dict.fromkeys(["k_descale", "v_descale"], torch.ones(batch, 2))
    if form == "latent":
        v = k.new_empty(*k.shape[:3], 512)
        given |= {"qv": q.new_empty(*q.shape[:3], 512), "sinks": torch.ones(16)}
    given.setdefault("cache_seqlens", torch.zeros(batch, dtype=torch.int32))
    if page:
        given["page_table"] = torch.zeros(batch, capacity // page, dtype=torch.int32)
    if everything:
        given |= {"k": q[:, :, :2], "v": given.get("qv", q)[:, :, :2]}
        given |= dict.fromkeys(["rotary_cos", "rotary_sin"], q.new_empty(capacity, 16))
        given |= {"softcap": 30, "alibi_slopes": torch.ones(16), "return_softmax_lse": True}
    flash_attn_with_kvcache(q, k, v, **given)


triton.knobs.nvidia.dump_ptxas_log = True
launch.launch = compile_only
eager.machine_of = lambda device: tiles.Machine(132, capability == 90)
call(1, 1, 72, 4096, everything=True)
call(32, 16, 128, 2**16, page=16)
call(32, 16, 256, 2**16, page=5, everything=True)
call(1, 16, 128, 2**14)
call(1, 1, 72, 4096, everything=True, cache_seqlens=100)  # with no index to read, it waits late
call(32, 8, 64, 2**12, page=16, everything=True, form="latent")
if capability == 90:
    call(32, 8, 64, 2**12, everything=True, form="latent")
    call(2, 1, 64, 2**12, page=1, everything=True, form="latent")
    call(1, 1, 128, 2**14, everything=True, form="fp8")
for queries in (1, 300):
    q, cache = (torch.empty(8, n, 8, 64, dtype=torch.bfloat16) for n in (queries, 4096))
    seen = torch.ones(8, queries, 4096, dtype=torch.bool)
    eager.attend(
        q, cache, cache, None, 4096, *[None] * 6, 30, None, -1, -1, 0, None, False, mask=seen
    )

variants.clear()
recorded = list(facts)
for length in range(1, 301):
    call(1, 1, 64, 512, cache_seqlens=length)
in_one_cache = len(variants)
for length in range(1, 301):
    call(1, 1, 64, length, cache_seqlens=None)
print(json.dumps({"kernels": recorded, "variants": [in_one_cache, len(variants)]}))
