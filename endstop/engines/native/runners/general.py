"""Runs an unmodified transformers decoder on a packed batch, on any device."""

from typing import Any

import torch

from endstop.engines.native.adapters import Factors, LoadedAdapter
from endstop.engines.native.batch import Batch, Floats
from endstop.engines.native.kv.allocator import KVLayout, PageAllocator
from endstop.engines.native.runners import paged_attention
from endstop.engines.native.runners.adapter_hooks import AdapterHooks
from endstop.engines.native.runners.cuda.tables import StepTables
from endstop.engines.native.runners.paged_attention import GatheredAttention, ShapeRecorder, StepAttention


class GeneralRunner:
    """A runner that calls a transformers model's own forward pass.

    It changes the model in place, so that its attention reads and writes the KV pool.
    """

    path = "general"

    def __init__(self, model: Any) -> None:
        self._model = model
        self._adapters = AdapterHooks(model)
        model.set_attn_implementation(paged_attention.IMPLEMENTATION)
        recorder, zero = ShapeRecorder(), torch.zeros(1, dtype=torch.int64, device=model.device)
        self._forward({"input_ids": zero[None]}, zero, zero, recorder)
        if not recorder.layers:
            raise NotImplementedError("it does not use transformers' attention interface")
        self.kv_layout = KVLayout(tuple(recorder.layers), model.dtype)
        self.takes_kernel = recorder.fits_kernel and paged_attention.has_kernel(model.device)

    def run(self, batch: Batch, pool: PageAllocator) -> Floats:
        return self.run_on_device(batch, pool).float().cpu().numpy()

    def run_on_device(self, batch: Batch, pool: PageAllocator) -> torch.Tensor:
        token_ids, positions, logit_rows = (
            torch.from_numpy(array).to(pool.device) for array in (batch.token_ids, batch.positions, batch.logit_rows)
        )
        inputs = {"input_ids": token_ids[None]}
        if len(batch.image_rows):
            embeddings = self._model.get_input_embeddings()(token_ids.clamp(min=0)).detach()
            embeddings[token_ids < 0] = torch.from_numpy(batch.image_rows).to(embeddings)
            inputs = {"inputs_embeds": embeddings[None]}
        if self.takes_kernel:
            attention = _kernel_attention(StepTables.of(batch, pool), pool)
        else:
            attention = GatheredAttention(batch, pool)
        with self._adapters.applied(batch.adapters):
            return self._forward(inputs, positions, logit_rows, attention)

    def load_adapter(self, factors: Factors) -> LoadedAdapter:
        return self._adapters.load(factors)

    def run_tables(self, tables: StepTables, pool: PageAllocator) -> torch.Tensor:
        inputs = {"input_ids": tables.token_ids.long()[None]}
        return self._forward(inputs, tables.positions.long(), tables.logit_rows.long(), _kernel_attention(tables, pool))

    def close(self) -> None:
        pass

    @torch.inference_mode()
    def _forward(
        self,
        inputs: dict[str, torch.Tensor],
        positions: torch.Tensor,
        logit_rows: torch.Tensor,
        attention: StepAttention,
    ) -> torch.Tensor:
        output = self._model(
            **inputs,
            position_ids=positions[None],
            logits_to_keep=logit_rows,
            use_cache=False,
            pool_attention=attention,
        )
        logits: torch.Tensor = output.logits[0]
        return logits


def _kernel_attention(tables: StepTables, pool: PageAllocator) -> StepAttention:
    from endstop.engines.native.runners.cuda.attention import KernelAttention

    return KernelAttention(tables, pool)
