"""Attention over the KV pool, plugged into transformers through `AttentionInterface`.

A model takes the Triton kernel in `cuda/attention.py`, which reads the pool in place, if `has_kernel` holds for the
device and all its heads fit the kernel. Any other gathers its context, and attends in plain torch.
"""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import AttentionInterface

from endstop.engines.native.batch import Batch, Indices
from endstop.engines.native.kv.allocator import LayerShape, PageAllocator
from endstop.models.attention import sliding_window

logger = logging.getLogger(__name__)

IMPLEMENTATION = "endstop_pool"

# Computes one step's attention. The model's layers call it in order, and each call uses the pool's next layer.
StepAttention = Callable[..., Tensor]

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


def fits_kernel(num_heads: int, layer: LayerShape) -> bool:
    dim = max(layer.key_dim, layer.value_dim)
    return dim <= _MAX_KERNEL_DIM and num_heads <= _MAX_KERNEL_GROUP * layer.num_kv_heads


@dataclass(frozen=True, slots=True)
class _Group:
    """A group of spans with equally many tokens, whose attention is computed in one call."""

    rows: Tensor  # [spans, tokens]
    slots: Tensor  # [spans, positions]
    distances: Tensor  # [spans, 1, tokens, positions]: how far back each position lies from each token


class GatheredAttention:
    """A `StepAttention` in plain torch, which copies each span's context out of the pool."""

    def __init__(self, batch: Batch, pool: PageAllocator) -> None:
        self._layers = zip(pool.keys, pool.values, strict=True)
        self._new_slots = torch.from_numpy(batch.new_slots).to(pool.device)
        slots = batch.context_slots(pool.page_size)
        self._groups = [_group(batch, slots, spans, pool.device) for spans in _similar_spans(batch)]

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, window: int | None, **options: Any) -> Tensor:
        """Stores a layer's new keys and values, and returns its attention.

        The inputs are [heads, rows, dim], and the result is [rows, heads, dim].
        """
        keys, values = next(self._layers)
        keys.index_copy_(1, self._new_slots, key.to(keys.dtype))
        values.index_copy_(1, self._new_slots, value.to(values.dtype))
        out = query.new_empty(query.shape[1], query.shape[0], value.shape[2])
        for group in self._groups:
            visible = group.distances >= 0
            if window is not None:
                visible &= group.distances < window
            inputs = (_gather(query, group.rows), _gather(keys, group.slots), _gather(values, group.slots))
            out[group.rows] = _attend(*inputs, visible, **options).transpose(1, 2)
        return out


class ShapeRecorder:
    """A `StepAttention` for before there is a pool, which learns what the model would store in one."""

    def __init__(self) -> None:
        self.layers: list[LayerShape] = []
        self.fits_kernel = True

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, window: int | None, **options: Any) -> Tensor:
        self.layers.append(LayerShape(num_kv_heads=key.shape[0], key_dim=key.shape[2], value_dim=value.shape[2]))
        self.fits_kernel &= fits_kernel(len(query), self.layers[-1])
        return query.new_zeros(query.shape[1], query.shape[0], value.shape[2])


def _similar_spans(batch: Batch) -> list[Indices]:
    """Groups spans by their token count and their length's order of magnitude, so padding at most doubles the work."""
    groups: dict[tuple[int, int], list[int]] = {}
    for span, (start, end) in enumerate(zip(batch.span_starts, batch.span_starts[1:], strict=False)):
        groups.setdefault((end - start, int(batch.positions[end - 1]).bit_length()), []).append(span)
    return [np.array(spans) for spans in groups.values()]


def _group(batch: Batch, context_slots: Indices, spans: Indices, device: torch.device) -> _Group:
    starts = batch.span_starts[spans]
    rows = starts[:, None] + np.arange(batch.span_starts[spans[0] + 1] - starts[0])
    positions = batch.positions[rows]
    context = np.arange(positions.max() + 1)
    # Padding repeats a written slot. An unwritten one may hold a NaN, which no mask would keep out of the sum.
    slots = context_slots[spans[:, None], np.minimum(context, positions[:, -1:])]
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
    pool_attention: StepAttention,
    **kwargs: Any,
) -> tuple[Tensor, None]:
    window = kwargs["sliding_window"] if "sliding_window" in kwargs else sliding_window(module)
    options = {"scale": kwargs.get("scaling"), "softcap": kwargs.get("softcap"), "sinks": kwargs.get("s_aux")}
    return pool_attention(query[0], key[0], value[0], window, **options)[None], None


AttentionInterface.register(IMPLEMENTATION, _attention_forward)
