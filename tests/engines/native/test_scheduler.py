"""The allocator, both caches and the scheduler, with a journal of what each slot holds in place of a model."""

import random

import pytest
import torch

from endstop.engines.native.batch import Batch
from endstop.engines.native.kv.allocator import KVLayout, LayerShape, PageAllocator
from endstop.engines.native.kv.chunk import ChunkCache
from endstop.engines.native.kv.radix import RadixCache
from endstop.engines.native.scheduler import Scheduler
from endstop.engines.native.sequence import Sequence
from tests.engines.driving import request


class Guessing(Sequence):
    """Drafts tokens of which about a third are right."""

    def draft(self, limit):
        return tuple(random.Random(len(self.token_ids)).choices(range(3), k=min(4, limit)))


class Simulation:
    def __init__(self, cache_type, page_size, num_pages, max_step_tokens, max_running=8):
        layout = KVLayout((LayerShape(1, 1, 1),), torch.float32)
        self.pool = PageAllocator(layout, num_pages, page_size, torch.device("meta"))
        self.cache = cache_type(self.pool)
        self.scheduler = Scheduler(self.cache, max_step_tokens, max_running)
        self.max_step_tokens, self.max_running = max_step_tokens, max_running
        self.live = []
        self.journal = {}  # slot -> the prefix whose keys it holds
        self.num_computed = 0

    def add(self, prompt, max_tokens, kind=Sequence):
        self.live.append(kind(request(prompt, max_tokens)))
        self.scheduler.add(self.live[-1])

    def remove(self, sequence):
        self.live.remove(sequence)
        self.scheduler.remove(sequence)

    def step(self):
        spans = self.scheduler.schedule()
        assert spans[0].sequence is self.live[0], "the oldest sequence must always advance"
        for index, span in enumerate(spans):
            spare_rows = self.max_step_tokens - sum(each.end - each.start for each in spans)
            if isinstance(span.sequence, Guessing):
                limit = min(spare_rows, 16 - (span.end - span.start))
                spans[index] = self.scheduler.with_draft(span, span.sequence.draft(limit))
        batch = Batch.pack(spans, self.pool.page_size)
        assert len(batch.token_ids) <= self.max_step_tokens
        assert len(self.scheduler.running) <= self.max_running
        self.num_computed += len(batch.token_ids)

        written = batch.new_slots.tolist()
        assert written == batch.context_slots(self.pool.page_size)[batch.span_of_row, batch.positions].tolist()
        assert len(set(written)) == len(written)
        for slot, span, position in zip(written, batch.span_of_row, batch.positions, strict=True):
            self.journal[slot] = [*spans[span].sequence.token_ids, *spans[span].draft][: position + 1]
        for span in spans:
            sequence, limit = span.sequence, span.sequence.request.sampling.max_tokens
            for guess in (*span.draft, None) if span.end >= len(sequence.token_ids) else ():
                sequence.token_ids.append(sum(sequence.token_ids) % 3)
                if guess != sequence.token_ids[-1] or sequence.num_output_tokens == limit:
                    break
            self.scheduler.complete(span)
            if sequence.num_output_tokens == limit:
                self.remove(sequence)

    def check(self):
        size = self.pool.page_size
        for sequence in self.live:
            assert len(sequence.pages) <= -(-len(sequence.token_ids) // size), "a wrong draft must keep no page"
            for position in range(sequence.num_computed_tokens):
                slot = sequence.pages[position // size] * size + position % size
                assert self.journal[slot] == sequence.token_ids[: position + 1]
        held = [page for sequence in self.live for page in sequence.pages]
        assert self.cache.stats().used == len(set(held))
        if isinstance(self.cache, ChunkCache):
            assert len(held) == len(set(held))


@pytest.mark.parametrize("seed", range(25))
@pytest.mark.parametrize("page_size", [1, 3, 16])
@pytest.mark.parametrize("cache_type", [RadixCache, ChunkCache])
def test_no_page_is_lost_or_shared_wrongly(cache_type, page_size, seed):
    rng = random.Random(seed)
    simulation = Simulation(cache_type, page_size, rng.randint(80, 160) // page_size + 1, rng.choice([5, 17, 64]))
    stems = [rng.choices(range(3), k=40) for _ in range(3)]
    for _ in range(250):
        if rng.random() < 0.25:
            prompt = rng.choice(stems)[: rng.randint(1, 40)] + rng.choices(range(3), k=rng.choice([0, 0, 5]))
            simulation.add(prompt, rng.randint(1, 35), rng.choice([Sequence, Guessing]))
        if simulation.live and rng.random() < 0.08:
            simulation.remove(rng.choice(simulation.live))
        if simulation.live:
            simulation.step()
        simulation.check()
    while simulation.live:
        simulation.step()
        simulation.check()

    stats = simulation.cache.stats()
    assert (stats.used, stats.free + stats.cached) == (0, stats.total)
    simulation.add([7] * simulation.pool.num_slots, 1)  # takes every page, so each cached one must be evictable
    while simulation.live:
        simulation.step()
        simulation.check()


@pytest.mark.parametrize("cache_type", [RadixCache, ChunkCache])
def test_a_full_pool_preempts_the_youngest(cache_type):
    simulation = Simulation(cache_type, 4, 8, 64)
    simulation.add([1] * 4, 24)
    simulation.add([2] * 4, 24)
    oldest, youngest = simulation.live
    while not simulation.scheduler.num_preemptions:
        simulation.step()
    assert (simulation.scheduler.running, list(simulation.scheduler.waiting)) == ([oldest], [youngest])
    assert youngest.pages == []


def test_a_long_prompt_does_not_hold_up_a_decoding_sequence():
    simulation = Simulation(RadixCache, 16, 32, 16)
    simulation.add([1], 50)
    simulation.add([2] * 200, 1)
    for _ in range(10):
        simulation.step()
    assert [sequence.num_computed_tokens for sequence in simulation.live] == [10, 150]


def test_a_prefix_that_arrives_many_times_at_once_is_computed_once():
    simulation = Simulation(RadixCache, 16, 64, 512)
    for last in range(6):
        simulation.add([*range(64), last], 1)
    while simulation.live:
        simulation.step()
    assert simulation.num_computed == 64 + 6
