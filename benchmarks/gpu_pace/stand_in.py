"""A vLLM worker that pretends to be a GPU. A step takes a set time and no CPU, and each request writes its script.

As on a GPU, steps queue up and run while the scheduler works on, and a step's sampling waits for its masks.
"""

import json
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from vllm.v1.outputs import EMPTY_MODEL_RUNNER_OUTPUT, AsyncModelRunnerOutput, ModelRunnerOutput
from vllm.v1.worker.cpu_worker import CPUWorker

from benchmarks.gpu_pace.checkpoint import SCRIPTS_FILE, STEP_FILE
from endstop.guidance import TokenizerInfo
from endstop.protocol.bitmask import Bitmask, unpack


@dataclass(slots=True)
class _Writer:
    """One request's place in its script."""

    text: bytes
    usual_tokens: dict[int, int]  # the tokenizer's own, by the offset at which each begins
    num_prefill_tokens: int
    offset: int


class _LateOutput(AsyncModelRunnerOutput):  # type: ignore[misc]
    def __init__(self, output: ModelRunnerOutput, ready_at: float) -> None:
        self._output, self._ready_at = output, ready_at

    def get_output(self) -> ModelRunnerOutput:
        time.sleep(max(0, self._ready_at - time.monotonic()))
        return self._output

    def get_kv_connector_output(self) -> None:
        return None


class StandInWorker(CPUWorker):  # type: ignore[misc]
    def load_model(self, **options: Any) -> None:
        super().load_model(**options)
        self._folder = Path(self.model_config.model)
        self._info = TokenizerInfo.from_pretrained(self._folder)
        texts = [text.encode() for text in json.loads((self._folder / SCRIPTS_FILE).read_bytes())]
        self._scripts = [(text, self._tokens_by_offset(text)) for text in texts]
        self._writers: dict[str, _Writer] = {}
        self._step_s = self._busy_until = 0.0

    def execute_model(self, step: Any) -> Any:
        for request_id in step.finished_req_ids:
            self._writers.pop(request_id, None)
        if not step.total_num_scheduled_tokens:
            return EMPTY_MODEL_RUNNER_OUTPUT
        cached = step.scheduled_cached_reqs
        self._step, self._num_computed = step, dict(zip(cached.req_ids, cached.num_computed_tokens, strict=True))
        if step.scheduled_new_reqs:
            self._step_s = float((self._folder / STEP_FILE).read_text()) / 1000
        for new in step.scheduled_new_reqs:  # a request that was preempted is new again
            offset = sum(len(self._info.content[each]) for each in new.prefill_token_ids[len(new.prompt_token_ids) :])
            text, usual_tokens = self._scripts[new.sampling_params.seed]
            self._writers[new.req_id] = _Writer(text, usual_tokens, len(new.prefill_token_ids), offset)
            self._num_computed[new.req_id] = new.num_computed_tokens
        self._busy_until = max(self._busy_until, time.monotonic()) + self._step_s
        return None

    def sample_tokens(self, masks: Any) -> _LateOutput:
        self._busy_until = max(self._busy_until, time.monotonic())
        rows = dict(zip(masks.structured_output_request_ids, masks.grammar_bitmask, strict=False)) if masks else {}
        sampled = []
        for request_id, count in self._step.num_scheduled_tokens.items():
            writer = self._writers[request_id]
            is_prefilled = self._num_computed[request_id] + count >= writer.num_prefill_tokens
            sampled.append([self._write(writer, rows.get(request_id))] if is_prefilled else [])
        output = ModelRunnerOutput(req_ids=list(self._step.num_scheduled_tokens), sampled_token_ids=sampled)
        return _LateOutput(output, self._busy_until)

    def _write(self, writer: _Writer, row: Bitmask | None) -> int:
        token_id = writer.usual_tokens.get(writer.offset)
        if token_id is None or (row is not None and not row.item(token_id >> 5) >> (token_id & 31) & 1):
            token_id = self._second_choice(writer.text[writer.offset :], row)
        writer.offset += len(self._info.content[token_id])
        return token_id

    def _second_choice(self, rest: bytes, row: Bitmask | None) -> int:
        """Returns the longest allowed token that keeps to the script, or else an end token, or else any allowed."""
        for token_id in (*reversed(self._info.speller.openings(rest)), *self._info.end_ids):
            if row is None or row.item(token_id >> 5) >> (token_id & 31) & 1:
                return token_id
        assert row is not None
        return int(np.flatnonzero(unpack(np.ascontiguousarray(row), self._info.vocab_size))[0])

    def _tokens_by_offset(self, text: bytes) -> dict[int, int]:
        token_ids = self._info.encode(text)
        offsets = np.cumsum([0, *self._info.lengths[token_ids]]).tolist()
        return dict(zip(offsets, [*token_ids, self._info.end_ids[0]], strict=True))
