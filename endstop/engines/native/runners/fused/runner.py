"""Runs the Llama family on the CPU kernels."""

from typing import NamedTuple

import gguf
import numpy as np
import torch

from endstop.engines.native.adapters import Factors, LoadedAdapter, LoadedAdapters
from endstop.engines.native.batch import Batch, Floats, Indices
from endstop.engines.native.kernels import llama
from endstop.engines.native.kernels.attention import AttentionPlan, plan_attention
from endstop.engines.native.kernels.heads import Rotation, rotation_at
from endstop.engines.native.kernels.linear import Matrices, linear_scratch
from endstop.engines.native.kernels.packing import unpack
from endstop.engines.native.kernels.simd import TALL_ROWS, WIDTH, Stored, aligned_zeros, padded
from endstop.engines.native.kernels.thread_pool import ThreadPool
from endstop.engines.native.kv.allocator import KVLayout, LayerShape, PageAllocator
from endstop.engines.native.lazy_logits import LazyLogits
from endstop.engines.native.runners.fused.adapters import adapter_table, pack_adapter
from endstop.engines.native.runners.fused.head import PanelHead
from endstop.engines.native.runners.fused.model import PackedModel


class _Step(NamedTuple):
    kv: Stored
    batch: Batch
    rotation: Rotation
    plan: AttentionPlan


class FusedRunner:
    """A runner that does the whole forward pass in numba kernels."""

    path = "fused"

    def __init__(self, model: PackedModel, num_threads: int, kv_dtype: torch.dtype) -> None:
        self._model = model
        self._adapters = LoadedAdapters()
        self._threads = ThreadPool(num_threads)
        self._activations = self._new_activations(0)
        heads, num_layers = model.decoder.heads, len(model.decoder.matrices)
        self._num_phases = (num_layers + 1) * llama.MAX_PHASES_PER_LAYER
        dim = padded(heads.size)
        self.kv_layout = KVLayout(num_layers * (LayerShape(heads.num_kv_heads, dim, dim),), kv_dtype)

    def run(self, batch: Batch, pool: PageAllocator) -> Floats:
        logits = np.empty((len(batch.logit_rows), padded(self._model.num_logits)), np.float32)
        self._forward(self._model.decoder, self._begin(batch, pool), logits)
        return logits[:, : self._model.num_logits]

    def run_lazily(self, batch: Batch, pool: PageAllocator) -> LazyLogits:
        """Does as `run`, but stops short of the LM head. The logits must be read before the next step."""
        decoder, step = self._model.decoder, self._begin(batch, pool)
        self._forward(decoder._replace(head=decoder.head[:0]), step, np.empty((0, 0), np.float32))

        def project(states: Floats, head: Matrices, logits: Floats) -> None:
            self._activations.residual[: len(states)] = states
            only_rows = step._replace(batch=batch._replace(positions=batch.positions[: len(states)]))
            self._forward(decoder._replace(matrices=decoder.matrices[:0], head=head), only_rows, logits)

        states = self._activations.residual[: len(batch.logit_rows)].copy()
        return LazyLogits.of(PanelHead(decoder.head, self._model.num_logits, states, project), len(states))

    def load_adapter(self, factors: Factors) -> LoadedAdapter:
        return self._adapters.add(pack_adapter(factors, self._model.plans))

    def close(self) -> None:
        self._threads.close()

    def _forward(self, decoder: llama.LlamaWeights, step: _Step, logits: Floats) -> None:
        self._threads.run(llama.forward, self._num_phases, decoder, *step, self._activations, logits)

    def _begin(self, batch: Batch, pool: PageAllocator) -> _Step:
        """Puts the batch's embeddings in the activations, and returns the rest of what the kernels need."""
        model, decoder, num_rows = self._model, self._model.decoder, len(batch.token_ids)
        if num_rows + TALL_ROWS > len(self._activations.residual):
            self._activations = self._new_activations(1 << (num_rows - 1).bit_length())
        adapters = adapter_table(batch.adapters, self._adapters, model.plans)
        x = self._activations = self._activations._replace(linear=self._activations.linear._replace(adapters=adapters))
        x.residual[:num_rows] = self._embed(batch.token_ids.clip(0))
        if len(batch.image_rows):
            image_rows = batch.image_rows * model.image_multiplier
            x.residual[np.flatnonzero(batch.token_ids < 0), : decoder.hidden_size] = image_rows
        kv = pool.storage.numpy().reshape(len(decoder.matrices), 2, *pool.keys[0].shape)
        if kv.dtype == np.float16:
            kv = kv.view(np.int16)  # numba has no float16
        rotation = rotation_at(batch.positions, model.frequencies, model.amplitudes)
        plan = plan_attention(batch, decoder.heads, pool.page_size, kv.dtype, self._threads.num_threads)
        return _Step(kv, batch, rotation, plan)

    def _embed(self, token_ids: Indices) -> Floats:
        weight_type, offset, num_panels, panel_bytes, *_, scale = self._model.embeddings.item(0)
        weight_type = gguf.GGMLQuantizationType(weight_type)
        panels = self._model.decoder.weights.bytes[offset : offset + num_panels * panel_bytes].reshape(num_panels, -1)
        rows: Floats = gguf.dequantize(unpack(panels, weight_type, token_ids), weight_type) * np.float32(scale)
        return rows

    def _new_activations(self, max_rows: int) -> llama.Activations:
        heads, rows = self._model.decoder.heads, max_rows + TALL_ROWS
        query, key, value, output, _, _, down = layer = self._model.decoder.matrices[0]
        return llama.Activations(
            residual=aligned_zeros((rows, query["depth"])),
            normed=aligned_zeros((rows, query["depth"])),
            # A vector to spare keeps the rows out of each other's sets in the cache.
            qkv=aligned_zeros((rows, (query["num_panels"] + key["num_panels"] + value["num_panels"] + 1) * WIDTH)),
            queries=aligned_zeros((heads.num_kv_heads, rows * heads.group, padded(heads.size))),
            attended=aligned_zeros((rows, output["depth"])),
            gated=aligned_zeros((rows, down["depth"])),
            linear=linear_scratch(self._threads.num_threads, rows, layer["depth"].max()),
        )
