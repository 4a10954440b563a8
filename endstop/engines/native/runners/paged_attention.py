"""Attention over the KV pool, plugged into transformers through `AttentionInterface`.

A layer takes the Triton kernel, which reads the pool in place, if `has_kernel` holds for the device and the layer's
heads fit the kernel. Any other layer gathers its context, and attends in plain torch.
"""

import logging
from dataclasses import dataclass
from functools import cache, cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor
from transformers import AttentionInterface

from endstop.engines.native.batch import Batch, Indices
from endstop.engines.native.kv.allocator import LayerShape, PageAllocator
from endstop.models.attention import sliding_window

if TYPE_CHECKING:
    from endstop.engines.native.runners.triton_attention import TritonAttention

logger = logging.getLogger(__name__)

IMPLEMENTATION = "endstop_pool"

# Past these, the kernel's tiles would outgrow a GPU's shared memory.
_MAX_KERNEL_DIM = 256
_MAX_KERNEL_GROUP = 32  # query heads for each KV head


@cache
def has_kernel(device: torch.device) -> bool:
    """Returns whether the device is a GPU on which Triton works. If it is a GPU and Triton does not, it logs why."""
    if device.type != "cuda":
        return False
    try:
        if torch.cuda.get_device_capability(device) < (8, 0):
            raise RuntimeError("the kernel needs compute capability 8.0")
        import triton

        triton.runtime.driver.active.get_current_target()  # builds Triton's driver, with the machine's C compiler
    except Exception as error:
        logger.warning("Attention will copy each context at each step, since Triton cannot run here: %s", error)
        return False
    return True


@dataclass(frozen=True, slots=True)
class _Group:
    """A group of spans with equally many tokens, whose attention is computed in one call."""

    rows: Tensor  # [spans, tokens]
    slots: Tensor  # [spans, positions]
    distances: Tensor  # [spans, 1, tokens, positions]: how far back each position lies from each token


class PagedAttention:
    """Computes one step's attention. The model's layers call it in order, and each call uses the pool's next layer."""

    def __init__(self, batch: Batch, pool: PageAllocator) -> None:
        self._layers = zip(pool.keys, pool.values, strict=True)
        self._new_slots = torch.from_numpy(batch.slots[batch.span_of_row, batch.positions]).to(pool.device)
        self._batch = batch
        self._pool = pool

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, window: int | None, **options: Any) -> Tensor:
        """Stores a layer's new keys and values, and returns its attention.

        The inputs are [heads, rows, dim], and the result is [rows, heads, dim].
        """
        keys, values = next(self._layers)
        keys.index_copy_(1, self._new_slots, key.to(keys.dtype))
        values.index_copy_(1, self._new_slots, value.to(values.dtype))
        fits = max(key.shape[2], value.shape[2]) <= _MAX_KERNEL_DIM and len(query) <= _MAX_KERNEL_GROUP * len(key)
        if fits and has_kernel(self._pool.device):
            return self._kernel(query, keys, values, window, **options)
        out = query.new_empty(query.shape[1], query.shape[0], value.shape[2])
        for group in self._groups:
            visible = group.distances >= 0
            if window is not None:
                visible &= group.distances < window
            inputs = (_gather(query, group.rows), _gather(keys, group.slots), _gather(values, group.slots))
            out[group.rows] = _attend(*inputs, visible, **options).transpose(1, 2)
        return out

    @cached_property
    def _kernel(self) -> "TritonAttention":
        from endstop.engines.native.runners.triton_attention import TritonAttention

        return TritonAttention(self._batch, self._pool.page_size, self._pool.device)

    @cached_property
    def _groups(self) -> list[_Group]:
        return [_group(self._batch, spans, self._pool.device) for spans in _similar_spans(self._batch)]


class ShapeRecorder:
    """Stands in for `PagedAttention` before there is a pool, to learn what the model would store in one."""

    def __init__(self) -> None:
        self.layers: list[LayerShape] = []

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, window: int | None, **options: Any) -> Tensor:
        self.layers.append(LayerShape(num_kv_heads=key.shape[0], key_dim=key.shape[2], value_dim=value.shape[2]))
        return query.new_zeros(query.shape[1], query.shape[0], value.shape[2])


