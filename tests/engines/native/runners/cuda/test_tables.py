import random

import pytest
import torch

from endstop.engines.native.batch import Batch, Span
from endstop.engines.native.kv.allocator import KVLayout, LayerShape, PageAllocator
from endstop.engines.native.runners.cuda.tables import NO_SLOT, StepTables, TableSizes, write_tables
from endstop.engines.native.sequence import Sequence
from tests.engines.driving import request


@pytest.mark.parametrize("dim", [64, 256])
@pytest.mark.parametrize("seed", range(20))
def test_padded_tables_hold_any_batch_and_their_tiles_cover_each_row_once(seed, dim):
    rng, spans = random.Random(seed), []
    pool = PageAllocator(KVLayout((LayerShape(1, dim, dim),), torch.float32), 1000, 4, torch.device("cpu"))
    for count in rng.choices(rng.choice([[9], [17], [1, 1, 2, 8, 9, 16, 64, 65, 130]]), k=rng.randint(1, 12)):
        start = rng.randrange(50)
        spans.append(Span(Sequence(request(rng.choices(range(99), k=start + count), 1)), start, start + count))
        spans[-1].sequence.pages = pool.allocate(-(-(start + count) // 4))
    batch = Batch.pack(spans, 4)
    num_rows, num_spare = len(batch.positions), rng.choice([0, 7])
    sizes = TableSizes.for_any_batch(num_rows + num_spare, 12, pool)
    buffer = torch.full([sizes.starts[-1] + 1000], 12345, dtype=torch.int32)
    write_tables(buffer, sizes, batch, pool)
    tables = StepTables.viewing(buffer, sizes)

    slots = {}
    for first_page, row, position, count in [*tables.decode_tiles.tolist(), *tables.prefill_tiles.tolist()]:
        for offset in range(count):
            page, place = divmod(position + offset, 4)
            assert row + offset not in slots
            slots[row + offset] = 4 * int(tables.pages[first_page + page]) + place
    expected = [4 * it.sequence.pages[at // 4] + at % 4 for it in spans for at in range(it.start, it.end)]
    assert slots == dict(enumerate(expected))
    assert tables.slots.tolist() == expected + [NO_SLOT] * num_spare
    assert tables.token_ids.tolist() == batch.token_ids.tolist() + [0] * num_spare
    assert all(table.data_ptr() % 16 == 0 for table in tables)
