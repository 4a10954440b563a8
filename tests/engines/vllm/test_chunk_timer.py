from types import SimpleNamespace

import pytest

from endstop.engines.vllm.chunk_timer import ChunkTimer


@pytest.fixture
def gaps_ms(monkeypatch):
    """Runs steps of 1 ms, in which the engine gets a share of a core. Returns the last time between chunks."""
    clocks, timer = SimpleNamespace(wall=1.0, cpu=0.0), ChunkTimer(max_interval_s=0.25)
    fake = SimpleNamespace(monotonic=lambda: clocks.wall, thread_time=lambda: clocks.cpu)
    monkeypatch.setattr("endstop.engines.vllm.chunk_timer.time", fake)

    def run(num_streams, share):
        due = []
        for step in range(8000):
            if timer.round_start(timer.begin_work(), num_streams) == clocks.wall:
                due.append(step)
            clocks.wall, clocks.cpu = clocks.wall + 0.001, clocks.cpu + 0.001 * share
            timer.end_work()
        return due[-1] - due[-2]

    return run


def test_chunks_are_spaced_by_load_and_further_only_while_cores_are_short(gaps_ms):
    gaps = [gaps_ms(1, 1), gaps_ms(256, 1), gaps_ms(256, 0.5), gaps_ms(256, 1), gaps_ms(4096, 1)]
    assert gaps == pytest.approx([1, 100, 250, 100, 250], abs=1)
