"""The native engine: a core on a thread of its own, behind the `Engine` protocol."""

import logging
import threading
from collections.abc import AsyncGenerator
from queue import SimpleQueue

from endstop.engines.limits import check_request
from endstop.engines.mailbox import Mailbox
from endstop.engines.native.core import EngineCore, is_last
from endstop.engines.native.generation import Generation
from endstop.engines.native.vision import ImageEncoder, no_images
from endstop.engines.protocol import EngineStats, FindGuide
from endstop.errors import ReplicaLostError, RequestError
from endstop.logs import log_failure
from endstop.messages import GenerationRequest, PlacedImage, TokenChunk

logger = logging.getLogger(__name__)

_CHUNKS_PER_S = 64  # over all streams. Passing so many on takes the graph some 6% of a core, which the model may need.

# A generation with a mailbox is an arrival, one without is an abort, and None stops the thread.
_Command = tuple[Generation, Mailbox | None] | None


class NativeEngine:
    """Only the engine's thread touches the core. Others send it commands, and read the stats that it publishes."""

    def __init__(
        self,
        core: EngineCore,
        vocabulary_size: int,
        max_length: int,
        find_guide: FindGuide | None,
        vision: ImageEncoder | None,
        max_chunk_interval_s: float = 0,
    ) -> None:
        self.max_length = max_length
        self.max_running = core.max_running
        self._core = core
        self._find_guide = find_guide
        self._vision = vision
        self._max_chunk_interval_s = max_chunk_interval_s
        self._vocabulary_size = vocabulary_size
        self._commands: SimpleQueue[_Command] = SimpleQueue()
        self._mailboxes: dict[Generation, Mailbox] = {}
        self._stats = core.stats()
        self._failure: ReplicaLostError | None = None
        self._thread = threading.Thread(target=self._serve, name="engine", daemon=True)
        self._thread.start()

    async def generate(self, request: GenerationRequest) -> AsyncGenerator[TokenChunk, None]:
        self.check_health()
        check_request(request, self.max_length, self._vocabulary_size)
        guide = await self._find_guide(request) if self._find_guide else None
        if request.constraints and not guide:
            raise RequestError("This engine was loaded without guidance, so it cannot enforce a constraint.")
        generation, mailbox = Generation(request, self._vocabulary_size, guide), Mailbox(request.chunk_interval_s)
        for placed in request.images:
            await self._embed(generation, placed)
        self._commands.put((generation, mailbox))
        try:
            async for chunk in mailbox.read():
                yield chunk
        finally:
            self._commands.put((generation, None))

    def stats(self) -> EngineStats:
        return self._stats

    def check_health(self) -> None:
        if self._failure:
            raise self._failure

    def close(self) -> None:
        self._commands.put(None)
        self._thread.join()
        self._core.close()
        if self._vision:
            self._vision.close()

    async def _embed(self, generation: Generation, placed: PlacedImage) -> None:
        if self._vision is None:
            raise no_images()
        try:
            generation.embed(placed, self._vision.token_id, await self._vision.encode(placed.image))
        except Exception as error:
            log_failure(logger, error, generation.request.request_id)
            raise RequestError(f"The model failed on an image: {error}", status=500) from error

    def _serve(self) -> None:
        try:
            self._step_until_closed()
        except Exception as error:
            logger.exception("The engine has failed.")
            self._fail(f"The engine has failed: {error!r}")
            while command := self._commands.get():  # those that were sent before the failure showed
                if command[1] and self._failure:
                    command[1].put(self._failure)
        else:
            self._fail("The engine was closed.")

    def _fail(self, reason: str) -> None:
        self._failure = ReplicaLostError(reason)
        for mailbox in self._mailboxes.values():
            mailbox.put(self._failure)

    def _step_until_closed(self) -> None:
        while True:
            while not self._mailboxes or not self._commands.empty():
                if (command := self._commands.get()) is None:
                    return
                self._obey(*command)
                self._stats = self._core.stats()
            results = self._core.step()
            self._stats = self._core.stats()
            interval_s = min(self._stats.running / _CHUNKS_PER_S, self._max_chunk_interval_s)
            for generation, result in results:
                self._mailboxes[generation].stretch(interval_s)
                self._mailboxes[generation].put(result)
                if is_last(result):
                    del self._mailboxes[generation]

    def _obey(self, generation: Generation, mailbox: Mailbox | None) -> None:
        if mailbox:
            self._mailboxes[generation] = mailbox
            self._core.add(generation)
        elif self._mailboxes.pop(generation, None):
            self._core.abort(generation)
