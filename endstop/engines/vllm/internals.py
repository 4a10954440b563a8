"""Every use of what vLLM does not promise to keep. pyproject.toml pins the version, and `make test-vllm` tests it.

Our code enters vLLM's engine process as a layer over its scheduler. Masks take vLLM's own path for structured output,
which overlaps with the forward pass. A token that its gate refuses is dropped before the scheduler sees it, and the
request is preempted. That discards the steps in flight and tells the workers the true tokens, and with the prefix cache
it costs only the last page.

Reports and counters travel in the fields that belong to encoder-cache connectors, which the config therefore forbids.
"""

import pickle
import time
from concurrent.futures import Future
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from vllm import AsyncEngineArgs, RequestOutput
from vllm.config import LoggingConfig
from vllm.logger import DEFAULT_LOGGING_CONFIG
from vllm.platforms import current_platform
from vllm.sampling_params import StructuredOutputsParams
from vllm.v1.engine.async_llm import AsyncLLM
from vllm.v1.metrics.loggers import StatLoggerBase
from vllm.v1.request import Request, RequestStatus
from vllm.v1.structured_output.request import StructuredOutputRequest

from endstop.engines.protocol import EngineStats, KVStats
from endstop.engines.vllm.gate import Gate, Report
from endstop.engines.vllm.shelf import Shelf, Ticket
from endstop.engines.vllm.startup import ErrorLog
from endstop.guidance.lexicon import Lexicon
from endstop.text.encoder import content_encoder
from endstop.text.vocabulary import Vocabulary

MAX_LOGIT_BIASES = 1024  # vLLM's workers raise past this, which would end every request
_KEY = "endstop"


def device_type() -> str:
    """Empty where vLLM finds nothing that it can run on."""
    return str(current_platform.device_type)


def log_errors(args: AsyncEngineArgs, folder: Path) -> ErrorLog:
    """It stays empty if the user has set up vLLM's logging."""
    errors, default = ErrorLog(folder, DEFAULT_LOGGING_CONFIG), LoggingConfig()
    if args.logging_config is None and default.configure_logging and not default.pylogging_config_file:
        args.logging_config = LoggingConfig(pylogging_config_file=str(errors.config_file))
    return errors


def extra_args(ticket: Ticket) -> dict[str, Any]:
    return {_KEY: pickle.dumps(ticket)}


def token_types(type_ids: tuple[int, ...]) -> dict[str, Any] | None:
    """A pooling request's `extra_kwargs`. vLLM takes the one range of tokens that have type 1."""
    if 1 not in type_ids:
        return None
    return {"compressed_token_type_ids": (type_ids.index(1), type_ids.index(1) + type_ids.count(1))}


def read_report(output: RequestOutput) -> Report:
    data = (output.ec_transfer_params or {}).get(_KEY)
    return pickle.loads(data) if data else Report()


class Backend:
    """A running vLLM. Making one blocks until the model is loaded."""

    def __init__(self, args: AsyncEngineArgs, vocabulary: Vocabulary, tokenizer_folder: Path) -> None:
        config = args.create_engine_config()
        scheduling = config.scheduler_config
        if config.model_config.runner_type == "generate":
            scheduling.scheduler_cls = _SchedulerFactory(scheduling.get_scheduler_cls(), vocabulary, tokenizer_folder)
        self._counters = counters = _Counters()
        self.llm = AsyncLLM.from_vllm_config(config, stat_loggers=[lambda *_: counters], disable_log_stats=True)
        self.max_length: int = config.model_config.max_model_len
        self.max_running: int = scheduling.max_num_seqs
        self._path = "async" if scheduling.async_scheduling else "sync"
        self._page_size: int = config.cache_config.block_size
        self._num_pages = max(0, (config.cache_config.num_gpu_blocks or 0) - 1)  # one is a placeholder

    async def render(self, prompt: dict[str, Any]) -> Any:
        """Runs vLLM's own processor on a prompt with images, off the event loop."""
        return (await self.llm.renderer.render_cmpl_async([prompt]))[0]

    def stats(self) -> EngineStats:
        counters, total = self._counters, self._num_pages
        used = round(counters.kv_usage * total)
        # vLLM counts the pages that hold a prefix, in use or not. Of those in use, all do but each request's last.
        cached = min(total - used, max(0, counters.hashed_pages - max(0, used - counters.running)))
        return EngineStats(
            engine="vllm",
            device=device_type(),
            path=self._path,
            running=counters.running,
            # The counters come with each step, so they lack a request whose first step has not ended.
            waiting=max(counters.waiting, self.llm.output_processor.get_num_unfinished_requests() - counters.running),
            kv=KVStats(total, total - used - cached, cached, used),
            page_size=self._page_size,
            preemptions=counters.preemptions,
            generated_tokens=counters.generated_tokens,
            steps=counters.steps,
        )


class _Counters(StatLoggerBase):  # type: ignore[misc]
    def __init__(self) -> None:
        self.running = self.waiting = self.hashed_pages = self.preemptions = self.generated_tokens = self.steps = 0
        self.kv_usage = 0.0

    def record(self, scheduler_stats: Any, iteration_stats: Any, **_: Any) -> None:
        if iteration_stats:
            self.generated_tokens += iteration_stats.num_generation_tokens
            self.steps += 1
        if stats := scheduler_stats:
            self.running, self.kv_usage = stats.num_running_reqs, stats.kv_cache_usage
            self.waiting = stats.num_waiting_reqs + stats.num_skipped_waiting_reqs
            self.hashed_pages, self.preemptions = (stats.ec_connector_stats or {}).get(_KEY, (0, 0))

    def log_engine_initialized(self) -> None:
        """The loader has a line of its own."""


