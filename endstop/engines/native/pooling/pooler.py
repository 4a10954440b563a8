"""A pooling model on a thread of its own, behind the `Pooler` protocol."""

import asyncio
import logging
import threading
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice

import numpy as np

from endstop.engines.fair_queue import FairQueue
from endstop.engines.interface import EngineStats, KVStats
from endstop.engines.limits import check_inputs
from endstop.engines.native.pooling.batching import choose_batch
from endstop.engines.native.pooling.model import PoolingModel
from endstop.engines.native.vision import no_images_error
from endstop.logs import log_failure
from endstop.protocol.errors import ReplicaLostError, RequestError
from endstop.protocol.messages import EncodedInput, PoolingRequest, Vectors

logger = logging.getLogger(__name__)

_WINDOW = 2048  # a batch is chosen among this many of the inputs that are next in line


@dataclass(eq=False)
class _Job:
    """One request: the vectors that it has so far, by input index, and the future that its caller awaits."""

    request_id: str
    size: int
    rows: dict[int, Vectors] = field(default_factory=dict)
    result: Future[Vectors] = field(default_factory=Future)

    def finish(self, outcome: Vectors | Exception) -> None:
        with suppress(InvalidStateError):  # its caller has gone
            if isinstance(outcome, Exception):
                self.result.set_exception(outcome)
            else:
                self.result.set_result(outcome)


@dataclass(frozen=True, eq=False, slots=True)
class _Item:
    """One input of a request. Inputs are queued and batched one by one."""

    job: _Job
    row: int
    input: EncodedInput


class NativePooler:
    """An engine for embedding and classification models, which batches the waiting inputs of all requests.

    It never waits for a batch to fill, so a lone request starts at once.
    """

    def __init__(
        self, model: PoolingModel, vocabulary_size: int, max_length: int, max_step_tokens: int, max_running: int = 64
    ) -> None:
        self.max_length = max_length
        self.max_running = max_running  # it only measures the load, since a batch is bounded by its tokens
        self._model = model
        self._vocabulary_size = vocabulary_size
        self._max_step_tokens = max_step_tokens
        self._changed = threading.Condition()
        self._waiting: FairQueue[_Item] = FairQueue()
        self._is_closed = False
        self._num_running = self._num_steps = 0
        self._thread = threading.Thread(target=self._serve, name="pooler", daemon=True)
        self._thread.start()

    async def pool(self, request: PoolingRequest) -> Vectors:
        check_inputs(request, self.max_length, self._vocabulary_size)
        if not self._model.takes_images and any(each.images for each in request.inputs):
            raise no_images_error("input")
        job = _Job(request.request_id, len(request.inputs))
        items = [_Item(job, row, each) for row, each in enumerate(request.inputs)]
        with self._changed:
            self.check_health()
            for item in items:
                self._waiting.add(item, request.share)
            self._changed.notify()
        try:
            return await asyncio.wrap_future(job.result)
        except BaseException:
            with self._changed:
                for item in filter(self._waiting.__contains__, items):
                    self._waiting.remove(item)
            raise

    def stats(self) -> EngineStats:
        return EngineStats(
            engine="native",
            device=str(self._model.device),
            path="pooling",
            running=self._num_running,
            waiting=len(self._waiting),
            kv=KVStats(0, 0, 0, 0),
            page_size=0,
            preemptions=0,
            generated_tokens=0,
            steps=self._num_steps,
        )

    def check_health(self) -> None:
        if self._is_closed or not self._thread.is_alive():
            raise ReplicaLostError("The engine has stopped.")

    def close(self) -> None:
        with self._changed:
            self._is_closed = True
            self._changed.notify()
        self._thread.join()
        self._model.close()
        with self._changed:
            abandoned = list(self._waiting)
        for item in abandoned:
            item.job.finish(ReplicaLostError("The engine was closed."))

    def _serve(self) -> None:
        while batch := self._next_batch():
            self._run(batch)

    def _next_batch(self) -> list[_Item]:
        """Waits for inputs, and takes a batch of them from the queue. Returns an empty one once closed."""
        with self._changed:
            self._num_running = 0
            self._changed.wait_for(lambda: self._is_closed or self._waiting)
            if self._is_closed:
                return []
            head, *others = islice(self._waiting.next_in_line(), _WINDOW)
            # An input with images runs alone.
            candidates = [head] if head.input.images else [head, *(item for item in others if not item.input.images)]
            indices = choose_batch([len(item.input.token_ids) for item in candidates], self._max_step_tokens)
            batch = [candidates[index] for index in indices]
            for item in batch:
                self._waiting.start(item)
                self._waiting.charge(item, len(item.input.token_ids))
                self._waiting.remove(item)
            self._num_running = len(batch)
            return batch

    def _run(self, batch: list[_Item]) -> None:
        try:
            vectors = self._model.run([item.input for item in batch])
        except Exception as error:
            if len(batch) == 1:
                log_failure(logger, error, batch[0].job.request_id)
                batch[0].job.finish(RequestError(f"The model failed on input {batch[0].row}: {error}", status=500))
                return
            for item in batch:  # retry each alone, so that only the request at fault fails
                self._run([item])
            return
        self._num_steps += 1
        for item, vector in zip(batch, vectors, strict=True):
            job = item.job
            job.rows[item.row] = vector
            if len(job.rows) == job.size:
                job.finish(np.stack([job.rows[index] for index in range(job.size)]))
