"""Our code in vLLM's engine process: a layer over its scheduler.

Masks take vLLM's own path for structured output, which overlaps with the forward pass. A token that its policy refuses
is dropped before the scheduler sees it, and the request is preempted. That discards the steps in flight and tells the
workers the true tokens, and with the prefix cache it costs only the last page.

Tokens leave the engine process in chunks, since vLLM spends more on passing an output on than on scheduling it.
"""

import pickle
import time
from collections import Counter
from concurrent.futures import Future
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from vllm.sampling_params import StructuredOutputsParams
from vllm.v1.request import Request, RequestStatus
from vllm.v1.structured_output.request import StructuredOutputRequest

from endstop.engines.guide_cache import GuideCache
from endstop.engines.vllm.chunk_timer import ChunkTimer
from endstop.engines.vllm.internals.outputs import KEY, STORE_COUNTS
from endstop.engines.vllm.request_queue import FairRequestQueue
from endstop.engines.vllm.request_state import Delivery, RequestPayload, RequestState
from endstop.guidance.vocabulary import Vocabulary
from endstop.models.tokenizers.loading import load_tokenizer_info
from endstop.protocol.bitmask import Bitmask, num_words
from endstop.protocol.messages import TokenChunk


@dataclass(frozen=True, eq=False)
class SchedulerFactory:
    """Stands in for a scheduler class, and is pickled with the config into the engine process."""

    base: type  # the one that vLLM would have used
    vocabulary: Vocabulary = field(repr=False)
    tokenizer_folder: Path = field(repr=False)
    max_chunk_interval_s: float = 0

    def __call__(self, **arguments: Any) -> Any:
        trusts_code = arguments["vllm_config"].model_config.trust_remote_code
        guides = GuideCache(load_tokenizer_info(self.vocabulary, self.tokenizer_folder, trusts_code))
        scheduler_class = type(f"Guided{self.base.__name__}", (_GuidedScheduler, self.base), {})
        return scheduler_class(guides, self.max_chunk_interval_s, **arguments)


class _MaskProvider:
    """Takes the place of vLLM's `StructuredOutputManager`."""

    def __init__(self, states: dict[str, RequestState], config: Any, vocab_size: int) -> None:
        self._states = states
        self._num_words = num_words(vocab_size)  # the model may have more logits than that, and their bits stay clear
        shape = config.scheduler_config.max_num_seqs, 1 + config.num_speculative_tokens
        self._words = np.zeros((*shape, num_words(config.model_config.get_vocab_size())), np.int32)

    def grammar_bitmask(self, _: Any, request_ids: list[str], drafts: dict[str, list[int]]) -> Bitmask:
        """Returns a view of one buffer, which the next step writes over. vLLM's own manager does the same."""
        words = self._words[: len(request_ids)]
        for rows, request_id in zip(words[:, :, : self._num_words], request_ids, strict=True):
            num_written = self._states[request_id].write_masks(rows, drafts.get(request_id, ()))
            if num_written < len(rows):
                rows[num_written:] = -1
        return words.reshape(-1, words.shape[-1])

    def accept_tokens(self, request: Request, token_ids: list[int]) -> bool:
        return True  # the request's policy has seen them

    def trim_spec_tokens(self, request: Request, draft_ids: list[int]) -> list[int]:
        """Removes the padding from a masked request's drafts, as vLLM's own grammars do."""
        return draft_ids[: draft_ids.index(-1)] if request.use_structured_output and -1 in draft_ids else draft_ids


_Scheduler: Any = object  # the class beneath is known only in the engine process


