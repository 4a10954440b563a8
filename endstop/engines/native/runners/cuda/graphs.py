"""Replays a runner's steps as CUDA graphs. Launching a step's kernels from Python takes longer than running them."""

import logging
import warnings
from bisect import bisect_left
from typing import NamedTuple

import torch
from torch import Tensor

from endstop.engines.native.batch import Batch, Floats
from endstop.engines.native.kv.allocator import PageAllocator
from endstop.engines.native.runners.check import check_agreement
from endstop.engines.native.runners.cuda.tables import NO_SLOT, StepTables, TableSizes, write_tables
from endstop.engines.native.runners.interface import DeviceRunner

logger = logging.getLogger(__name__)

# A step is padded to the next of these. A longer one gives the GPU enough work to hide its launches.
_GRAPH_ROWS = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 160, 192, 224, 256, 320, 384, 448, 512)
_LEAST_LOGIT_ROWS = 64  # a graph has room for one for each sequence, and for this many in any case


class StepBounds(NamedTuple):
    """The largest step that the scheduler makes."""

    num_tokens: int
    num_sequences: int
    num_pages: int  # of its spans together, with a shared page counted for each


class _Graph(NamedTuple):
    sizes: TableSizes
    captured: torch.cuda.CUDAGraph


class GraphRunner:
    """Wraps a runner with a graph for each size of step. Any mix of decoding, drafts and prefill can use one."""

    def __init__(self, runner: DeviceRunner, pool: PageAllocator, bounds: StepBounds) -> None:
        self.path, self.kv_layout, self.takes_kernel = runner.path, runner.kv_layout, runner.takes_kernel
        self._runner = runner
        self._pool = pool
        self._rows = _GRAPH_ROWS[: bisect_left(_GRAPH_ROWS, bounds.num_tokens) + 1]
        self._max_pages, self._max_logit_rows = bounds.num_pages, max(_LEAST_LOGIT_ROWS, bounds.num_sequences)
        largest = TableSizes.for_any_batch(self._rows[-1], self._max_logit_rows, pool)
        self._buffer = torch.empty(largest.starts[-1] + bounds.num_pages, dtype=torch.int32, device=pool.device)
        self._logits = torch.empty_like(runner.run_tables(_only_padding(self._buffer, largest), pool))
        # They share their memory. The largest goes first, so that the others find room in what it took.
        memory, stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream()
        self._graphs = [self._capture(num_rows, memory, stream) for num_rows in reversed(self._rows)][::-1]

    def run(self, batch: Batch, pool: PageAllocator) -> Floats:
        return self.run_on_device(batch, pool).float().cpu().numpy()

    def run_on_device(self, batch: Batch, pool: PageAllocator) -> Tensor:
        """The logits hold only until the next step."""
        index = bisect_left(self._rows, len(batch.token_ids))
        fits = index < len(self._graphs) and len(batch.pages) <= self._max_pages
        is_plain = len(batch.logit_rows) <= self._max_logit_rows and not (len(batch.image_rows) or batch.adapters.any())
        if not (fits and is_plain and pool is self._pool):
            return self._runner.run_on_device(batch, pool)
        write_tables(self._buffer, self._graphs[index].sizes, batch, pool)
        self._graphs[index].captured.replay()
        return self._logits[: len(batch.logit_rows)]

    def run_tables(self, tables: StepTables, pool: PageAllocator) -> Tensor:
        return self._runner.run_tables(tables, pool)

    def close(self) -> None:
        self._graphs.clear()
        self._runner.close()

    @torch.inference_mode()
    def _capture(self, num_rows: int, memory: "torch.cuda._POOL_HANDLE", stream: torch.cuda.Stream) -> _Graph:
        sizes, graph = TableSizes.for_any_batch(num_rows, self._max_logit_rows, self._pool), torch.cuda.CUDAGraph()
        tables = _only_padding(self._buffer, sizes)
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            self._runner.run_tables(tables, self._pool)  # compiles and loads kernels, which a capture may not
            graph.capture_begin(memory, capture_error_mode="thread_local")  # another model may be running
            try:
                self._logits[: sizes.num_logit_rows].copy_(self._runner.run_tables(tables, self._pool))
            finally:
                graph.capture_end()
        torch.cuda.current_stream().wait_stream(stream)
        return _Graph(sizes, graph)


def with_graphs(runner: DeviceRunner, pool: PageAllocator, bounds: StepBounds) -> DeviceRunner:
    """Returns a `GraphRunner`, or the runner itself if no graph could hold its steps. It then logs why."""
    if not runner.takes_kernel:
        logger.warning("The model runs without CUDA graphs, since they need the attention kernel.")
        return runner
    try:
        if _waits_for_device(runner, pool):
            logger.warning("The model runs without CUDA graphs, since its code waits for the GPU in mid-step.")
            return runner
        graphs = GraphRunner(runner, pool, bounds)
        check_agreement(graphs, runner, pool)
    except Exception as error:
        logger.warning("The model runs without CUDA graphs, since they failed: %s", error)
        return runner
    finally:
        torch.cuda.empty_cache()  # what the warm-ups took on their own stream is of no use to any other
    return graphs


def _waits_for_device(runner: DeviceRunner, pool: PageAllocator) -> bool:
    """Returns whether a step reads a value back, as some routers of experts do. A graph would freeze that value."""
    sizes = TableSizes.for_any_batch(2, 2, pool)
    tables = _only_padding(torch.empty(sizes.starts[-1] + 1, dtype=torch.int32, device=pool.device), sizes)
    runner.run_tables(tables, pool)  # what is done only once does not count
    mode = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            runner.run_tables(tables, pool)
        finally:
            torch.cuda.set_sync_debug_mode(mode)
    return any("called a synchronizing" in str(warning.message) for warning in caught)


def _only_padding(buffer: Tensor, sizes: TableSizes) -> StepTables:
    """Returns tables for a step that neither reads nor writes the KV pool."""
    tables = StepTables.viewing(buffer.zero_(), sizes)
    tables.slots.fill_(NO_SLOT)
    return tables
