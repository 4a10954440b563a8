"""A whole Llama-family forward pass as one compiled call, which releases the GIL."""

from typing import Any, NamedTuple

import numba
import numpy as np

from endstop.engines.native.batch import Batch, Floats, Indices
from endstop.engines.native.kernels.attention import AttentionPlan, attend
from endstop.engines.native.kernels.heads import Heads, Rotation, rotate_and_store
from endstop.engines.native.kernels.linear import LinearScratch, Matrices, Weights, gated_linear, linear
from endstop.engines.native.kernels.rowwise import add_rms_norm, keep_rows, rms_norm
from endstop.engines.native.kernels.simd import SOURCES_DIGEST, Stored, kernel
from endstop.engines.native.kernels.thread_pool import ThreadContext

# A phase is one `parallel_for`. A linear kernel has up to three, and every other kernel one. The count sizes the thread
# pool's counters, and what follows the layers takes fewer than a layer does.
MAX_PHASES_PER_LAYER = 20


class LlamaWeights(NamedTuple):
    """A model's constants and packed weights. Per-layer weights are stacked along the first axis."""

    hidden_size: int
    epsilon: float
    is_gelu: bool
    heads: Heads
    windows: Indices  # [layers]: each one's sliding window, which is huge where it has none
    rotation_kinds: Indices  # [layers]: each one's index into a `Rotation`
    norms: Floats  # [layers, 2 or 4, hidden]: before attention and before the MLP; then, in some models, after each
    head_norms: Floats  # [layers, 2, dim or 0]
    final_norm: Floats
    matrices: Matrices  # [layers, 7]: query, key, value, output, gate, up and down
    head: Matrices  # [1]: the LM head
    weights: Weights


class Activations(NamedTuple):
    """The forward pass's working memory, with a row for each token and a tile's worth to spare."""

    residual: Floats  # holds the embeddings when the step starts
    normed: Floats
    qkv: Floats
    queries: Floats
    attended: Floats
    gated: Floats
    linear: LinearScratch


@kernel
def _add_to_residual(
    thread: ThreadContext, rows: Floats, count: int, model: LlamaWeights, layer: int, is_mlp: bool, x: Activations
) -> None:
    """Ends attention or the MLP: projects its rows, applies the norm that follows if there is one, and adds them."""
    matrix, has_norm = model.matrices[layer][6:7] if is_mlp else model.matrices[layer][3:4], model.norms.shape[1] == 4
    linear(thread, rows, count, model.weights, matrix, x.linear, x.normed if has_norm else x.residual, not has_norm)
    if has_norm:
        norm = model.norms[layer, 3 if is_mlp else 2]
        add_rms_norm(thread, x.normed, count, norm, model.hidden_size, model.epsilon, x.residual)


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
    count, size, epsilon, weights = len(batch.positions), model.hidden_size, model.epsilon, model.weights
    # As variables, these spare numba from compiling a kernel once for each literal.
    no, yes = np.bool_(False), np.bool_(True)
    for layer in range(len(model.matrices)):
        matrices, kind = model.matrices[layer], model.rotation_kinds[layer]
        rms_norm(thread, x.residual, count, model.norms[layer, 0], size, epsilon, x.normed)
        linear(thread, x.normed, count, weights, matrices[0:3], x.linear, x.qkv, no)
        cos, sin, head_norms = rotation.cos[kind], rotation.sin[kind], model.head_norms[layer]
        rotate_and_store(thread, x.qkv, head_norms, model.heads, batch, cos, sin, x.queries, kv[layer], plan.page_size)
        attend(thread, x.queries, kv[layer], model.heads, model.windows[layer], batch, plan, x.attended)
        if layer == len(model.matrices) - 1:  # the pool has all that the other rows were needed for
            keep_rows(thread, batch.logit_rows, x.residual, x.attended, x.linear.adapters.of_row)
            count = len(batch.logit_rows)
        _add_to_residual(thread, x.attended, count, model, layer, no, x)
        rms_norm(thread, x.residual, count, model.norms[layer, 1], size, epsilon, x.normed)
        gated_linear(thread, x.normed, count, weights, matrices[4:6], x.linear, x.gated, model.is_gelu)
        _add_to_residual(thread, x.gated, count, model, layer, yes, x)
    rms_norm(thread, x.residual, count, model.final_norm, size, epsilon, x.normed)
    linear(thread, x.normed, count, weights, model.head, x.linear, logits, no)


def _entry_point(sources_digest: str) -> Any:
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


forward = _entry_point(SOURCES_DIGEST)
