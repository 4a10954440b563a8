import asyncio

import pytest

from endstop.engines.output_collector import OutputCollector
from endstop.protocol.messages import TokenChunk

NEVER = 3600


async def test_the_first_and_last_chunks_wait_for_no_timer_and_those_between_are_joined():
    collector = OutputCollector(NEVER)
    chunks = collector.read()
    collector.put(TokenChunk((1,)))
    assert (await asyncio.wait_for(anext(chunks), 30)).token_ids == (1,)

    second = asyncio.ensure_future(anext(chunks))
    collector.put(TokenChunk((2,)))
    await asyncio.sleep(0.05)
    assert not second.done()
    await asyncio.to_thread(collector.put, TokenChunk((3,), finish_reason="stop"))
    assert await asyncio.wait_for(second, 30) == TokenChunk((2, 3), finish_reason="stop")
    assert await anext(chunks, None) is None


async def test_a_held_chunk_goes_out_though_no_other_follows():
    collector = OutputCollector(0.01)
    chunks = collector.read()
    for token_id in range(4):
        collector.put(TokenChunk((token_id,)))
        assert (await asyncio.wait_for(anext(chunks), 30)).token_ids == (token_id,)
        await asyncio.sleep(0.03 * (token_id % 2))


async def test_an_error_comes_after_the_chunks_before_it():
    collector = OutputCollector(NEVER)
    collector.put(TokenChunk((1,)))
    collector.put(ValueError("lost"))
    chunks = collector.read()
    assert (await anext(chunks)).token_ids == (1,)
    with pytest.raises(ValueError, match="lost"):
        await anext(chunks)


@pytest.mark.parametrize(("asked", "is_held"), [(0.001, True), (0, False)])
async def test_stretching_holds_chunks_unless_the_reader_wants_each(asked, is_held):
    collector = OutputCollector(asked)
    chunks = collector.read()
    collector.stretch(NEVER)
    collector.put(TokenChunk((1,)))
    await anext(chunks)
    collector.put(TokenChunk((2,)))
    _, pending = await asyncio.wait([asyncio.ensure_future(anext(chunks))], timeout=0.05 if is_held else 30)
    assert bool(pending) == is_held
