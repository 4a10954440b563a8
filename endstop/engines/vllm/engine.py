"""vLLM's `AsyncLLM` behind the `Engine` protocol."""

import asyncio
import math
from collections.abc import AsyncGenerator, Awaitable, Callable
from dataclasses import replace
from typing import Any

import vllm
from vllm.sampling_params import RequestOutputKind

from endstop.engines.limits import check_length, check_request
from endstop.engines.mailbox import Mailbox
from endstop.engines.vllm import internals
from endstop.engines.vllm.process import VllmProcess
from endstop.engines.vllm.shelf import NotOnShelfError, Ticket
from endstop.errors import RequestError
from endstop.messages import Constraint, GenerationRequest, TokenChunk, TokenLogprob

FetchCompiled = Callable[[Constraint], Awaitable[bytes]]

_MAX_ENCLOSED_BYTES = 64 << 10  # compiled constraints up to this size go with every request
_MAX_PENALTY = 1e9  # vLLM's float32 logits would overflow on a far larger one, and end every request


class VllmEngine(VllmProcess):
    def __init__(self, backend: internals.Backend, vocabulary_size: int, fetch_compiled: FetchCompiled) -> None:
        super().__init__(backend, vocabulary_size)
        self._fetch_compiled = fetch_compiled

    async def generate(self, request: GenerationRequest) -> AsyncGenerator[TokenChunk, None]:
        self.check_health()
        check_request(request, self.max_length, self._vocabulary_size)
        # vLLM needs room for a token even to score a prompt.
        check_length(len(request.prompt_ids), None, self.max_length)
        if (count := len(request.sampling.logit_bias)) > internals.MAX_LOGIT_BIASES:
            message = f"logit_bias has {count} entries, but vLLM takes at most {internals.MAX_LOGIT_BIASES}."
            raise RequestError(message, "logit_bias")
        mailbox = Mailbox(request.chunk_interval_s)
        relay = asyncio.create_task(self._relay(request, mailbox))
        try:
            async for chunk in mailbox.read():
                yield chunk
        finally:
            relay.cancel()  # on which vLLM aborts the request

    async def _relay(self, request: GenerationRequest, mailbox: Mailbox) -> None:
        try:
            compiled = {each: await self._fetch_compiled(each) for each in request.constraints}
            is_small = sum(map(len, compiled.values())) <= _MAX_ENCLOSED_BYTES
            try:
                await self._run(request, compiled if is_small else {}, mailbox)
            except NotOnShelfError:
                await self._run(request, compiled, mailbox)
        except Exception as error:
            mailbox.put(error)

    async def _run(self, request: GenerationRequest, compiled: dict[Constraint, bytes], mailbox: Mailbox) -> None:
        num_closed = 0
        with self._translated_failures():
            prompt = await self._prompt(request.prompt_ids, request.images, request.cache_salt)
            params = _sampling_params(
                request, Ticket(replace(request, prompt_ids=(), images=(), prefix_keys=()), compiled)
            )
            async for output in self._backend.llm.generate(prompt, params, request.request_id):
                report, completion = internals.read_report(output), output.outputs[0]
                if report.error or (output.finished and not report.finish_reason):
                    raise report.error or RuntimeError(f"it ended the request with {completion.finish_reason}")
                token_ids = tuple(completion.token_ids[: len(completion.token_ids) - report.ends_with_filler])
                prompt_logprobs = (output.prompt_logprobs or [])[1:]
                scored_ids = request.prompt_ids[1 : 1 + len(prompt_logprobs)]  # none, but in the first output
                chunk = TokenChunk(
                    token_ids=token_ids,
                    logprobs=self._logprobs(token_ids, completion.logprobs, request.sampling.logprobs),
                    prompt_logprobs=self._logprobs(scored_ids, prompt_logprobs, params.prompt_logprobs),
                    num_cached_tokens=output.num_cached_tokens or 0,
                    finish_reason=report.finish_reason,
                    closed_at=report.closed_at[num_closed:],
                )
                num_closed = len(report.closed_at)
                mailbox.put(chunk)

    def _logprobs(self, token_ids: tuple[int, ...], rows: Any, num_top: int | None) -> tuple[TokenLogprob, ...]:
        """A row has the likeliest tokens and the chosen one. Those that a mask ruled out are at minus infinity."""
        entries = []
        for token_id, row in zip(token_ids, rows or (), strict=False):
            top = [
                (index, each.logprob)
                for index, each in sorted(row.items(), key=lambda pair: pair[1].rank)
                if each.rank <= num_top and index < self._vocabulary_size and math.isfinite(each.logprob)
            ]
            entries.append(TokenLogprob(token_id, row[token_id].logprob, tuple(top[:num_top])))
        return tuple(entries)


def _sampling_params(request: GenerationRequest, ticket: Ticket) -> vllm.SamplingParams:
    """Stop tokens and `min_tokens` are the gate's business."""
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
        extra_args=internals.extra_args(ticket),
        skip_clone=True,
    )
