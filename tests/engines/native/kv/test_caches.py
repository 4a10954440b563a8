import pytest
import torch

from endstop.engines.native.kv.allocator import KVLayout, LayerShape, PageAllocator
from endstop.engines.native.kv.chunk import ChunkCache
from endstop.engines.native.kv.radix import RadixCache
from endstop.engines.native.sequence import Sequence
from tests.engines.driving import request

LAYOUT = KVLayout((LayerShape(2, 4, 3), LayerShape(1, 8, 8)), torch.float32)


def allocator(num_pages, device="cpu"):
    return PageAllocator(LAYOUT, num_pages, 2, torch.device(device))


def compute(cache, token_ids):
    """Runs a prompt through the cache, and returns how many of its tokens were found there."""
    sequence = Sequence(request(token_ids, 1))
    cache.attach(sequence)
    found = sequence.num_computed_tokens
    assert cache.grow(sequence, len(token_ids))
    sequence.num_computed_tokens = len(token_ids)
    cache.commit(sequence)
    cache.release(sequence)
    return found


@pytest.mark.parametrize("cache_type", [RadixCache, ChunkCache])
def test_a_cache_has_its_allocators_device(cache_type):
    pool = allocator(4, "meta")
    assert cache_type(pool).device == torch.device("meta")
    assert {tensor.device.type for tensor in (*pool.keys, *pool.values)} == {"meta"}


def test_layers_of_different_shapes_do_not_overlap():
    pool = allocator(3)
    views = [*pool.keys, *pool.values]
    for index, view in enumerate(views):
        view.fill_(index)
    assert [tuple(view.shape) for view in views] == [(2, 6, 4), (1, 6, 8), (2, 6, 3), (1, 6, 8)]
    assert all((view == index).all() for index, view in enumerate(views))


def test_the_allocator_refuses_an_overdraft_and_a_double_free():
    pool = allocator(2)
    pages = pool.allocate(2)
    with pytest.raises(MemoryError):
        pool.allocate(1)
    pool.free(pages[:1])
    with pytest.raises(KeyError):
        pool.free(pages[:1])


def test_only_whole_pages_before_the_last_token_are_reused():
    cache = RadixCache(allocator(16))
    assert compute(cache, [1, 2, 3, 4, 5, 6]) == 0
    assert compute(cache, [1, 2, 3, 4, 5, 6]) == 4
    assert compute(cache, [1, 2, 3, 4, 5, 6, 7]) == 6
    assert compute(cache, [1, 2, 3, 9, 5, 6, 7]) == 2
    assert compute(cache, [3, 4, 5, 6, 7]) == 0  # the same pages, at other positions


def test_eviction_takes_the_tail_of_the_prefix_used_longest_ago():
    cache = RadixCache(allocator(6))
    old, recent = [1, 2, 3, 4, 0], [5, 6, 7, 8, 0]
    for prompt in (recent, old, recent):
        compute(cache, prompt)
    compute(cache, [9, 9, 9, 9, 9])  # three pages, with two free
    assert compute(cache, recent) == 4
    assert compute(cache, old) == 2


def test_the_chunk_cache_keeps_nothing():
    cache = ChunkCache(allocator(4))
    assert [compute(cache, [1, 2, 3, 4, 5]) for _ in range(2)] == [0, 0]
    assert cache.stats().free == 4