class _GuidedScheduler(_Scheduler):  # type: ignore[misc]
    """A layer over vLLM's scheduler that passes every sampled token through its request's `TokenPolicy`."""

    def __init__(self, guides: GuideCache, max_chunk_interval_s: float, **arguments: Any) -> None:
        super().__init__(**arguments)
        self._guides = guides
        self._states: dict[str, RequestState] = {}
        self._num_preemptions = 0  # for want of pages
        self._num_tokens = self._num_steps = 0
        self._chunk_timer = ChunkTimer(max_chunk_interval_s)
        self._resting: dict[str, float] = {}  # until when, by request
        self.waiting = FairRequestQueue()
        self._left_out: Request | None = None  # the next request, if the last step had no place or no pages for it
        self.structured_output_manager = _MaskProvider(self._states, self.vllm_config, guides.info.vocab_size)

    def add_request(self, request: Request) -> None:
        # The payload is taken out, or it would be sent on to every worker.
        payload: RequestPayload = pickle.loads(request.sampling_params.extra_args.pop(KEY))
        state = self._states[request.request_id] = RequestState(payload, self._guides)
        self.waiting.expect(request, payload.request.share)
        if payload.request.output_ids:
            # As if it had been preempted, so that penalties and seeded sampling count from the true prompt.
            request.append_output_token_ids(list(payload.request.output_ids))
            request.num_preemptions = 1
        if payload.request.constraints or not state.ready.done():
            request.structured_output_request = _masked(state.ready)
            request.status = RequestStatus.WAITING_FOR_STRUCTURED_OUTPUT_GRAMMAR
        super().add_request(request)

    def schedule(self, *args: Any, **kwargs: Any) -> Any:
        fair = self.waiting.fair
        is_blocked = fair and fair.peek() is self._left_out
        if is_blocked and (victim := fair.make_way()) and victim.status == RequestStatus.RUNNING:
            self.running.remove(victim)
            self._preempt_request(victim, time.monotonic())
        held = list(dict.fromkeys([*self._wanting_adapter(), *self._rest()]))
        self.waiting.remove_requests(held)
        step = super().schedule(*args, **kwargs)
        self.waiting.prepend_requests(reversed(held))
        for request_id, num_tokens in step.num_scheduled_tokens.items():
            fair.charge(self.requests[request_id], num_tokens)
        for new in step.scheduled_new_reqs:
            self._states[new.req_id].note_start(min(new.num_computed_tokens, len(new.prompt_token_ids)))
        has_budget = step.total_num_scheduled_tokens < self.max_num_scheduled_tokens
        head = fair.peek() if fair and has_budget else None
        self._left_out = head if head and head not in held and self._is_ready(head) else None
        return step

    def _handle_blocked_waiting_request(self, request: Request) -> bool:
        """After a connector's load, vLLM would take a resumed request for one that its workers already know."""
        is_ready: bool = super()._handle_blocked_waiting_request(request)
        if request.status == RequestStatus.PREEMPTED and not self._states[request.request_id].has_started:
            request.status = RequestStatus.WAITING
        return is_ready

    def _is_ready(self, request: Request) -> bool:
        """Returns whether a waiting request lacks nothing but room."""
        return self._states[request.request_id].ready.done() and not request.num_stale_output_tokens

    def _wanting_adapter(self) -> list[Request]:
        """If the batch has no place for the next request's adapter, returns it and those that must wait behind it.

        Those are the requests of the batch's rarest adapter, which so runs out. vLLM would let them pass for ever.
        """
        if not (self.lora_config and self.waiting and (head := self.waiting.peek_request()).lora_request):
            return []
        counts = Counter(each.lora_request for each in self.running if each.lora_request)
        if head.lora_request in counts or len(counts) < self.lora_config.max_loras:
            return []
        rarest = min(counts, key=counts.__getitem__)
        return [head, *(each for each in self.waiting if each.lora_request == rarest)]

    def _rest(self) -> list[Request]:
        """Leaves out the requests that are resting, for having a slow guide, unless there is nothing else to do.

        Returns those of them that were sent back to the queue, to sample again.
        """
        if self._resting:
            now = time.monotonic()
            self._resting = {each: until for each, until in self._resting.items() if until > now}
        if not self._resting or all(each.request_id in self._resting for each in self.running):
            return []
        for request in self.running:
            if request.request_id in self._resting:
                request.next_decode_eligible_step = max(request.next_decode_eligible_step, self.current_step + 2)
        return [each for each in self.waiting if each.request_id in self._resting]

    def update_from_output(self, scheduler_output: Any, model_output: Any) -> Any:
        refused: list[Request] = []
        deliveries: dict[str, Delivery] = {}
        now = self._chunk_timer.begin_work()
        round_start = self._chunk_timer.round_start(now, len(self.running))
        for request_id, token_ids in zip(model_output.req_ids, model_output.sampled_token_ids or (), strict=False):
            request = self.requests.get(request_id)
            if not token_ids or request is None or request.is_finished() or _is_discarded(request):
                continue
            state = self._states[request_id]
            count, deliveries[request_id] = state.accept(token_ids, now, round_start)
            self._num_tokens += count
            if state.is_over:
                count = max(1, count)  # vLLM can end a request only on a token
                request.max_tokens = request.num_output_tokens + count
            elif count < len(token_ids):
                refused.append(request)
                if count == 0:  # they may come only with a token, and will be worked out again
                    model_output.prompt_logprobs_dict.pop(request_id, None)
            del token_ids[count:]
            if state.needs_mask != request.use_structured_output:
                request.structured_output_request = _masked(state) if state.needs_mask else None
            if state.rests_until > now:
                self._resting[request_id] = state.rests_until
        self._num_steps += bool(scheduler_output.total_num_scheduled_tokens)

        outputs = super().update_from_output(scheduler_output, model_output)
        for request in refused:
            self._sample_again(request)
        for batch in outputs.values():
            batch.outputs = [output for output in batch.outputs if _deliver(output, deliveries)]
        self._chunk_timer.end_work()
        return outputs

    def make_stats(self, *args: Any, **kwargs: Any) -> Any:
        stats = super().make_stats(*args, **kwargs)
        num_hashed = len(self.kv_cache_manager.block_pool.cached_block_hash_to_block)
        counts = num_hashed, self._num_preemptions, self._num_tokens, self._num_steps, dict(STORE_COUNTS)
        stats.ec_connector_stats = {KEY: counts}
        return stats

    def _sample_again(self, request: Request) -> None:
        if request.status == RequestStatus.RUNNING:
            self.running.remove(request)
            super()._preempt_request(request, time.monotonic())
        request.drop_stale_output = True
        request.is_prefill_chunk = True  # so that it is given neither drafts nor a mask for the steps in flight

    def _preempt_request(self, *args: Any, **kwargs: Any) -> None:
        self._num_preemptions += 1
        super()._preempt_request(*args, **kwargs)

    def _free_request(self, request: Request, *args: Any, **kwargs: Any) -> Any:
        del self._states[request.request_id]
        self.waiting.fair.remove(request)
        self._left_out = None  # there may be room now
        return super()._free_request(request, *args, **kwargs)


def _deliver(output: Any, deliveries: dict[str, Delivery]) -> bool:
    """Puts a request's delivery into its output for this step. Returns False if its tokens are still being held."""
    if (delivery := deliveries.get(output.request_id)) is None:
        return output.finish_reason is not None or output.request_id not in deliveries
    if isinstance(delivery, TokenChunk):
        output.new_token_ids = list(delivery.token_ids) or output.new_token_ids
        is_first = delivery.start_time or delivery.num_cached_tokens
        if not (is_first or delivery.finish_reason or delivery.closed_at or delivery.segments):
            return True
    output.ec_transfer_params = {KEY: [pickle.dumps(delivery)]}
    return True


def _masked(state: RequestState | Future[RequestState]) -> StructuredOutputRequest:
    """Returns the field that makes vLLM ask for a request's masks. A future holds the request back until it is done."""
    return StructuredOutputRequest(StructuredOutputsParams(json_object=True), state)


def _is_discarded(request: Request) -> bool:
    """Whether this step began before the request was sent back to sample again."""
    return bool(request.num_stale_output_tokens and request.drop_stale_output)
