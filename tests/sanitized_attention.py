"""Decode calls for compute-sanitizer to watch, each also with indices that are out of range."""

import torch
from attention_support import FORMS, in_form, ints, normal, random_call

from labkit.attention import eager, flash_attn_with_kvcache
from labkit.kernels.split_kv import plans


def attend(inputs, given):
    given = {name: x.cuda() if torch.is_tensor(x) else x for name, x in given.items()}
    inputs = [x.cuda() for x in inputs]
    flash_attn_with_kvcache(*inputs, **given, return_softmax_lse=True)[0].cpu()
    for name, x in given.items():
        for wrong in (-1, 2**31 - 1) if torch.is_tensor(x) and x.dtype == torch.int32 else ():
            changed = given | {name: torch.full_like(x, wrong)}
            flash_attn_with_kvcache(*inputs, **changed, return_softmax_lse=True)[0].cpu()


for seed in range(12):
    attend(*random_call(seed))
for form in FORMS:
    for seed in range(100, 104):
        attend(*random_call(seed, form))
for queries in (1, 3):  # a mask with holes, whose last block is cut short
    q, k, v = (x.cuda() for x in normal(2, queries, 4, 2, 64, 131))
    seen = torch.rand(2, queries, 131, device="cuda") < 0.7
    arguments = (None, 131, *[None] * 6, 0.0, None, -1, -1, 0, None, False)
    eager.attend(q, k, v, *arguments, mask=seen)[0].cpu()
for queries, tile, paged in [(1, (16, 64, 4, 5, True), True), (16, (128, 64, 8, 3), False)]:
    plan = plans.Plan(8, plans.Tile(*tile), 128, 1, 5, True, plans.Merge(2, 4, 128, 1), per_sm=1)
    eager.plans.plan_for = lambda *_, plan=plan: plan
    q, k, v = normal(3, queries, 8, 1, 128, 640)
    given = {"cache_seqlens": ints(640, 0, 77), "causal": True}
    if paged:
        k, v = (x.view(-1, 16, 1, 128) for x in (k, v))
        given["page_table"] = torch.randperm(120).int().view(3, 40)
    attend((q, k, v), given)
if eager.machine_of(torch.device("cuda", 0)).hopper:  # the tile that loads by TMA
    tile = plans.Tile(64, 64, 8, 2, tma=True, wide=True)
    plan = plans.Plan(64, tile, 512, 1, 3, True, plans.Merge(2, 4, 128, 1))
    eager.plans.plan_for = lambda *_: plan
    inputs, given = in_form("latent", 3, 1, 64, 300)
    attend(inputs, given | {"cache_seqlens": ints(300, 0, 77)})
print("calls made")
