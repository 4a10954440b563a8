"""vLLM's `AsyncLLM` behind the `Engine` protocol."""

import asyncio
import math
from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress
from dataclasses import replace
from typing import Any

import vllm
from vllm.sampling_params import RequestOutputKind

from endstop.engines.adapter_cache import AdapterCache
from endstop.engines.guide_cache import FetchCompiled, GuideCacheMissError
from endstop.engines.limits import check_request, fit_budget
from endstop.engines.output_collector import OutputCollector
from endstop.engines.vllm.adapters import AdapterCopy, AdapterLoader
from endstop.engines.vllm.internals.backend import MAX_LOGIT_BIASES, Backend
from endstop.engines.vllm.internals.outputs import extra_args, read_chunk
from endstop.engines.vllm.process import VllmProcess
from endstop.engines.vllm.request_state import RequestPayload, is_paced
from endstop.engines.vllm.seen_prompts import SeenPrompts
from endstop.protocol.errors import ModelChangedError, RequestError
from endstop.protocol.messages import Adapter, GenerationRequest, Handover, TokenChunk, TokenLogprob

_MAX_ENCLOSED_BYTES = 64 << 10  # compiled constraints up to this size go with every request
_MAX_PENALTY = 1e9  # vLLM's float32 logits would overflow on a far larger one, and end every request


class VllmEngine(VllmProcess):
    def __init__(self, backend: Backend, vocabulary_size: int, fetch_compiled: FetchCompiled) -> None:
        super().__init__(backend, vocabulary_size)
        self._fetch_compiled = fetch_compiled
        self._adapters = AdapterCache(AdapterLoader(backend.llm), backend.max_loras) if backend.max_loras else None
        self._seen: SeenPrompts | None = None

    async def generate(self, request: GenerationRequest) -> AsyncGenerator[TokenChunk, None]:
        self.check_health()
        request = fit_budget(request, self.max_length)
        check_request(request, self.max_length, self._vocabulary_size, min_output_tokens=1)  # even to score a prompt
        if (count := len(request.sampling.logit_bias)) > MAX_LOGIT_BIASES:
            message = f"logit_bias has {count} entries, but vLLM takes at most {MAX_LOGIT_BIASES}."
            raise RequestError(message, "logit_bias")
        if self._seen:
            self._seen.add(request)
        chunks = self._chunks(request)
        async with aclosing(chunks if is_paced(request) else _paced(chunks, request.chunk_interval_s)) as paced:
            async for chunk in paced:
                yield chunk

    async def count_known_tokens(self, request: GenerationRequest) -> int:
        """vLLM does not tell. This goes by the prompts that the replica has had since it was first asked."""
        stats = self.stats()
        self._seen = self._seen or SeenPrompts(stats.kv.total * stats.page_size)
        return self._seen.count_known_tokens(request)

    async def prefill(self, request: GenerationRequest) -> Handover:
        """The connector holds the pages until the caller has fetched them, or until their lease runs out."""
        self.check_health()
        asked = Handover(0, {"do_remote_decode": True})
        # It hands over a prompt's pages alone, so a resumed request's output is left to the caller.
        request = replace(request, output_ids=(), sampling=replace(request.sampling, max_tokens=1), handover=asked)
        check_request(request, self.max_length, self._vocabulary_size)
        chunk, transfer = [result async for result in self._results(request)][-1]
        return Handover(chunk.num_cached_tokens, transfer)

    async def _chunks(self, request: GenerationRequest) -> AsyncGenerator[TokenChunk, None]:
        async with aclosing(self._results(request)) as results:
            async for chunk, _ in results:
                yield chunk

    async def _results(self, request: GenerationRequest) -> AsyncGenerator[tuple[TokenChunk, Any], None]:
        """Yields each of vLLM's outputs as a chunk, with its connector's word. Closing it aborts the request."""
        compiled = {each: await self._fetch_compiled(each) for each in request.constraints}
        is_small = sum(each.num_bytes for each in compiled.values()) <= _MAX_ENCLOSED_BYTES
        bare = replace(request, prompt_ids=(), images=(), prefix_keys=(), prediction_ids=())
        adapter = await self._load_adapter(request.adapter) if request.adapter else None
        lora = adapter and adapter.request
        # A handover's pages are freed once they are fetched, so such a request must never be sent twice.
        for enclosed in [compiled] if is_small or request.handover else [{}, compiled]:
            with suppress(GuideCacheMissError), self._translated_failures():
                prompt = await self._prompt(request.prompt_ids, request.images, request.cache_salt)
                params = _sampling_params(request, RequestPayload(bare, enclosed))
                outputs = self._backend.llm.generate(prompt, params, request.request_id, lora_request=lora)
                async with aclosing(outputs):
                    num_cached = 0
                    async for output in outputs:
                        chunk = self._read(output, request, num_cached)
                        num_cached = chunk.num_cached_tokens
                        yield chunk, output.kv_transfer_params
                return

    async def _load_adapter(self, adapter: Adapter) -> AdapterCopy:
        if self._adapters is None or adapter.rank > self._backend.max_lora_rank:
            raise ModelChangedError  # this replica is older than the adapter, and is being replaced
        try:
            return await self._adapters.get(adapter)
        except RequestError:
            self.check_health()  # if vLLM has died, another replica can take the request
            raise

    def _read(self, output: Any, request: GenerationRequest, num_cached: int) -> TokenChunk:
        """Only a request's first output says how many tokens were cached. `num_cached` is that, for the later ones."""
        completion = output.outputs[0]
        if chunk := read_chunk(output):
            chunk = replace(chunk, num_cached_tokens=chunk.num_cached_tokens or num_cached)
        else:
            chunk = TokenChunk(tuple(completion.token_ids), num_cached_tokens=num_cached)
        if output.finished and not chunk.finish_reason:
            raise RuntimeError(f"it ended the request with {completion.finish_reason}")
        if not (completion.logprobs or output.prompt_logprobs):
            return chunk
        prompt_logprobs = (output.prompt_logprobs or [])[1:]
        scored_ids = request.prompt_ids[1 : 1 + len(prompt_logprobs)]  # none, but in the first output
        return replace(
            chunk,
            logprobs=self._logprobs(chunk.token_ids, completion.logprobs, request.sampling.logprobs),
            prompt_logprobs=self._logprobs(scored_ids, prompt_logprobs, request.sampling.prompt_logprobs),
        )

    def _logprobs(self, token_ids: tuple[int, ...], rows: Any, num_top: int | None) -> tuple[TokenLogprob, ...]:
        """Converts vLLM's rows, each with the likeliest tokens and the chosen one. Masked tokens are left out."""
        entries = []
        for token_id, row in zip(token_ids, rows or (), strict=False):
            top = [
                (index, each.logprob)
                for index, each in sorted(row.items(), key=lambda pair: pair[1].rank)
                if each.rank <= num_top and index < self._vocabulary_size and math.isfinite(each.logprob)
            ]
            entries.append(TokenLogprob(token_id, row[token_id].logprob, tuple(top[:num_top])))
        return tuple(entries)


