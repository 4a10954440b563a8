"""Runs a BERT model's encoder layers on the fused CPU kernels. Its embeddings and its head stay transformers' own."""

from typing import Any

import numpy as np
import torch
from gguf import GGMLQuantizationType as WeightType
from torch import Tensor
from transformers.modeling_outputs import BaseModelOutputWithPastAndCrossAttentions

from endstop.engines.file_lock import file_lock
from endstop.engines.native.batch import Batch, Indices
from endstop.engines.native.kernels import bert
from endstop.engines.native.kernels.attention import plan_attention
from endstop.engines.native.kernels.heads import Heads
from endstop.engines.native.kernels.linear import linear_scratch
from endstop.engines.native.kernels.simd import TALL_ROWS, WIDTH, aligned_zeros, padded
from endstop.engines.native.kernels.thread_pool import ThreadPool
from endstop.engines.native.runners.fused.matrices import MatrixPlan, pack_matrices
from endstop.engines.native.runners.fused.sources import ModelTensors
from endstop.protocol.errors import ConfigError

_PAGE_SIZE = 16
_QKV = "attention.self.query", "attention.self.key", "attention.self.value"
_OTHER_MATRICES = "attention.output.dense", "intermediate.dense", "output.dense"
_TOLERANCE = 1e-3


def fuse_encoder(model: Any, num_threads: int) -> None:
    """Replaces the model's encoder in place. Raises `ConfigError` unless a padded probe then gives the same states."""
    token_ids = torch.from_numpy(np.random.default_rng(0).integers(model.config.vocab_size, size=(2, 5)))
    is_real = torch.arange(5) < torch.tensor([[5], [3]])

    @torch.inference_mode()
    def probe() -> Any:
        return model(input_ids=token_ids, attention_mask=is_real.long()).last_hidden_state[is_real]

    model.set_attn_implementation("sdpa")  # which decides the form of the mask that the encoder is given
    expected = probe()
    model.encoder = FusedEncoder(model.encoder, num_threads)
    with file_lock("kernels"):  # the first replica leaves them in numba's cache for the others
        difference = (probe() - expected).norm() / expected.norm()
    if not difference <= _TOLERANCE:
        raise ConfigError(
            f"The fused path cannot serve {type(model).__name__}: its states are {difference:.1%} off transformers' "
            "own. Set engine_args.fused to false."
        )


class FusedEncoder(torch.nn.Module):
    """Stands in for a transformers `BertEncoder`, and computes nothing for the padding."""

    def __init__(self, encoder: Any, num_threads: int) -> None:
        super().__init__()
        self._threads = ThreadPool(num_threads)
        self._model = _pack(encoder)
        self._activations = self._new_activations(0)

    def forward(self, hidden_states: Tensor, attention_mask: Tensor | None = None, **_: Any) -> Any:
        """`attention_mask` is [inputs, 1, queries, keys], or None if there is no padding, which is on the right."""
        is_real = np.ones(hidden_states.shape[:2], bool) if attention_mask is None else attention_mask[:, 0, 0].numpy()
        lengths, model = is_real.sum(axis=1), self._model
        batch = _batch_of(lengths)
        num_rows, num_slots = len(batch.positions), len(batch.pages) * _PAGE_SIZE
        if num_slots > self._activations.kv.shape[2]:
            self._activations = self._new_activations(1 << (num_slots - 1).bit_length())
        x, states = self._activations, hidden_states.numpy()
        x.states[:num_rows] = states[is_real]
        at_ends = batch._replace(positions=np.repeat(lengths - 1, lengths))
        plan = plan_attention(batch, model.heads, _PAGE_SIZE, np.float32, self._threads.num_threads)
        num_phases = len(model.matrices) * bert.MAX_PHASES_PER_LAYER
        self._threads.run(bert.encode, num_phases, model, batch, at_ends, plan, x)
        states[is_real] = x.states[:num_rows]
        return BaseModelOutputWithPastAndCrossAttentions(last_hidden_state=hidden_states)

    def close(self) -> None:
        self._threads.close()

    def _new_activations(self, num_slots: int) -> bert.BertActivations:
        heads, rows, depths = self._model.heads, num_slots + TALL_ROWS, self._model.matrices["depth"][0]
        dim = padded(heads.size)
        return bert.BertActivations(
            states=aligned_zeros((rows, depths[0])),
            qkv=aligned_zeros((rows, 3 * heads.num_kv_heads * dim)),
            queries=aligned_zeros((heads.num_kv_heads, rows, dim)),
            kv=aligned_zeros((2, heads.num_kv_heads, num_slots, dim)),
            attended=aligned_zeros((rows, depths[0])),
            widened=aligned_zeros((rows, depths[-1])),
            empty=np.zeros((rows, 0), np.float32),
            linear=linear_scratch(self._threads.num_threads, 0, 0),
        )


def _pack(encoder: Any) -> bert.BertWeights:
    config, source = encoder.config, ModelTensors(encoder.state_dict())
    head_size, plans = config.hidden_size // config.num_attention_heads, []
    for index in range(len(encoder.layer)):
        for name in (*_QKV, *_OTHER_MATRICES):
            num_rows, num_columns = source.shape(f"layer.{index}.{name}.weight")
            run = head_size if name in _QKV else num_rows
            plans.append(
                MatrixPlan(f"layer.{index}.{name}", 0, num_rows, num_columns, run, WeightType.F32, has_bias=True)
            )
    matrices, weights = pack_matrices(plans, source, None)
    matrices = matrices.reshape(len(encoder.layer), -1)
    matrices["column"][:, :3] = np.arange(3) * matrices["num_panels"][:, :3] * WIDTH
    norms = [
        [[norm.weight.detach(), norm.bias.detach()] for norm in (it.attention.output.LayerNorm, it.output.LayerNorm)]
        for it in encoder.layer
    ]
    heads = Heads(config.num_attention_heads, 1, head_size, head_size**-0.5, 0.0)
    return bert.BertWeights(float(config.layer_norm_eps), heads, np.array(norms, np.float32), matrices, weights)


def _batch_of(lengths: Indices) -> Batch:
    """Returns a batch of inputs with these lengths, each in whole pages of its own. Only its layout has meaning."""
    span_starts = np.concatenate([[0], lengths.cumsum()])
    spans = np.repeat(np.arange(len(lengths)), lengths)
    positions = np.arange(span_starts[-1]) - span_starts[spans]
    page_starts = np.concatenate([[0], (-(-lengths // _PAGE_SIZE)).cumsum()])
    slots, pages = page_starts[spans] * _PAGE_SIZE + positions, np.arange(page_starts[-1])
    no_adapters, no_images = np.zeros_like(positions), np.zeros((0, 0), np.float32)
    return Batch(positions, positions, spans, span_starts, slots, pages, page_starts, positions, no_adapters, no_images)
