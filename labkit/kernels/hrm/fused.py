"""Launch the fused kernels. Nothing here waits for the device, so a step can be graph-captured."""

from __future__ import annotations

import itertools
import math
from typing import Any

import torch
import triton
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from .attention import attention_kernel, head_kernel
from .edges import begin_kernel, combine_kernel, read_out_kernel
from .layout import MLP_T_MOST_POSITIONS, EdgeWeights, Geometry, Slots, Stream
from .linear import linear_kernel
from .mlp_t import mlp_t_kernel, mlp_t_sum_kernel
from .reference import TorchOps
from .tiles import Plan, Tile

_FEW_ROWS = 1024  # up to here, the kernels around the levels take small tiles, to use more SMs
_READ_OUT_TILE_BYTES = 16384  # of the heads' weights, in one step of the loop
_SUMMED_CHANNELS = 8  # of mlp_t's parts, in one program; they fill a sector of L2
_REGISTERS_AN_SM = 65536
_MOST_REGISTERS = 255  # of one thread


class FusedOps(TorchOps):
    """`TorchOps` on Triton kernels. `hopper` allows bulk prefetch, `dependent` early launch."""

    def __init__(
        self,
        geometry: Geometry,
        positions: int,
        plan: Plan,
        *,
        hopper: bool = False,
        dependent: bool = False,
    ) -> None:
        super().__init__(geometry, positions)
        self.plan = plan
        self.hopper = hopper
        self.dependent = dependent
        self._directions = itertools.cycle((0, 1))

    def begin(
        self,
        weights: EdgeWeights,
        slots: Slots,
        inputs: Tensor,
        identifiers: Tensor | None,
        gain: float,
        max_steps: int,
    ) -> tuple[Slots, Tensor]:
        g, batch = self.geometry, len(inputs)
        rows = batch * self.positions
        z_H, z_L, x = (weights.table.new_empty(batch, self.positions, g.width) for _ in range(3))
        given = [_dense(t) for t in (inputs, identifiers, *slots)]
        out = Slots(
            _promoted(inputs, slots.inputs),
            None if identifiers is None else _promoted(identifiers, slots.identifiers),
            _promoted(slots.steps, slots.steps),
            _promoted(slots.halted, slots.halted),
            z_H,
            z_L,
        )
        tiling = self.row_tiling(rows)
        self.launch(
            begin_kernel, (triton.cdiv(rows, tiling["BM"]),),
            weights.table, weights.positions, weights.initial, *given, *out, x,
            rows, self.positions, max_steps, len(weights.table), gain,
            HIDDEN=g.hidden, WIDTH=g.width, VOCAB=g.vocab, PREFIX=g.prefix, BLANK=g.blank, **tiling,
        )  # fmt: skip
        return out, x.flatten(0, 1)

    def combine(self, a: Stream, b: Stream | None = None, x: Tensor | None = None) -> Tensor:
        g, out = self.geometry, torch.empty_like(a.values)
        tiling = self.row_tiling(len(out))
        self.launch(
            combine_kernel, (triton.cdiv(len(out), tiling["BM"]),),
            *a, *(b or (None, None)), x, out, len(out),
            WIDTH=g.width, EPS=g.eps, PARTIALS=self.plan.partials, **tiling,
        )  # fmt: skip
        return out

    def attend(self, h: Stream, weight: Tensor, policy: str) -> Tensor:
        g, tile = self.geometry, self.plan.attention
        if tile is None:
            return self._attend_whole_heads(h, weight, policy)
        epilogue = "scale" if g.theta is None else "rotary"
        qkv = self._linear(h.values, weight, h, epilogue, self.plan.qkv, policy).values
        out = qkv.new_empty(len(qkv), g.heads_width)
        programs = len(qkv) // self.positions * g.heads * triton.cdiv(self.positions, tile.m)
        blocks = TensorDescriptor.from_tensor(qkv, [tile.n, g.head_width]) if tile.tma else None
        self.launch(
            attention_kernel, (programs,), qkv, blocks, out, tile.trigger,
            T=self.positions, HEADS=g.heads, HEAD_DIM=g.head_dim, HEAD=g.head_width,
            BM=tile.m, BN=tile.n, num_warps=tile.warps, num_stages=tile.stages,
        )  # fmt: skip
        return out

    def mlp_t(self, h: Stream, gate_up: Tensor, down: Tensor, policy: str) -> Stream:
        if self.positions > MLP_T_MOST_POSITIONS:
            return super().mlp_t(h, gate_up, down, policy)  # on cuBLAS
        g, tile, out = self.geometry, self.plan.mlp_t, torch.empty_like(h.values)
        assert tile is not None
        channels = len(out) // self.positions * g.width  # of all slots
        count = g.mlp_t // tile.n if tile.preload else 1
        parts = out.new_empty(count, *out.shape, dtype=torch.float32) if tile.preload else out
        sizes = {"T": self.positions, "WIDTH": g.width, "EPS": g.eps, "BT": len(down)}
        self.launch(
            mlp_t_kernel, (channels // tile.m, count),
            h.values, _squares(h), gate_up, down, parts, int(h.squares is not None), tile.trigger,
            INNER=g.mlp_t, PARTIALS=self.plan.partials, BM=tile.m, BN=tile.n, IN_PARTS=tile.preload,
            PREFETCH=self._prefetches(policy), POLICY=policy, **sizes,
            num_warps=tile.warps, num_stages=tile.stages,
        )  # fmt: skip
        if tile.preload:
            grid = (channels // _SUMMED_CHANNELS,)
            self.launch(
                mlp_t_sum_kernel, grid, parts, out, PARTS=count, BM=_SUMMED_CHANNELS, **sizes
            )
        return Stream(out)

    def swiglu(self, h: Stream, weight: Tensor, policy: str) -> Tensor:
        return self._linear(h.values, weight, h, "swiglu", self.plan.gate_up, policy).values

    def add_projection(
        self, h: Stream, x: Tensor, weight: Tensor, policy: str, role: str
    ) -> Stream:
        return self._linear(x, weight, h, "residual", getattr(self.plan, role), policy)

    def read_out(self, h: Stream, weights: EdgeWeights) -> tuple[Tensor, Tensor, Tensor]:
        g, z = self.geometry, torch.empty_like(h.values)
        batch = len(z) // self.positions
        logits = z.new_empty(batch, self.positions - g.prefix, g.vocab)
        q = z.new_empty(2, batch, dtype=torch.float32)
        m, n = (16, 16) if len(z) <= _FEW_ROWS else (32, 64)
        k = math.gcd(g.width, _READ_OUT_TILE_BYTES // (n * z.itemsize))
        self.launch(
            read_out_kernel, (triton.cdiv(len(z), m), triton.cdiv(g.vocab + 2, n)),
            *h, weights.heads, weights.q_bias, z, logits, q, len(z), self.positions,
            WIDTH=g.width, VOCAB=g.vocab, PREFIX=g.prefix, EPS=g.eps, PARTIALS=self.plan.partials,
            BM=m, BN=n, BK=k, num_stages=2,
        )  # fmt: skip
        return z, logits, q

    def launch(self, kernel: Any, grid: tuple[int, ...], *args: Any, **options: Any) -> None:
        """Start a kernel, as a dependent of the one before where that is allowed."""
        if self.dependent and kernel is not begin_kernel:
            options["launch_pdl"] = True
        if "backwards" in kernel.arg_names:  # it begins with the rows that the last one ended on
            options["backwards"] = next(self._directions)
        self.start(kernel, grid, args, {**options, "DEPENDENT": self.dependent})

    def start(self, kernel: Any, grid: tuple[int, ...], args: Any, options: dict[str, Any]) -> None:
        """The one place where kernels start, so that tests and the tuner can compile instead."""
        kernel[grid](*args, **options)

    def _linear(
        self, x: Tensor, weight: Tensor, h: Stream, epilogue: str, tile: Tile, policy: str
    ) -> Stream:
        """x @ weight.T, and the `epilogue`. `h` gives the pending norm and the residual."""
        g, rows = self.geometry, len(x)
        n, k = weight.shape
        shrink = 2 if epilogue == "swiglu" else 1
        out = x.new_empty(rows, n // shrink)
        squares = None
        if epilogue == "residual":
            squares = x.new_empty(rows, self.plan.partials, dtype=torch.float32)
        operands: tuple[Any, ...] = (x, weight, out)
        if tile.tma:
            blocks = ([tile.m, tile.k], [tile.n, tile.k], [tile.m, tile.n // shrink])
            operands = tuple(map(TensorDescriptor.from_tensor, operands, blocks))
        programs = triton.cdiv(rows, tile.m) * (n // tile.n)
        if tile.persistent:
            programs = min(programs, _sm_count(x.device) * tile.persistent)
        self.launch(
            linear_kernel, (programs,), *operands, weight, _squares(h), h.values,
            weight if squares is None else squares,  # without squares, any pointer will do
            rows, self.positions, int(h.squares is not None), tile.trigger,
            N=n, K=k, EPILOGUE=epilogue, HIDDEN=g.hidden, HEAD_DIM=g.head_dim, HEAD=g.head_width,
            LOG2_THETA=_log2_theta(g), EPS=g.eps, PARTIALS=self.plan.partials,
            BM=tile.m, BN=tile.n, BK=tile.k,
            MODE="tma" if tile.tma else "pointer", PRELOAD=tile.preload,
            PERSISTENT=bool(tile.persistent), SWAP=tile.swap, SPLIT=tile.split,
            PREFETCH=self._prefetches(policy), POLICY=policy,
            num_warps=tile.warps, num_stages=tile.stages, maxnreg=_registers(tile),
        )  # fmt: skip
        return Stream(out, squares)

    def _attend_whole_heads(self, h: Stream, weight: Tensor, policy: str) -> Tensor:
        """`attend` in one kernel, with a program for each head of each slot."""
        g, tile, x = self.geometry, self.plan.qkv, h.values
        out = x.new_empty(len(x), g.heads_width)
        block = max(16, triton.next_power_of_2(self.positions))
        operands: tuple[Any, ...] = (x.view(-1, self.positions, g.width), weight, weight)
        if tile.tma:
            blocks = ([1, block, tile.k], [2 * g.head_width, tile.k], [g.head_width, tile.k])
            operands = tuple(map(TensorDescriptor.from_tensor, operands, blocks))
        self.launch(
            head_kernel, (len(x) // self.positions * g.heads,), *operands, out, weight, _squares(h),
            int(h.squares is not None), tile.trigger,
            T=self.positions, K=g.width, HEADS=g.heads, HEAD_DIM=g.head_dim, HEAD=g.head_width,
            EPS=g.eps, PARTIALS=self.plan.partials, LOG2_THETA=_log2_theta(g), BM=block, BK=tile.k,
            MODE="tma" if tile.tma else "pointer", PREFETCH=self._prefetches(policy), POLICY=policy,
            num_warps=tile.warps, num_stages=tile.stages,
        )  # fmt: skip
        return out

    def _prefetches(self, policy: str) -> bool:
        """A prefetch pays while the kernel before still runs, or to set an eviction policy."""
        return self.hopper and (self.dependent or bool(policy))

    def row_tiling(self, rows: int) -> dict[str, int]:
        """Tiles of whole rows, for the kernels that do no matmul."""
        columns = triton.next_power_of_2(self.geometry.width)
        elements = 1024 if rows <= _FEW_ROWS else 4096
        return {"BM": max(1, elements // columns), "BD": columns}


def _registers(tile: Tile) -> int | None:
    """A thread's share of its SM's registers, or None where ptxas may choose."""
    preloads_into_registers = tile.preload and not tile.tma  # ptxas then issues the loads together
    shares_its_sm = tile.persistent > 1  # and then leaves room for the other programs
    if not (preloads_into_registers or shares_its_sm):
        return None
    threads = 32 * tile.warps * max(1, tile.persistent)
    return min(_MOST_REGISTERS, _REGISTERS_AN_SM // threads)


def _sm_count(device: torch.device) -> int:
    """Triton's interpreter gets two, so that a persistent program still loops."""
    on_gpu = device.type == "cuda"
    return torch.cuda.get_device_properties(device).multi_processor_count if on_gpu else 2


def _log2_theta(g: Geometry) -> float | None:
    return None if g.theta is None else math.log2(g.theta)


def _dense(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.contiguous()


def _promoted(new: Tensor, kept: Tensor | None) -> Tensor:
    """An empty tensor that can hold the values of either."""
    assert kept is not None
    return new.new_empty(new.shape, dtype=torch.promote_types(new.dtype, kept.dtype))


def _squares(h: Stream) -> Tensor:
    """Without a pending norm a kernel discards the squares, so any memory that large will do."""
    return h.values.view(torch.float32) if h.squares is None else h.squares
