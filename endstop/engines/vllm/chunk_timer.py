"""Decides in which steps the chunks of all streams leave vLLM. They leave together, and so travel together."""

import time

_CHUNKS_PER_S = 2560  # the most over all streams, so that with 256 each gets a chunk every 100 ms
_STARVED = 1.2  # the engine's thread is short of a core if its work takes this many times its CPU time
_BUSY = 0.25  # of its time. With less work than that, it keeps the GPU fed all the same.
_MAX_STRETCH = 8.0
_STRETCH_UP, _STRETCH_DOWN = 1.3, 0.9


class ChunkTimer:
    """Spaces chunks by the number of streams, and further while the stages that relay them leave the engine no core."""

    def __init__(self, max_interval_s: float) -> None:
        self._max_interval_s = max_interval_s
        self._round_start = self._next_time = 0.0
        self._stretch = 1.0
        self._wall_s = self._cpu_s = 0.0  # of the work since the last chunks
        self._began = 0.0, 0.0

    def begin_work(self) -> float:
        """Call it before work that waits for nothing, and `end_work` after it. Returns the monotonic time."""
        self._began = time.monotonic(), time.thread_time()
        return self._began[0]

    def end_work(self) -> None:
        self._wall_s += time.monotonic() - self._began[0]
        self._cpu_s += time.thread_time() - self._began[1]

    def round_start(self, now: float, num_streams: int) -> float:
        """Returns when the current round began. A stream may send one chunk in each, at its first step in it."""
        if now >= self._next_time:
            is_starved = self._wall_s > max(_STARVED * self._cpu_s, _BUSY * (now - self._round_start))
            self._stretch = min(max(1.0, self._stretch * (_STRETCH_UP if is_starved else _STRETCH_DOWN)), _MAX_STRETCH)
            self._round_start, self._wall_s, self._cpu_s = now, 0.0, 0.0
            self._next_time = now + min(self._stretch * num_streams / _CHUNKS_PER_S, self._max_interval_s)
        return self._round_start
