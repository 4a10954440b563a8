"""A whole Llama-family forward pass as one compiled call, which releases the GIL."""

import hashlib
from pathlib import Path
from typing import Any, NamedTuple

import numba
import numpy as np

from endstop.engines.native.batch import Batch, Floats, Indices
from endstop.engines.native.kernels.attention import AttentionPlan, attend
from endstop.engines.native.kernels.heads import Heads, Rotation, rotate_and_store
from endstop.engines.native.kernels.linear import Projection, linear
from endstop.engines.native.kernels.rowwise import rms_norm, swiglu
from endstop.engines.native.kernels.simd import Stored, kernel
from endstop.engines.native.kernels.thread_pool import ThreadContext

# A phase is one `parallel_for`, and each kernel that `_forward` calls has one. These counts size the pool's counters.
PHASES_PER_LAYER = 9
PHASES_AFTER_LAYERS = 2


class LlamaWeights(NamedTuple):
    """A model's constants and packed weights. Per-layer weights are stacked along the first axis."""

    hidden_size: int
    epsilon: float
    heads: Heads
    windows: Indices  # [layers]: each one's sliding window, which is huge where it has none
    attention_norm: Floats  # [layers, hidden]
    qkv: Projection
    head_norms: Floats  # [layers, 2, dim or 0]
    output: Projection
    mlp_norm: Floats
    gate_up: Projection
    down: Projection
    final_norm: Floats
    head: Projection  # the LM head, as a stack of one layer


class Activations(NamedTuple):
    """The forward pass's working memory, with a row for each token and a tile's worth to spare."""

    rows: Indices  # 0, 1, 2, ...
    residual: Floats  # holds the embeddings when the step starts
    normed: Floats
    qkv: Floats
    queries: Floats
    attended: Floats
    gate_up: Floats
    gated: Floats


@kernel
def _forward(
    thread: ThreadContext,
    model: LlamaWeights,
    kv: Stored,
    batch: Batch,
    rotation: Rotation,
    plan: AttentionPlan,
    x: Activations,
    logits: Floats,
) -> None:
    count = len(batch.positions)
    rows, size, epsilon = x.rows[:count], model.hidden_size, model.epsilon
    # As variables, these spare numba from compiling `linear` once for each literal.
    replace, add, only_layer = np.bool_(False), np.bool_(True), np.int64(0)
    for layer in range(len(model.windows)):
        rms_norm(thread, x.residual, rows, model.attention_norm[layer], size, epsilon, x.normed)
        linear(thread, x.normed, count, model.qkv, layer, x.qkv, replace)
        rotate_and_store(thread, x.qkv, model.head_norms[layer], model.heads, batch, rotation, x.queries, kv[layer])
        attend(thread, x.queries, kv[layer], model.heads, model.windows[layer], batch, plan, x.attended)
        linear(thread, x.attended, count, model.output, layer, x.residual, add)
        rms_norm(thread, x.residual, rows, model.mlp_norm[layer], size, epsilon, x.normed)
        linear(thread, x.normed, count, model.gate_up, layer, x.gate_up, replace)
        swiglu(thread, x.gate_up, count, x.gated)
        linear(thread, x.gated, count, model.down, layer, x.residual, add)
    rms_norm(thread, x.residual, batch.logit_rows, model.final_norm, size, epsilon, x.normed)
    linear(thread, x.normed, len(logits), model.head, only_layer, logits, replace)


def _entry_point(sources_digest: str) -> Any:
    # Numba's disk cache notices edits to this file alone, but it also keys on what a function closes over. So `forward`
    # closes over a digest of every kernel's source, and an edit to any of them recompiles it.
    @numba.njit(nogil=True, cache=True, no_cfunc_wrapper=True)
    def forward(
        counters: Indices,
        rank: int,
        model: LlamaWeights,
        kv: Stored,
        batch: Batch,
        rotation: Rotation,
        plan: AttentionPlan,
        x: Activations,
        logits: Floats,
    ) -> int:
        """Runs one thread's part of a step. `kv` is the KV pool as [layers, 2, kv heads, slots, dim]."""
        _forward(ThreadContext(counters, rank), model, kv, batch, rotation, plan, x, logits)
        return len(sources_digest)

    return forward


forward = _entry_point(
    hashlib.sha256(b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))).hexdigest()
)