async def _paced(chunks: AsyncGenerator[TokenChunk, None], interval_s: float) -> AsyncGenerator[TokenChunk, None]:
    """Joins chunks by interval, for a request whose tokens the engine process cannot hold back."""
    collector = OutputCollector(interval_s)

    async def relay() -> None:
        try:
            async for chunk in chunks:
                collector.put(chunk)
        except Exception as error:
            collector.put(error)

    task = asyncio.create_task(relay())
    try:
        async for chunk in collector.read():
            yield chunk
    finally:
        task.cancel()


def _sampling_params(request: GenerationRequest, payload: RequestPayload) -> vllm.SamplingParams:
    """Returns vLLM's parameters. Stop tokens and `min_tokens` are left out, since the `TokenPolicy` applies them."""
    sampling = request.sampling
    return vllm.SamplingParams(
        max_tokens=max(sampling.max_tokens, len(request.output_ids) + 1),
        ignore_eos=True,
        # One seed in a batch turns off vLLM's fastest sampler.
        seed=(sampling.seed + 2**63) % 2**64 - 2**63 if sampling.is_seed_given else None,
        temperature=sampling.temperature if sampling.top_p else 0,  # vLLM refuses a top_p of 0
        top_p=sampling.top_p or 1,
        top_k=min(max(0, sampling.top_k), 2**31 - 1),
        min_p=sampling.min_p,
        presence_penalty=sampling.presence_penalty,
        frequency_penalty=sampling.frequency_penalty,
        repetition_penalty=min(max(sampling.repetition_penalty, 1 / _MAX_PENALTY), _MAX_PENALTY),
        logit_bias=dict(sampling.logit_bias) or None,
        logprobs=sampling.logprobs,
        prompt_logprobs=None if request.output_ids else sampling.prompt_logprobs,
        detokenize=False,
        output_kind=RequestOutputKind.DELTA,
        extra_args=extra_args(payload),
        skip_clone=True,
    )