def _similar_spans(batch: Batch) -> list[Indices]:
    """Groups spans by their token count and their length's order of magnitude, so padding at most doubles the work."""
    groups: dict[tuple[int, int], list[int]] = {}
    for span, (start, end) in enumerate(zip(batch.span_starts, batch.span_starts[1:], strict=False)):
        groups.setdefault((end - start, int(batch.positions[end - 1]).bit_length()), []).append(span)
    return [np.array(spans) for spans in groups.values()]


def _group(batch: Batch, spans: Indices, device: torch.device) -> _Group:
    starts = batch.span_starts[spans]
    rows = starts[:, None] + np.arange(batch.span_starts[spans[0] + 1] - starts[0])
    positions = batch.positions[rows]
    context = np.arange(positions.max() + 1)
    # Padding repeats a written slot. An unwritten one may hold a NaN, which no mask would keep out of the sum.
    slots = batch.slots[spans[:, None], np.minimum(context, positions[:, -1:])]
    distances = (positions[:, None, :, None] - context).astype(np.int32)
    return _Group(*(torch.from_numpy(array).to(device) for array in (rows, slots, distances)))


def _gather(source: Tensor, indices: Tensor) -> Tensor:
    """Selects from [heads, n, dim] by indices [spans, count], and returns [spans, heads, count, dim]."""
    return torch.unflatten(source.index_select(1, indices.flatten()), 1, indices.shape).transpose(0, 1)


def _attend(
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    visible: Tensor,
    scale: float | None,
    softcap: float | None,
    sinks: Tensor | None,
) -> Tensor:
    keys, values = keys.to(query.dtype), values.to(query.dtype)
    if softcap is None and sinks is None:
        if query.is_cuda:
            return attend_folded(query, keys, values, visible, scale)
        return torch.nn.functional.scaled_dot_product_attention(
            query, keys, values, attn_mask=visible, scale=scale, enable_gqa=True
        )
    keys, values = (part.repeat_interleave(query.shape[1] // part.shape[1], dim=1) for part in (keys, values))
    scores = (query @ keys.mT).float() * (scale or query.shape[-1] ** -0.5)
    if softcap is not None:
        scores = torch.tanh(scores / softcap) * softcap
    scores = scores.masked_fill(~visible, -torch.inf)
    if sinks is not None:  # a sink takes a share of the softmax and adds no value
        scores = torch.cat([scores, sinks.float().view(1, -1, 1, 1).expand(*scores.shape[:3], 1)], dim=-1)
    return scores.softmax(-1)[..., : keys.shape[2]].to(values.dtype) @ values


def attend_folded(query: Tensor, keys: Tensor, values: Tensor, visible: Tensor, scale: float | None) -> Tensor:
    """Attends with the query heads of each KV head laid end to end, as if they were more tokens of one head.

    On CUDA, a mask together with `enable_gqa` leaves torch only its slowest kernel. This needs no `enable_gqa`.
    """
    num_spans, num_heads, num_tokens, dim = query.shape
    group_size = num_heads // keys.shape[1]
    folded = query.reshape(num_spans, keys.shape[1], group_size * num_tokens, dim)
    out = torch.nn.functional.scaled_dot_product_attention(
        folded, keys, values, attn_mask=visible.repeat(1, 1, group_size, 1), scale=scale
    )
    return out.reshape(num_spans, num_heads, num_tokens, -1)


def _attention_forward(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    pool_attention: PagedAttention | ShapeRecorder,
    **kwargs: Any,
) -> tuple[Tensor, None]:
    window = kwargs["sliding_window"] if "sliding_window" in kwargs else sliding_window(module)
    options = {"scale": kwargs.get("scaling"), "softcap": kwargs.get("softcap"), "sinks": kwargs.get("s_aux")}
    return pool_attention(query[0], key[0], value[0], window, **options)[None], None


AttentionInterface.register(IMPLEMENTATION, _attention_forward)
