"""What an engine and a pooler on vLLM share."""

import asyncio
import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

from vllm.exceptions import VLLMClientError

from endstop.engines.guide_cache import GuideCacheMissError
from endstop.engines.interface import EngineStats
from endstop.engines.vllm.internals.backend import Backend
from endstop.models.images.processor import as_picture
from endstop.protocol.errors import ReplicaLostError, RequestError
from endstop.protocol.messages import PlacedImage


class VllmProcess:
    def __init__(self, backend: Backend, vocabulary_size: int) -> None:
        self._vocabulary_size = vocabulary_size
        self.max_length = backend.max_length
        self.max_running = backend.max_running
        self._backend = backend

    def stats(self) -> EngineStats:
        return self._backend.stats()

    def check_health(self) -> None:
        if self._backend.llm.errored:
            raise ReplicaLostError("vLLM's engine process has died.")

    def close(self) -> None:
        self._backend.llm.shutdown()

    async def _prompt(self, token_ids: Sequence[int], images: Sequence[PlacedImage], salt: str | None) -> Any:
        salted = {"cache_salt": salt} if salt else {}
        if not images:
            return {"type": "token", "prompt_token_ids": list(token_ids), **salted}
        collapsed = list(token_ids)
        for placed in reversed(images):  # vLLM expands each placeholder itself
            collapsed[placed.start : placed.end] = [placed.placeholder_id]
        return await self._backend.render(
            {
                "prompt_token_ids": collapsed,
                "multi_modal_data": {"image": await asyncio.to_thread(lambda: [as_picture(it.image) for it in images])},
                "multi_modal_uuids": {"image": [placed.image.digest.hex() for placed in images]},
                **salted,
            }
        )

    @contextlib.contextmanager
    def _translated_failures(self) -> Iterator[None]:
        try:
            yield
        except (GuideCacheMissError, RequestError):
            raise
        except VLLMClientError as error:
            raise RequestError(str(error), getattr(error, "parameter", None)) from error
        except Exception as error:
            self.check_health()
            raise RequestError(f"vLLM failed: {error.__cause__ or error!r}", status=500) from error
