"""Find a block of keys in a paged cache."""

import triton
import triton.language as tl


@triton.jit
def locate(
    k, v, table, j0, high, pages, missing,
    ALIGN: tl.constexpr, K_TOKEN: tl.constexpr, V_TOKEN: tl.constexpr, K_PAGE: tl.constexpr,
    V_PAGE: tl.constexpr, PAGE: tl.constexpr, RUN: tl.constexpr, BLOCK_N: tl.constexpr,
):  # fmt: skip
    """Return the addresses of slots `j0 + n`, and which are below `high` in a page that exists.

    RUN divides the page size and j0, so that many slots share one lookup in the row's `table`.
    `missing` comes back set if a slot below `high` has no page. It has a flag for each slot where
    RUN is 1, and else one in all.
    """
    n = tl.arange(0, BLOCK_N)
    pages = tl.cast(pages, tl.uint32)  # unsigned, so that one comparison rejects negative pages too
    if RUN == 1:
        slot = (j0 + n).to(tl.uint32)
        page = tl.load(table + slot // PAGE, j0 + n < high, other=-1)
        is_key = page.to(tl.uint32) < pages
        missing |= (j0 + n < high) & ~is_key
        page = page.to(tl.int64)
        within = (slot % PAGE).to(tl.int64)
        k += page * K_PAGE + within * K_TOKEN
        v += page * V_PAGE + within * V_TOKEN
    else:
        k_run = tl.zeros([BLOCK_N], tl.int64)  # where each slot's run starts
        v_run = tl.zeros([BLOCK_N], tl.int64)
        limit = tl.zeros([BLOCK_N], tl.int32)
        for run in tl.static_range(BLOCK_N // RUN):
            slot = tl.minimum(j0 + run * RUN, (high - 1) & -RUN).to(tl.uint32)
            page = tl.load(table + slot // PAGE)
            in_run = n // RUN == run
            exists = page.to(tl.uint32) < pages
            missing |= ~exists
            limit = tl.where(in_run, tl.where(exists, high - j0, 0), limit)
            page = page.to(tl.int64)
            within = (slot % PAGE).to(tl.int64)
            k_run = tl.where(in_run, page * K_PAGE + within * K_TOKEN, k_run)
            v_run = tl.where(in_run, page * V_PAGE + within * V_TOKEN, v_run)
        k = k + tl.multiple_of(k_run, ALIGN) + (n % RUN).to(tl.int64) * K_TOKEN
        v = v + tl.multiple_of(v_run, ALIGN) + (n % RUN).to(tl.int64) * V_TOKEN
        is_key = n < limit
    return k, v, is_key, missing
