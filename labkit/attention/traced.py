"""What `torch.compile` sees: the functions of `eager` as opaque operators."""

import inspect

import torch
from torch import Tensor

from ..kernels.split_kv import reference
from ..kernels.split_kv.operands import Cache, Rotary
from . import eager

_PLAIN = (None, None, False, False)  # no rotary

attend = torch.library.custom_op("labkit::attend_to_cache", eager.attend, mutates_args=())
_WITH_LSE = list(inspect.signature(eager.attend).parameters).index("with_lse")
attend.register_fake(lambda *given: eager.results_like(given[0], given[_WITH_LSE]))


def append(q: Tensor, cache: Cache, k: Tensor, v: Tensor, rotary: Rotary | None) -> Tensor:
    turned = torch.ops.labkit.append_to_caches(
        q, *cache, k, v, *(_PLAIN if rotary is None else rotary)
    )
    return q if rotary is None else turned


def _append(
    q: Tensor, k_cache: Tensor, v_cache: Tensor, lengths: Tensor | None, extra: int,
    rows: Tensor | None, leftpad: Tensor | None, table: Tensor | None, k: Tensor, v: Tensor,
    cos: Tensor | None, sin: Tensor | None, interleaved: bool, advancing: bool,
) -> Tensor:  # fmt: skip
    """The caches are often views of one tensor, which Inductor mishandles in two ways.

    It copies the second view that one operator writes to, so each cache has a call of its own. And
    it takes a written view's symbolic offset for 0, so there the append is traced as plain torch.
    Dynamo cannot read an offset, so this is an operator that is traced through after it.
    """
    indices = (lengths, extra, rows, leftpad, table)
    if all(isinstance(cache.storage_offset(), int) for cache in (k_cache, v_cache)):
        _store(q, v_cache, *indices, v, *_PLAIN)
        return _store(q, k_cache, *indices, k, cos, sin, interleaved, advancing)
    rotary = None if cos is None or sin is None else Rotary(cos, sin, interleaved, advancing)
    return reference.append(q, Cache(k_cache, v_cache, *indices), k, v, rotary).clone()


_schema = torch.library.infer_schema(_append, mutates_args=("k_cache", "v_cache"))
torch.library.define("labkit::append_to_caches", _schema)
torch.library.impl("labkit::append_to_caches", "CompositeImplicitAutograd", _append)


@torch.library.custom_op("labkit::append_to_cache", mutates_args=("store",))
def _store(
    q: Tensor, store: Tensor, lengths: Tensor | None, extra: int,
    rows: Tensor | None, leftpad: Tensor | None, table: Tensor | None, new: Tensor,
    cos: Tensor | None, sin: Tensor | None, interleaved: bool, advancing: bool,
) -> Tensor:  # fmt: skip
    """The rotated queries, or an empty tensor: an operator cannot return its input."""
    cache = Cache(store, store, lengths, extra, rows, leftpad, table)
    rotary = None if cos is None or sin is None else Rotary(cos, sin, interleaved, advancing)
    turned = eager.append(q, cache, new, None, rotary)
    return q.new_empty(0) if rotary is None else turned.contiguous()


_store.register_fake(lambda q, *rest: q.new_empty(0 if rest[-4] is None else q.shape))
