"""The correction that makes nudging solve with Jᵀ in place of J.

The forward-mode derivative is written out: SDPA has none, and torch.compile cannot trace torch's
own through a layer norm.
"""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn.functional import linear

from .block import NORM_EPS, QK_EPS, Force, Weights, causal_shares


def asymmetry(force: Force, w: Weights, at: Tensor, v: Tensor) -> Tensor:
    """(J - Jᵀ) v. The rest of F is symmetric, so only the drive is differentiated."""
    return tangent(force, w, at, v) - cotangent(force, w, at, v)


def cotangent(force: Force, w: Weights, z: Tensor, v: Tensor) -> Tensor:
    """Jᵀ v for the drive. Only `torch.func` compiles, but eagerly it costs the host far more."""
    if torch.compiler.is_compiling():
        return torch.func.vjp(lambda state: force.drive(w, state), z)[1](v)[0]
    with torch.enable_grad():
        z = z.detach().requires_grad_()
        return torch.autograd.grad(force.drive(w, z), z, v)[0]


def tangent(force: Force, w: Weights, z: Tensor, dz: Tensor) -> Tensor:
    """The derivative of `force.drive` at `z` along `dz`. `dx` is that of `x`."""
    h, dh = _unit_rms(z - z.mean(-1, True), dz - dz.mean(-1, True), NORM_EPS)
    dtype, gain = w["qkv"].dtype, w["qk_gain"]
    h, dh = (h * w["norm_gain"] + w["norm_bias"]).to(dtype), (dh * w["norm_gain"]).to(dtype)
    (q, k, v), (dq, dk, dv) = (force.heads_of(linear(x, w["qkv"])) for x in (h, dh))
    (q, dq), (k, dk) = _unit_rms(q, dq, QK_EPS), _unit_rms(k, dk, QK_EPS)
    q, dq = ((x * (gain * x.shape[3] ** -0.5)).to(dtype) for x in (q, dq))
    shares, dscores = causal_shares(q @ k.mT), torch.cat([dq, q], 3) @ torch.cat([k, dk], 3).mT
    dshares = shares * (dscores - (shares * dscores).sum(3, True))
    dseen = (dshares @ v + shares @ dv).transpose(1, 2).reshape(z.shape)
    inner = linear(h, w["up"], w["up_bias"].to(dtype))
    dhidden = torch.ops.aten.gelu_backward(linear(dh, w["up"]), inner)  # times gelu's slope
    return linear(dseen, w["mix"]).to(z.dtype) + linear(dhidden, w["down"]).to(z.dtype)


def _unit_rms(x: Tensor, dx: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    scale = torch.rsqrt(x.square().mean(-1, True) + eps)
    unit = x * scale
    return unit, scale * (dx - unit * (unit * dx).mean(-1, True))
