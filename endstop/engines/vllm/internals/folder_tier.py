"""vLLM's own filesystem tier, with its files kept by a `PageFolder`.

By itself that tier has no checksum and no bound on its size, and tells models apart by their paths alone.
"""

import hashlib
import tempfile
from itertools import islice
from pathlib import Path
from typing import Any

from vllm.platforms import current_platform
from vllm.v1.kv_offload.cpu.shared_offload_region import SHM_PATH
from vllm.v1.kv_offload.tiering.fs import manager

from endstop.engines.page_folder import PageFolder, current_epoch, use_time
from endstop.engines.vllm.internals.outputs import STORE_COUNTS


class FolderTier(manager.FileSystemTierManager):  # type: ignore[misc]
    """vLLM makes it in its engine process, from the settings in `connectors.py`."""

    def __init__(self, offloading_spec: Any, folder: str, max_bytes: int, namespace: str, **arguments: Any) -> None:
        with tempfile.TemporaryDirectory() as scratch:  # it would fail the start if it could not write a note there
            super().__init__(offloading_spec, root_dir=scratch, **arguments)
        self._folder = PageFolder(Path(folder), max_bytes)
        STORE_COUNTS.update(self._folder.counts)
        self._folder.counts = STORE_COUNTS
        layout = self.file_mapper.get_run_config() | {"model_name": None}
        # The kind of GPU decides the attention kernel, and that the order of a page's bytes.
        scope = ascii((namespace, layout, offloading_spec.config.kv_cache_layout, current_platform.get_device_name()))
        self._scope = hashlib.sha256(scope.encode()).digest()
        self.file_mapper.get_file_name = self._file_name
        manager.batch_store_block, manager.batch_load_block = self._store, self._load
        # Every process has mapped the host tier by now. Left there, its file would outlive an engine that is killed.
        for path in Path(SHM_PATH).glob(f"vllm_offload_{offloading_spec.config.engine_id}.mmap*"):
            path.unlink(missing_ok=True)

    def _file_name(self, key: bytes) -> str:
        return str(self._folder.path(hashlib.sha256(self._scope + key).digest()))

    def _store(self, paths: list[str], view: memoryview, offsets: list[int], size: int, _: bool) -> int:
        epoch = current_epoch()
        for index, (key, page) in enumerate(_pages(paths, view, offsets, size)):
            used_ns = use_time(epoch, index)
            if not (self._folder.touch(key, used_ns) or self._folder.write(key, page, used_ns)):
                raise OSError("The KV store did not take a page.")
        return len(paths)

    def _load(self, paths: list[str], view: memoryview, offsets: list[int], size: int, _: bool) -> None:
        epoch, pages = current_epoch(), _pages(paths, view, offsets, size)
        for index, (key, page) in enumerate(pages):
            if not self._folder.read(key, page, (later for later, _ in islice(pages, index + 1, None))):
                error: Any = OSError("A page of the KV store is missing or damaged.")
                error.num_succeeded = index  # vLLM keeps those, and computes the rest
                raise error
            self._folder.touch(key, use_time(epoch, index))


def _pages(paths: list[str], view: memoryview, offsets: list[int], size: int) -> list[tuple[bytes, memoryview]]:
    """Returns each page's key, and its place in the host tier."""
    data = view.cast("B")
    return [(bytes.fromhex(Path(path).name), data[at : at + size]) for path, at in zip(paths, offsets, strict=True)]
