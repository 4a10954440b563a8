"""Starts vLLM with our scheduler in it, and reads its counters."""

from pathlib import Path
from typing import Any

from vllm import AsyncEngineArgs, RequestOutput
from vllm.config import LoggingConfig
from vllm.logger import DEFAULT_LOGGING_CONFIG
from vllm.platforms import current_platform
from vllm.usage.usage_lib import UsageContext
from vllm.v1.engine.async_llm import AsyncLLM
from vllm.v1.metrics.loggers import StatLoggerBase

from endstop.engines.interface import EngineStats, KVStats
from endstop.engines.vllm.internals.outputs import KEY, add_output_keeping_results
from endstop.engines.vllm.internals.scheduler import SchedulerFactory
from endstop.engines.vllm.startup import ErrorLog
from endstop.guidance.vocabulary import Vocabulary

MAX_LOGIT_BIASES = 1024  # vLLM's workers raise past this, which would end every request


def device_type() -> str:
    """Returns vLLM's kind of device, or "" where it finds nothing that it can run on."""
    return str(current_platform.device_type)


def log_errors(args: AsyncEngineArgs, folder: Path) -> ErrorLog:
    """Has vLLM copy its errors to a log in `folder`. The log stays empty if the user has set up vLLM's logging."""
    errors, default = ErrorLog(folder, DEFAULT_LOGGING_CONFIG), LoggingConfig()
    if args.logging_config is None and default.configure_logging and not default.pylogging_config_file:
        args.logging_config = LoggingConfig(pylogging_config_file=str(errors.config_file))
    return errors


class Backend:
    """A running vLLM. Making one blocks until the model is loaded."""

    def __init__(
        self, args: AsyncEngineArgs, vocabulary: Vocabulary, tokenizer_folder: Path, max_chunk_interval_s: float
    ) -> None:
        config = args.create_engine_config(UsageContext.OPENAI_API_SERVER)  # for the batch sizes of `vllm serve`
        scheduling = config.scheduler_config
        if config.model_config.runner_type == "generate":
            scheduling.scheduler_cls = SchedulerFactory(
                scheduling.get_scheduler_cls(), vocabulary, tokenizer_folder, max_chunk_interval_s
            )
        RequestOutput.add = add_output_keeping_results
        self._counters = counters = _Counters()
        self.llm = AsyncLLM.from_vllm_config(config, stat_loggers=[lambda *_: counters], disable_log_stats=True)
        self.max_length: int = config.model_config.max_model_len
        self.max_running: int = scheduling.max_num_seqs
        self.max_loras: int = config.lora_config.max_loras if config.lora_config else 0
        self.max_lora_rank: int = config.lora_config.max_lora_rank if config.lora_config else 0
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
            kv_store=counters.kv_store,
        )


class _Counters(StatLoggerBase):  # type: ignore[misc]
    def __init__(self) -> None:
        self.running = self.waiting = self.hashed_pages = self.preemptions = self.generated_tokens = self.steps = 0
        self.kv_usage = 0.0
        self.kv_store: dict[str, int] = {}

    def record(self, scheduler_stats: Any, iteration_stats: Any, **_: Any) -> None:
        ours = scheduler_stats and (scheduler_stats.ec_connector_stats or {}).get(KEY)
        if ours:
            self.hashed_pages, self.preemptions, self.generated_tokens, self.steps, self.kv_store = ours
        elif iteration_stats:  # a pooling model has vLLM's own scheduler
            self.steps += 1
        if stats := scheduler_stats:
            self.running, self.kv_usage = stats.num_running_reqs, stats.kv_cache_usage
            self.waiting = stats.num_waiting_reqs + stats.num_skipped_waiting_reqs

    def log_engine_initialized(self) -> None:
        """The loader has a line of its own."""
