"""Compile one tiered step for a GPU that need not be here; print each kernel's facts as JSON.

A program of its own, because the test process may have Triton's interpreter switched on.
"""

import json
import re
import sys

import torch

from labkit.hrm import HRM, TRM, MemoryTierManager, TieredHRM, on_chip_step, tiered, tiers
from labkit.kernels.hrm.fused import FusedOps
from labkit.kernels.offline import compiling_for

capability, batch_size, length = map(int, sys.argv[1:4])
kind = sys.argv[4]  # hrm, trm_mlp, or on_chip for a TRM on that kernel
facts = []


def start(self, kernel, grid, args, options):
    with compiling_for(capability):
        compiled = kernel.warmup(*args, grid=grid, **options)
    assert not any(isinstance(argument, tuple) for argument in args)  # Triton 3.6 cannot launch it
    ptx = re.sub(r"//.*", "", compiled.asm["ptx"])
    before, waits, _ = ptx.partition("griddepcontrol.wait")
    facts.append({
        "name": compiled.name,
        "shared": compiled.metadata.shared,
        "policies": sorted(set(re.findall(r"L2::(evict_(?:first|last))", ptx))),
        "waits": bool(waits),
        "stores_before_waiting": bool(waits) and "st.global" in before,
    })  # fmt: skip


FusedOps.start = start
tiered.runs_triton = lambda device: True
tiered.is_hopper = tiers.is_hopper = lambda device: capability == 90
shape = {"seq_len": length, "vocab_size": 11, "puzzle_emb_ndim": 512}
shape |= {"H_layers": 1, "L_layers": 1, "H_cycles": 1, "L_cycles": 1}
model = HRM(shape) if kind == "hrm" else TRM(shape | {"mlp_t": kind == "trm_mlp"})
model = TieredHRM(model, tiers=MemoryTierManager(model, sram_bytes=2**30))
batch = {"inputs": torch.zeros(batch_size, length, dtype=torch.int32)}
batch["puzzle_identifiers"] = batch["inputs"][:, 0]
step = on_chip_step(model, batch) if kind == "on_chip" else model
step(model.initial_carry(batch), batch)
print(json.dumps(facts))
