"""Runs the Llama family on the CPU kernels."""

from typing import Any

import numpy as np
import torch

from endstop.engines.native.batch import Batch, Floats
from endstop.engines.native.kernels import llama
from endstop.engines.native.kernels.attention import plan_attention
from endstop.engines.native.kernels.heads import rotation_at
from endstop.engines.native.kernels.linear import pack, unpack_rows
from endstop.engines.native.kernels.simd import HAS_FLOAT16, TALL_ROWS, aligned_zeros, padded
from endstop.engines.native.kernels.thread_pool import ThreadPool
from endstop.engines.native.kernels.wide_attention import wide_scratch
from endstop.engines.native.kv.allocator import KVLayout, LayerShape, PageAllocator
from endstop.engines.native.runners.fused_weights import pack_model
from endstop.protocol.errors import ConfigError


class FusedRunner:
    """A runner that does the whole forward pass in numba kernels.

    It copies the weights that it needs from the transformers model, which the caller may then drop.
    """

    path = "fused"

    def __init__(
        self, model: Any, num_threads: int, quantise: bool = False, kv_dtype: torch.dtype = torch.float32
    ) -> None:
        if kv_dtype == torch.float16 and not HAS_FLOAT16:
            raise ConfigError("kv_dtype is float16, but this CPU lacks the F16C instructions. Leave kv_dtype out.")
        self._weights = weights = pack_model(model, quantise)
        embeddings = model.get_input_embeddings().weight.detach()
        is_tied = embeddings.data_ptr() == model.lm_head.weight.data_ptr()
        self._embeddings = weights.head if is_tied else pack(embeddings, torch.zeros(len(embeddings)), quantise)
        self._num_logits = len(model.lm_head.weight)
        self._frequencies = model.model.rotary_emb.inv_freq.float().numpy().copy()
        self._amplitude = float(model.model.rotary_emb.attention_scaling)
        self._num_phases = len(weights.windows) * llama.PHASES_PER_LAYER + llama.PHASES_AFTER_LAYERS
        self._activations = self._new_activations(0)
        self._threads = ThreadPool(num_threads)

        dim = padded(weights.heads.size)
        self._scratch = wide_scratch(num_threads, dim)
        self.kv_layout = KVLayout(len(weights.windows) * (LayerShape(weights.heads.num_kv_heads, dim, dim),), kv_dtype)

    def run(self, batch: Batch, pool: PageAllocator) -> Floats:
        weights, num_rows = self._weights, len(batch.token_ids)
        if num_rows > len(self._activations.rows):
            self._activations = self._new_activations(1 << (num_rows - 1).bit_length())
        self._activations.residual[:num_rows] = unpack_rows(self._embeddings, batch.token_ids.clip(0))
        if len(batch.image_rows):
            self._activations.residual[np.flatnonzero(batch.token_ids < 0), : weights.hidden_size] = batch.image_rows
        kv = pool.storage.numpy().reshape(len(weights.windows), 2, *pool.keys[0].shape)
        if kv.dtype == np.float16:
            kv = kv.view(np.int16)  # numba has no float16
        rotation = rotation_at(batch.positions, self._frequencies, self._amplitude)
        plan = plan_attention(batch, weights.heads, self._threads.num_threads, self._scratch)
        logits = np.empty((len(batch.logit_rows), padded(self._num_logits)), np.float32)
        self._threads.run(
            llama.forward, self._num_phases, weights, kv, batch, rotation, plan, self._activations, logits
        )
        return logits[:, : self._num_logits]

    def close(self) -> None:
        self._threads.close()

    def _new_activations(self, max_rows: int) -> llama.Activations:
        weights, heads, rows = self._weights, self._weights.heads, max_rows + TALL_ROWS
        return llama.Activations(
            rows=np.arange(max_rows),
            residual=aligned_zeros((rows, len(weights.final_norm))),
            normed=aligned_zeros((rows, len(weights.final_norm))),
            qkv=aligned_zeros((rows, weights.qkv.bias.shape[1])),
            queries=aligned_zeros((heads.num_kv_heads, rows * heads.group, padded(heads.size))),
            attended=aligned_zeros((rows, weights.output.weight.shape[2])),
            gate_up=aligned_zeros((rows, weights.gate_up.bias.shape[1])),
            gated=aligned_zeros((rows, weights.down.weight.shape[2])),
        )