@dataclass(frozen=True, eq=False)
class _SchedulerFactory:
    """Stands in for a scheduler class, and is pickled with the config into the engine process."""

    base: type  # the one that vLLM would have used
    vocabulary: Vocabulary = field(repr=False)
    tokenizer_folder: Path = field(repr=False)

    def __call__(self, **arguments: Any) -> Any:
        trusts_code = arguments["vllm_config"].model_config.trust_remote_code
        lexicon = Lexicon(self.vocabulary, content_encoder(self.tokenizer_folder, trusts_code))
        return type(f"Gated{self.base.__name__}", (_Gated, self.base), {})(lexicon, **arguments)


class _Masks:
    """Takes the place of vLLM's `StructuredOutputManager`."""

    def __init__(self, gates: dict[str, Gate], config: Any) -> None:
        self._gates = gates
        self._rows_per_request = 1 + config.num_speculative_tokens
        self._words_per_row = -(-config.model_config.get_vocab_size() // 32)

    def grammar_bitmask(self, _: Any, request_ids: list[str], drafts: dict[str, list[int]]) -> NDArray[np.int32]:
        words = np.full((len(request_ids), self._rows_per_request, self._words_per_row), -1, np.int32)
        for rows, request_id in zip(words.view(np.uint8), request_ids, strict=True):
            for row, mask in zip(rows, self._gates[request_id].masks(drafts.get(request_id, ())), strict=False):
                bits = np.packbits(mask, bitorder="little")
                row[: len(bits)], row[len(bits) :] = bits, 0
        return words.reshape(-1, self._words_per_row)

    def accept_tokens(self, request: Request, token_ids: list[int]) -> bool:
        return True  # the gate has seen them

    def trim_spec_tokens(self, request: Request, draft_ids: list[int]) -> list[int]:
        """A masked request's drafts lose their padding, as with vLLM's own grammars."""
        return draft_ids[: draft_ids.index(-1)] if request.use_structured_output and -1 in draft_ids else draft_ids


_Scheduler: Any = object  # the class beneath is known only in the engine process


class _Gated(_Scheduler):  # type: ignore[misc]
    def __init__(self, lexicon: Lexicon, **arguments: Any) -> None:
        super().__init__(**arguments)
        self._vocabulary_size = lexicon.size
        self._shelf = Shelf(lexicon)
        self._gates: dict[str, Gate] = {}
        self._num_preemptions = 0  # for want of pages
        self.structured_output_manager = _Masks(self._gates, self.vllm_config)

    def add_request(self, request: Request) -> None:
        # Taken out, or it would be sent on to every worker.
        ticket: Ticket = pickle.loads(request.sampling_params.extra_args.pop(_KEY))
        gate = self._gates[request.request_id] = Gate(ticket.request, self._vocabulary_size)
        if ticket.request.output_ids:
            # As if it had been preempted, so that penalties and seeded sampling count from the true prompt.
            request.append_output_token_ids(list(ticket.request.output_ids))
            request.num_preemptions = 1
        if ticket.request.constraints:
            request.structured_output_request = _masked(self._shelf.equip(gate, ticket))
            request.status = RequestStatus.WAITING_FOR_STRUCTURED_OUTPUT_GRAMMAR
        super().add_request(request)

    def update_from_output(self, scheduler_output: Any, model_output: Any) -> Any:
        refused: list[Request] = []
        reports: dict[str, Report] = {}
        for request_id, token_ids in zip(model_output.req_ids, model_output.sampled_token_ids or (), strict=False):
            request = self.requests.get(request_id)
            if not token_ids or request is None or request.is_finished() or _is_discarded(request):
                continue
            gate = self._gates[request_id]
            count = gate.admit(token_ids)
            if gate.is_over:
                request.max_tokens = request.num_output_tokens + count
            elif count < len(token_ids):
                refused.append(request)
                if count == 0:  # they may come only with a token, and will be worked out again
                    model_output.prompt_logprobs_dict.pop(request_id, None)
            del token_ids[count:]
            if gate.needs_mask != request.use_structured_output:
                request.structured_output_request = _masked(gate) if gate.needs_mask else None
            if report := gate.report():
                reports[request_id] = report

        outputs = super().update_from_output(scheduler_output, model_output)
        for request in refused:
            self._sample_again(request)
        for output in (output for batch in outputs.values() for output in batch.outputs) if reports else ():
            if report := reports.get(output.request_id):
                output.ec_transfer_params = {_KEY: pickle.dumps(report)}
        return outputs

    def make_stats(self, *args: Any, **kwargs: Any) -> Any:
        stats = super().make_stats(*args, **kwargs)
        num_hashed = len(self.kv_cache_manager.block_pool.cached_block_hash_to_block)
        stats.ec_connector_stats = {_KEY: (num_hashed, self._num_preemptions)}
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
        del self._gates[request.request_id]
        return super()._free_request(request, *args, **kwargs)


def _masked(gate: Gate | Future[Gate]) -> StructuredOutputRequest:
    """vLLM asks for the masks of a request that has this, and holds the request back until a future is done."""
    return StructuredOutputRequest(StructuredOutputsParams(json_object=True), gate)


def _is_discarded(request: Request) -> bool:
    """Whether this step began before the request was sent back to sample again."""
    return bool(request.num_stale_output_tokens and request.drop_stale_output)
