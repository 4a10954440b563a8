"""Hands LoRA adapters to vLLM, whose workers load and drop them by themselves."""

import asyncio
import shutil
import tempfile
import weakref
from pathlib import Path
from typing import Any

from vllm.lora.request import LoRARequest

from endstop.models.adapters import copy_adapter
from endstop.protocol.errors import ConfigError
from endstop.protocol.messages import Adapter


class AdapterCopy:
    """A private copy of an adapter's files, which lasts as long as this does.

    vLLM may read them again in any step, and a failure there would end every request.
    """

    def __init__(self, adapter: Adapter, number: int) -> None:
        folder = Path(tempfile.mkdtemp(prefix="endstop-adapter-"))
        weakref.finalize(self, shutil.rmtree, folder, ignore_errors=True)
        copy_adapter(adapter, folder)
        self.request = LoRARequest(adapter.digest, number, str(folder))


class AdapterLoader:
    def __init__(self, llm: Any) -> None:
        self._llm = llm
        self._numbers: dict[str, int] = {}  # by digest

    async def __call__(self, adapter: Adapter) -> AdapterCopy:
        """Has vLLM load an adapter between two steps, where a failure harms nothing else."""
        number = self._numbers.setdefault(adapter.digest, len(self._numbers) + 1)
        copy = await asyncio.to_thread(AdapterCopy, adapter, number)
        try:
            await self._llm.add_lora(copy.request)
        except Exception as error:
            raise ConfigError(f"vLLM cannot load the adapter {adapter.name}: {error}") from error
        return copy
