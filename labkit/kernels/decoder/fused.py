"""The functions of `reference`, on Triton kernels. Tensors are contiguous, and 16-bit."""

from __future__ import annotations

import functools

import torch
from torch import Tensor

from ..launcher import fix_cache_keys, launch
from ..sizes import ceil_div, power_of_two
from ..split_kv.plans import ENTRY_TAIL
from . import plans, reference
from .attention import attend_step_kernel
from .heads import store_kv_kernel
from .operands import Matrix, Norm, Positions, dependent_launch
from .pointwise import add_norm_kernel, pick_kernel, swiglu_kernel
from .projection import matmul_kernel, matvec_kernel
from .stored import Stored

_SWIGLU_BLOCK = 1024  # columns for each program
_STORE_HEADS = 8  # heads for each program
_PICK_BLOCK = 8192  # logits at a time: eight for each of 1,024 threads
_MERGED_FLOATS = 8192  # at a time
_LINE_BYTES = 128

fix_cache_keys(store_kv_kernel, attend_step_kernel, matvec_kernel, matmul_kernel)


def add_norm(
    x: Tensor, delta: Tensor | None, gain: Tensor, eps: float, dependent: bool = False
) -> Tensor:
    out = torch.empty_like(x)
    block = power_of_two(len(gain), 1024)
    launch(
        add_norm_kernel,
        (len(x), 1, 1),
        (x, delta, gain, out),
        (),
        (len(gain), eps, block, dependent),
        num_warps=8 if block > 2048 else 4,
        launch_pdl=dependent,
    )
    return out


def swiglu(gate_up: Tensor) -> Tensor:
    rows, width = len(gate_up), gate_up.shape[1] // 2
    out = gate_up.new_empty(rows, width)
    grid = (rows * ceil_div(width, _SWIGLU_BLOCK), 1, 1)
    launch(swiglu_kernel, grid, (gate_up, out), (), (width, _SWIGLU_BLOCK))
    return out


def project(
    x: Tensor,
    matrix: Matrix,
    norm: Norm | None = None,
    gated: bool = False,
    add_to: Tensor | None = None,
) -> Tensor:
    rows, inputs = matrix.weight.shape
    sizes = plans.Projection(rows, inputs, matrix.weight.itemsize, gated, add_to is not None)
    out = x.new_empty(len(x), rows // 2 if gated else rows) if add_to is None else add_to
    if len(x) == 1:
        _matvec(x, matrix, norm, out, sizes)
    else:
        normed = x if norm is None else add_norm(x, None, *norm, dependent_launch.get())
        _matmul(normed, matrix, out, sizes)
    return out


def _matvec(x: Tensor, matrix: Matrix, norm: Norm | None, out: Tensor, p: plans.Projection) -> None:
    tile = plans.matvec(p)
    gain, eps = norm or (None, 0.0)
    prefetched = max(0, min(tile.prefetch_bytes, matrix.weight.nbytes - tile.prefetch_from))
    bytes_each = prefetched // (plans.PREFETCHERS * _LINE_BYTES) * _LINE_BYTES
    dependent = dependent_launch.get()
    launch(
        matvec_kernel,
        (ceil_div(p.rows, tile.rows), 1, 1),
        (x, gain, *matrix, out),
        (out.shape[1], eps, tile.prefetch_from, bytes_each),
        (p.inputs, p.gated, p.adds, dependent, tile.rows, plans.WARP_COLUMNS * tile.warps),
        num_warps=tile.warps,
        launch_pdl=dependent,
    )


def _matmul(x: Tensor, matrix: Matrix, out: Tensor, p: plans.Projection) -> None:
    tile = plans.matmul(p, len(x))
    block_b = power_of_two(len(x), 8)
    slices = (tile.warps, tile.block_k // tile.warps)
    dependent = dependent_launch.get()
    launch(
        matmul_kernel,
        (ceil_div(p.rows, tile.rows), 1, 1),
        (x, *matrix, out),
        (*out.shape, min(tile.prefetch_bytes, p.inputs * p.itemsize)),
        (p.inputs, p.gated, p.adds, dependent, tile.rows, block_b, *slices),
        num_warps=tile.warps,
        num_stages=tile.stages,
        launch_pdl=dependent,
    )


def rotate_and_store(
    qkv: Tensor, stored: Stored, positions: Positions, norm: Norm | None = None
) -> None:
    batch, tokens, all_heads, dim = qkv.shape
    kv_heads, capacity = stored.data.shape[2:4]
    gains, eps = norm or (None, 0.0)
    launch(
        store_kv_kernel,
        (batch * tokens, ceil_div(all_heads, _STORE_HEADS), 1),
        (qkv, gains, positions.angles, stored.data, stored.scales, positions.lengths),
        (batch, tokens, capacity, eps),
        (all_heads - 2 * kv_heads, kv_heads, dim, stored.bits, _STORE_HEADS, power_of_two(dim)),
        num_warps=2,
    )


def attend_step(
    qkv: Tensor, stored: Stored, positions: Positions, norm: Norm | None = None
) -> Tensor:
    batch, all_heads, dim = qkv.shape
    if dim * stored.bits % 16:  # the kernel reads whole 16-bit words
        return reference.attend_step(qkv, stored, positions, norm)
    kv_heads, capacity = stored.data.shape[2:4]
    heads = all_heads - 2 * kv_heads
    group = heads // kv_heads
    plan = plans.attention(batch * kv_heads, dim, stored.bits, _sms(qkv.device))
    block_d = power_of_two(dim, 256 // stored.bits)  # a dot needs 16 words
    block_g = power_of_two(group)
    block_s = max(2, _MERGED_FLOATS // (block_g * block_d))
    out = qkv.new_empty(batch, heads, dim)
    workspace = qkv.new_empty(
        batch * heads * plan.splits, block_d + ENTRY_TAIL, dtype=torch.float32
    )
    gains, eps = norm or (None, 0.0)
    lengths, angles, finished = positions
    dependent = dependent_launch.get()
    launch(
        attend_step_kernel,
        (kv_heads, plan.splits, batch),
        (qkv, gains, angles, stored.data, stored.scales, lengths, finished, workspace, out),
        (capacity, plan.unsplit, eps),
        (
            heads, kv_heads, dim, stored.bits, dependent,
            power_of_two(group + 2, 16), plan.block_n, block_d, block_g, block_s, plan.stages,
        ),
        num_warps=plan.warps,
        num_stages=1,
        enable_fp_fusion=False,  # which would leave a huge score minus itself far from zero
        launch_pdl=dependent,
    )  # fmt: skip
    return out


def pick(logits: Tensor, out: Tensor) -> None:
    dependent = dependent_launch.get()
    pick_kernel[(len(logits),)](
        logits, out, logits.shape[1], _PICK_BLOCK, dependent, num_warps=32, launch_pdl=dependent
    )


@functools.cache
def _sms(device: torch.device) -> int:
    if device.type != "cuda":  # the interpreter
        return 16
    return torch.cuda.get_device_properties(device).multi_processor_count
