"""Torch twins of the kernels that a CPU build of vLLM compiles, under the names and signatures that it calls.

`slots` maps each request of a batch to its row in the runner's state. `starts` has where each one's tokens begin.
"""

import torch
from torch.nn.functional import scaled_dot_product_attention


def _tokens(starts, num_requests):
    """For each token of the batch: its request, and its offset in that request's span."""
    starts = starts[: num_requests + 1].long()
    owners = torch.repeat_interleave(starts.diff())
    return owners, torch.arange(len(owners)) - starts[owners]


def _history(slots, starts, num_computed, all_ids, shift):
    owners, offsets = _tokens(starts, len(slots))
    rows = slots.long()[owners]
    return rows, all_ids[rows, (num_computed[rows] + offsets + shift).clamp(max=all_ids.shape[1] - 1)]


def init_cpu_memory_env(_nodes):
    """There is no NUMA node to bind to."""


def get_scheduler_metadata(*_):
    """The attention below needs no plan."""


def prepare_prefill_inputs_cpu(input_ids, _for_drafts, slots, starts, all_ids, prefill_lengths, num_computed):
    rows, known = _history(slots, starts, num_computed, all_ids, 0)
    batch = input_ids[: len(rows)]
    batch.copy_(known.where(num_computed[rows] < prefill_lengths[rows], batch))


def get_prompt_logprobs_token_ids_cpu(_num_tokens, starts, slots, num_computed, all_ids):
    return _history(slots, starts, num_computed, all_ids, 1)[1].long()


def prepare_pos_seq_lens_cpu(slots, starts, num_computed, positions, lengths):
    owners, offsets = _tokens(starts, len(slots))
    before = num_computed[slots.long()]
    positions[: len(owners)] = before[owners] + offsets
    lengths.zero_()[: len(slots)] = before + starts[: len(slots) + 1].diff()


def combine_sampled_and_draft_tokens_cpu(input_ids, slots, last_sampled, starts, lengths, prefill_lengths, *_):
    lasts, rows = starts[1 : len(slots) + 1].long() - 1, slots.long()
    is_decoding = lengths[: len(slots)] > prefill_lengths[rows]
    input_ids[lasts[is_decoding]] = last_sampled.flatten()[rows[is_decoding]].to(input_ids.dtype)
    return lasts


def post_update_cpu(
    slots, num_computed, last_sampled, _counts, sampled, num_sampled, _rejected, starts, all_ids, totals
):
    """This runner does not speculate, so a request gains one token or none."""
    is_live = slots >= 0
    if starts is not None:
        num_computed[slots[is_live].long()] += starts[: len(slots) + 1].diff()[is_live]
    has_grown = is_live & (num_sampled > 0)
    rows, token_ids = slots[has_grown].long(), sampled[has_grown, 0]
    last_sampled.view(-1)[rows] = token_ids.to(last_sampled.dtype)
    all_ids[rows, totals[rows].long().clamp(max=all_ids.shape[1] - 1)] = token_ids.to(all_ids.dtype)
    totals[rows] += 1


def gather_block_table_cpu(table, gathered, slots, _num_blocks, num_padded):
    gathered[:num_padded].zero_()[: len(slots)] = table[slots.long()]


def compute_slot_mapping_kernel_impl(starts, positions, table, mapping, page_size):
    owners, _ = _tokens(starts, len(starts) - 1)
    positions = positions[: len(owners)]
    mapping[: len(owners)] = table[owners, positions // page_size].long() * page_size + positions % page_size


def compute_slot_mapping_cpu(table, mapping, slots, starts, positions, page_size, is_enabled, padding):
    mapping.fill_(padding)
    if is_enabled:
        compute_slot_mapping_kernel_impl(starts[: len(slots) + 1], positions, table[slots.long()], mapping, page_size)


def apply_logit_bias_cpu(logits, slots, _positions, _num_allowed, _allowed, num_biases, biased_ids, biases, *_):
    """Endstop sends vLLM neither allowed ids nor min_tokens."""
    for row, slot in zip(logits, slots.tolist(), strict=True):
        row[biased_ids[slot, : num_biases[slot]].long()] += biases[slot, : num_biases[slot]]


def cpu_topk_sampling(logits, top_k):
    floors = logits.sort(descending=True).values.gather(1, top_k.long()[:, None] - 1)
    logits.masked_fill_(logits < floors, -torch.inf)


def cpu_topp_sampling(logits, top_p):
    probabilities = logits.softmax(1).sort(descending=True).values
    cpu_topk_sampling(logits, (probabilities.cumsum(1) - probabilities < top_p[:, None]).sum(1))


def cpu_topk_topp_sampling(logits, top_k, top_p):
    cpu_topk_sampling(logits, top_k)
    cpu_topp_sampling(logits, top_p)


def gumbel_sample_cpu(logits, slots, temperatures, seeds, positions, applies_temperature, *_):
    """As on a GPU, the noise depends on the seed and the position alone."""
    scores = logits.double()
    for row, slot, position in zip(scores, slots.tolist(), positions.tolist(), strict=True):
        if slot >= 0 and (temperature := float(temperatures[slot])):
            source = torch.Generator().manual_seed((int(seeds[slot]) * 1_000_003 + position) % 2**63)
            row /= temperature if applies_temperature else 1
            row -= torch.empty_like(row).exponential_(generator=source).log()
    return scores.argmax(1)


def cpu_attn_reshape_and_cache(keys, values, key_pages, value_pages, mapping, *_):
    """Pages are [page, head, offset, channel]."""
    is_real = mapping >= 0
    pages, offsets = mapping[is_real] // key_pages.shape[2], mapping[is_real] % key_pages.shape[2]
    for cache, new in ((key_pages, keys), (value_pages, values)):
        cache[pages, :, offsets] = new[: len(mapping)][is_real]


def cpu_attention_with_kv_cache(
    queries, key_pages, value_pages, output, starts, lengths, scale, is_causal, alibi, window, table, softcap, *_
):
    if alibi is not None or window != -1 or softcap:
        raise NotImplementedError("The tests' models use plain attention.")
    for pages, start, end, length in zip(table, starts.tolist(), starts[1:].tolist(), lengths.tolist(), strict=False):
        pages = pages[: -(-length // key_pages.shape[2])]
        keys, values = (cache[pages].movedim(1, 0).flatten(1, 2)[:, :length] for cache in (key_pages, value_pages))
        is_visible = torch.arange(length) <= torch.arange(length - end + start, length)[:, None] if is_causal else None
        heads = queries[start:end].movedim(1, 0)
        mixed = scaled_dot_product_attention(heads, keys, values, is_visible, scale=scale, enable_gqa=True)
        output[start:end] = mixed.movedim(0, 1)
