"""One step's work: the spans that the scheduler picks, and the packed arrays that the runners read."""

from dataclasses import dataclass
from itertools import takewhile
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from endstop.engines.native.adapters import NO_ADAPTER
from endstop.engines.native.sequence import Sequence

Indices = NDArray[np.int64]
Floats = NDArray[np.float32]

_NO_ROWS = np.zeros((0, 0), np.float32)


@dataclass(frozen=True, slots=True)
class Span:
    """The positions of one sequence that a step computes, from `start` up to `end`.

    The last few may hold a draft: speculative tokens that are not yet in the sequence.
    """

    sequence: Sequence
    start: int
    end: int
    draft: tuple[int, ...] = ()

    @property
    def logit_positions(self) -> range:
        """The positions whose logits are needed. Read it before the step's tokens are appended to the sequence."""
        return range(max(self.start, self.sequence.num_skippable_tokens), self.end)

    @property
    def valid_end(self) -> int:
        """`end`, less the draft tokens that were rejected. Read it after the step's tokens are appended."""
        first = self.end - len(self.draft)
        # The newest token stays pending even if it was drafted, since its logits have not been used.
        pairs = zip(self.draft, self.sequence.token_ids[first:-1], strict=False)
        return first + sum(1 for _ in takewhile(lambda pair: pair[0] == pair[1], pairs))


class Batch(NamedTuple):
    """A step's spans, packed end to end into arrays with a row for each token."""

    token_ids: Indices  # [rows]; negative where the row is part of an image
    positions: Indices  # [rows]
    span_of_row: Indices  # [rows]
    span_starts: Indices  # [spans + 1]: each span's first row, and then the number of rows
    new_slots: Indices  # [rows]: where each row's key and value go in the KV pool
    pages: Indices  # all the pages of each span's sequence, end to end
    page_starts: Indices  # [spans + 1]: where each span's pages begin, and then their number
    logit_rows: Indices  # the rows whose logits are needed
    adapters: Indices  # [rows]: the number of each one's `LoadedAdapter`, or `NO_ADAPTER`
    image_rows: Floats  # [image tokens, hidden]: the embedding of each row that has a negative id

    @classmethod
    def pack(cls, spans: list[Span], page_size: int) -> Self:
        token_ids: list[int] = []
        positions: list[int] = []
        logit_rows: list[int] = []
        image_rows: list[Floats] = []
        pages: list[int] = []
        span_starts, page_starts = [0], [0]
        for span in spans:
            token_ids += span.sequence.token_ids[span.start : span.end]
            token_ids += span.draft
            positions += range(span.start, span.end)
            logit_rows += range(len(token_ids) - len(span.logit_positions), len(token_ids))
            if embeddings := span.sequence.embeddings:
                image_rows += (
                    embeddings[position] for position in range(span.start, span.end) if position in embeddings
                )
            span_starts.append(len(token_ids))
            pages += span.sequence.pages
            page_starts.append(len(pages))
        span_of_row = np.repeat(np.arange(len(spans)), np.diff(span_starts))
        row_positions, all_pages, first_pages = (np.array(each, np.int64) for each in (positions, pages, page_starts))
        row_pages = all_pages[first_pages[span_of_row] + row_positions // page_size]
        adapters = [span.sequence.adapter.number if span.sequence.adapter else NO_ADAPTER for span in spans]
        return cls(
            token_ids=np.array(token_ids, np.int64),
            positions=row_positions,
            span_of_row=span_of_row,
            span_starts=np.array(span_starts, np.int64),
            new_slots=row_pages * page_size + row_positions % page_size,
            pages=all_pages,
            page_starts=first_pages,
            logit_rows=np.array(logit_rows, np.int64),
            adapters=np.array(adapters, np.int64)[span_of_row],
            image_rows=np.stack(image_rows) if image_rows else _NO_ROWS,
        )

    def context_slots(self, page_size: int) -> Indices:
        """Returns [spans, positions]: each position's slot in the KV pool, which is meaningless past the span's end."""
        indices = self.page_starts[:-1, None] + np.arange(np.diff(self.page_starts).max())
        pages = self.pages.take(indices, mode="clip")
        slots: Indices = pages[:, :, None] * page_size + np.arange(page_size)
        return slots.reshape(len(pages), -1)
