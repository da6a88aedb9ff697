"""Compile the decoder's kernels and a probe for a GPU that need not be here; print their facts."""

import json
import sys

import torch
from triton.runtime.jit import JITFunction

from labkit.decoder.cache import stored_as
from labkit.kernels import probes
from labkit.kernels.decoder import fused
from labkit.kernels.decoder.stored import Stored
from labkit.kernels.offline import compiling_for

facts = []


def compile_only(kernel, grid):
    def run(*args, **options):
        with compiling_for(int(sys.argv[1])):
            compiled = kernel.warmup(*args, grid=grid, **options)
        facts.append(
            {"name": compiled.name, "shared": compiled.metadata.shared, "ptx": compiled.asm["ptx"]}
        )

    return run


JITFunction.__getitem__ = compile_only
x, lengths = torch.empty(2, 576, dtype=torch.bfloat16), torch.zeros(2, dtype=torch.int32)
fused.add_norm(x, x, x[0], 1e-5)
fused.swiglu(x)
for bits, dim in ((8, 256), (4, 64)):
    data = torch.empty(2, 2, 3, 999, stored_as(dim, bits, x.dtype)[0], dtype=torch.int8)
    stored, qkv = Stored(data, data[..., 0].float(), bits), x.new_empty(2, 1, 15, dim)
    fused.rotate_and_store(qkv, torch.empty(999, 2, dim // 2), stored, lengths)
    fused.attend_stored(qkv[:, 0, :9], stored, lengths)
probes.shared_stream(torch.empty(probes.STREAM_BLOCK, dtype=torch.int32), lengths.long(), 2)
print(json.dumps(facts))
