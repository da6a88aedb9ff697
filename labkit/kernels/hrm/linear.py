"""x [M, K] @ weight [N, K].T with the rest of a half-block in its epilogue.

    scale      row scale (the pending RMSNorm of x)                      -> [M, N]
    rotary     row scale, then rotate the q and k columns                -> [M, N]
    swiglu     row scale, then silu(gate) * up                           -> [M, N / 2]
    residual   add the normalised residual, write the row's mean square  -> [M, N]

A program owns a BM x BN tile and reads (BM + BN) * K values. With few rows the time is latency,
so a `preload` tile fetches all its weights while the kernel before it runs, and has only x left to
read. With many rows it is throughput, and the tile runs a pipelined loop over K.
`tiles.Tile` says what each of the kernel's constants chooses.
"""

import triton
import triton.language as tl

from .device import (
    AFTER_MATMUL,
    AT_START,
    halves,
    in_registers,
    in_turn,
    launch_next,
    load_squares,
    prefetch,
    rotate,
    row_scale,
    silu,
    wait_for_previous,
)


@triton.jit
def load_chunk(
    source, first, last, k, ROWS: tl.constexpr, K: tl.constexpr, BK: tl.constexpr,
    MODE: tl.constexpr, SPLIT: tl.constexpr, POLICY: tl.constexpr,
):  # fmt: skip
    """[ROWS, BK] of a matrix, or [SPLIT, ROWS, BK / SPLIT]. Rows past `last` repeat it."""
    if MODE == "tma":
        values = source.load([first, k])
    else:
        rows = tl.minimum(first + tl.arange(0, ROWS), last).to(tl.int64)
        offsets = rows[:, None] * K + k + tl.arange(0, BK // SPLIT)
        if SPLIT > 1:
            offsets = offsets[None] + (tl.arange(0, SPLIT) * (BK // SPLIT))[:, None, None]
        values = tl.load(source + offsets, eviction_policy=POLICY)
    return values


@triton.jit
def _load_all_chunks(
    source, first, last, ROWS: tl.constexpr, K: tl.constexpr, BK: tl.constexpr,
    MODE: tl.constexpr, SPLIT: tl.constexpr, POLICY: tl.constexpr,
):  # fmt: skip
    """Every chunk of ROWS rows, all requested before any is used."""
    chunks = ()
    for k in tl.static_range(0, K, BK):
        chunks += (load_chunk(source, first, last, k, ROWS, K, BK, MODE, SPLIT, POLICY),)
    if MODE != "tma":
        tl.debug_barrier()
    return chunks


@triton.jit
def accumulate(acc, x, w, SWAP: tl.constexpr, SPLIT: tl.constexpr):
    """acc + x @ w.T, where acc is [SPLIT, BM, BN], or [BN, BM] with SWAP, or else [BM, BN]."""
    if SPLIT > 1:
        acc = tl.dot(x, tl.permute(w, (0, 2, 1)), acc, input_precision="ieee")
    elif SWAP:
        acc = tl.dot(w, x.T, acc, input_precision="ieee")
    else:
        acc = tl.dot(x, w.T, acc, input_precision="ieee")
    return acc


@triton.jit
def sum_parts(acc):
    """[SPLIT, BM, BN] -> [BM, BN] through shared memory once, where tl.sum would also shuffle."""
    BM: tl.constexpr = acc.shape[1]
    BN: tl.constexpr = acc.shape[2]
    parts = tl.permute(acc, (1, 2, 0))
    for _ in tl.static_range(4):  # four halvings sum up to 16 parts
        if parts.shape[2] > 1:
            a, b = tl.split(tl.reshape(parts, (BM, BN, parts.shape[2] // 2, 2)))
            parts = a + b
    return tl.reshape(parts, (BM, BN))


@triton.jit
def load_skip(residual, rows, n0, N: tl.constexpr, BN: tl.constexpr, EPILOGUE: tl.constexpr):
    """The skip connection [BM, BN], or a stand-in for the epilogues that have none."""
    skip = rows
    if EPILOGUE == "residual":
        skip = tl.load(residual + rows[:, None] * N + n0 + tl.arange(0, BN))
    return skip


@triton.jit
def store_tile(
    acc, scale, skip, out, out_squares, m0, n0, M, positions,
    N: tl.constexpr, EPILOGUE: tl.constexpr, HIDDEN: tl.constexpr, HEAD_DIM: tl.constexpr,
    HEAD: tl.constexpr, LOG2_THETA: tl.constexpr, PARTIALS: tl.constexpr, MODE: tl.constexpr,
):  # fmt: skip
    """Finish and store the tile acc [BM, BN] at (m0, n0). `scale` [BM, 1] is the pending norm."""
    BM: tl.constexpr = acc.shape[0]
    BN: tl.constexpr = acc.shape[1]
    SHRINK: tl.constexpr = 2 if EPILOGUE == "swiglu" else 1
    dtype: tl.constexpr = out.dtype if MODE == "tma" else out.dtype.element_ty
    rows = (m0 + tl.arange(0, BM)).to(tl.int64)
    if EPILOGUE == "residual":
        y = tl.fma(skip.to(tl.float32), scale, acc)  # as one step, `skip` changes layout in 16 bits
    elif EPILOGUE == "swiglu":
        gate, up = halves(acc)
        y = silu(gate, scale, dtype) * (up * scale)
    elif EPILOGUE == "rotary":
        y = rotate(acc * scale, (m0 + tl.arange(0, BM)) % positions, n0, HEAD_DIM, HEAD, LOG2_THETA)
    else:
        y = acc * scale
    if MODE == "tma":
        out.store([m0, n0 // SHRINK], y.to(dtype))
    else:
        offsets = rows[:, None] * (N // SHRINK) + n0 // SHRINK + tl.arange(0, BN // SHRINK)
        tl.store(out + offsets, y.to(dtype), rows[:, None] < M)
    if EPILOGUE == "residual":
        partial = tl.sum(y * y, 1) / HIDDEN
        # The tile writes its own partial sum, and zeros to its share of those that no tile owns.
        for spare in tl.static_range(0, PARTIALS, N // BN):
            index = spare + n0 // BN
            value = partial if spare == 0 else tl.zeros_like(partial)
            pointers = out_squares + rows * PARTIALS + index
            tl.store(pointers, value, rows < tl.where(index < PARTIALS, M, 0))


@triton.jit(do_not_specialize=["M", "positions", "pending", "trigger", "backwards"])
def linear_kernel(
    x, w, out, weights, squares, residual, out_squares,
    M, positions, pending, trigger, backwards,
    N: tl.constexpr, K: tl.constexpr, EPILOGUE: tl.constexpr,
    HIDDEN: tl.constexpr, HEAD_DIM: tl.constexpr, HEAD: tl.constexpr, EPS: tl.constexpr,
    PARTIALS: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr,
    MODE: tl.constexpr, PRELOAD: tl.constexpr, PERSISTENT: tl.constexpr, SWAP: tl.constexpr,
    SPLIT: tl.constexpr, LOG2_THETA: tl.constexpr,
    DEPENDENT: tl.constexpr, PREFETCH: tl.constexpr, POLICY: tl.constexpr,
):  # fmt: skip
    """A program computes one tile of the result, or if it is PERSISTENT, one after another.

    With TMA, x, w and out are descriptors; `weights` is always the plain pointer. `squares` belongs
    to `residual` in the residual epilogue, and to x in the others.
    """
    TILES_ACROSS: tl.constexpr = N // BN
    tile = in_turn(tl.program_id(0), tl.num_programs(0), backwards)
    m0, n0 = tile // TILES_ACROSS * BM, tile % TILES_ACROSS * BN
    launch_next(trigger, AT_START, DEPENDENT)
    if PREFETCH:
        prefetch(weights, tile, tl.num_programs(0), N * K, POLICY)
    if PERSISTENT:
        wait_for_previous(trigger, DEPENDENT)
        tiles = tl.cdiv(M, BM) * TILES_ACROSS
        for index in tl.range(tl.program_id(0), tiles, tl.num_programs(0), flatten=True):
            t = in_turn(index, tiles, backwards)
            m, n = t // TILES_ACROSS * BM, t % TILES_ACROSS * BN
            rows = tl.minimum(m + tl.arange(0, BM), M - 1).to(tl.int64)
            partials = load_squares(squares, rows, PARTIALS)
            acc = tl.zeros((BM, BN), tl.float32)
            for k in range(K // BK):
                x_tile = load_chunk(x, m, M - 1, k * BK, BM, K, BK, MODE, 1, "")
                w_tile = load_chunk(w, n, N - 1, k * BK, BN, K, BK, MODE, 1, POLICY)
                acc = accumulate(acc, x_tile, w_tile, False, 1)
            skip = load_skip(residual, rows, n, N, BN, EPILOGUE)  # held any longer, it would spill
            scale = row_scale(partials, pending, EPS)
            store_tile(acc, scale, skip, out, out_squares, m, n, M, positions,
                       N, EPILOGUE, HIDDEN, HEAD_DIM, HEAD, LOG2_THETA, PARTIALS, MODE)  # fmt: skip
        launch_next(trigger, AFTER_MATMUL, DEPENDENT)
    else:
        if PRELOAD:  # the weights do not depend on the kernel before
            w_tiles = _load_all_chunks(w, n0, N - 1, BN, K, BK, MODE, SPLIT, POLICY)
        wait_for_previous(trigger, DEPENDENT)
        rows = tl.minimum(m0 + tl.arange(0, BM), M - 1).to(tl.int64)
        partials = load_squares(squares, rows, PARTIALS)
        skip = load_skip(residual, rows, n0, N, BN, EPILOGUE)
        if SPLIT > 1:
            acc = tl.zeros((SPLIT, BM, BN), tl.float32)
        elif SWAP:
            acc = tl.zeros((BN, BM), tl.float32)
        else:
            acc = tl.zeros((BM, BN), tl.float32)
        if PRELOAD:
            x_tiles = _load_all_chunks(x, m0, M - 1, BM, K, BK, MODE, SPLIT, "")
            scale = row_scale(partials, pending, EPS)  # while x is on its way
            if MODE != "tma" and (SWAP or SPLIT > 1 or BM < 64):
                x_tiles = [in_registers(chunk) for chunk in x_tiles]
            for i in tl.static_range(K // BK):
                acc = accumulate(acc, x_tiles[i], w_tiles[i], SWAP, SPLIT)
        else:
            for k in range(K // BK):
                x_tile = load_chunk(x, m0, M - 1, k * BK, BM, K, BK, MODE, SPLIT, "")
                w_tile = load_chunk(w, n0, N - 1, k * BK, BN, K, BK, MODE, SPLIT, POLICY)
                acc = accumulate(acc, x_tile, w_tile, SWAP, SPLIT)
            scale = row_scale(partials, pending, EPS)
        launch_next(trigger, AFTER_MATMUL, DEPENDENT)
        if SPLIT > 1:
            y = sum_parts(acc)
        elif SWAP:
            y = acc.T
        else:
            y = acc
        store_tile(y, scale, skip, out, out_squares, m0, n0, M, positions,
                   N, EPILOGUE, HIDDEN, HEAD_DIM, HEAD, LOG2_THETA, PARTIALS, MODE)  # fmt: skip
