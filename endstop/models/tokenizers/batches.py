"""Tokenises texts and pairs of texts for pooling models, many at once.

Each text is tokenised alone, once, and pairs are put together here. The tokenizer's own truncation would build every
pairing of the pieces that it cuts off, which can take gigabytes.
"""

import copy
from collections.abc import Iterable, Sequence
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple, Self

from endstop.models.tokenizers.loading import load_tokenizer
from endstop.protocol.messages import EncodedInput

_TEXTS_AT_ONCE = 64  # the tokenizer's record of a token takes far more memory than its id


class Tokens(NamedTuple):
    """One tokenised text, with no special tokens."""

    ids: list[int]  # truncated to the most that any input could keep
    length: int  # before truncation


class _Segment(NamedTuple):
    """One part of a tokenizer's template, such as `[CLS] A [SEP] B [SEP]`: a text, or a run of special tokens."""

    text: int | None  # the index of the text that goes here, or None for `special_ids`
    special_ids: list[int]
    type_id: int


class BatchEncoder:
    """Tokenises texts in batches, and joins one or two of them into a model's input."""

    def __init__(self, folder: Path, trusts_code: bool = False) -> None:
        tokenizer = load_tokenizer(folder, trusts_code)
        self._has_types = "token_type_ids" in tokenizer.model_input_names
        self._keeps_start = tokenizer.truncation_side == "right"
        self._backend = backend = tokenizer.backend_tokenizer
        backend.no_truncation()
        backend.no_padding()
        self._layouts = {1: _layout(backend.encode("a")), 2: _layout(backend.encode("a", "a"))}

    def cutting(self, side: str | None) -> Self:
        """Returns an encoder that cuts texts on the "left" or the "right", or for None on the tokenizer's own side."""
        other = copy.copy(self)
        other._keeps_start = side == "right" if side else self._keeps_start
        return other

    def num_special_tokens(self, num_texts: int) -> int:
        return sum(len(segment.special_ids) for segment in self._layouts[num_texts])

    def tokenize(self, texts: Iterable[str], max_length: int) -> dict[str, Tokens]:
        """Returns the tokens of each distinct text, truncated to `max_length`."""
        distinct, found = list(dict.fromkeys(texts)), {}
        for start in range(0, len(distinct), _TEXTS_AT_ONCE):
            batch = distinct[start : start + _TEXTS_AT_ONCE]
            for text, encoding in zip(batch, self._backend.encode_batch_fast(batch, False, False), strict=True):
                found[text] = Tokens(self.shorten(encoding.ids, max_length), len(encoding))
        return found

    def join(self, texts: Sequence[Tokens], room: int, add_special_tokens: bool) -> EncodedInput:
        """Returns the input for one text or a pair, cut to `room` tokens besides the special ones.

        Of a pair, the longer is cut first.
        """
        lengths = [room]
        if len(texts) == 2:
            shorter = min(texts[0].length, texts[1].length, room // 2)
            lengths = [shorter, room - shorter] if texts[0].length <= texts[1].length else [room - shorter, shorter]
        token_ids: list[int] = []
        type_ids: list[int] = []
        for text, special_ids, type_id in self._layouts[len(texts)]:
            if text is not None:
                ids = self.shorten(texts[text].ids, lengths[text])
            elif add_special_tokens:
                ids = special_ids
            else:
                continue
            token_ids += ids
            type_ids += [type_id] * len(ids)
        return EncodedInput(tuple(token_ids), tuple(type_ids) if self._has_types and any(type_ids) else ())

    def shorten(self, items: Any, length: int) -> Any:
        """Returns at most `length` of the items, cut on the tokenizer's truncation side."""
        return items[:length] if self._keeps_start else items[max(0, len(items) - length) :]


def _layout(probe: Any) -> list[_Segment]:
    """Returns the tokenizer's template, as read from its encoding of a sample text or pair."""
    tokens = zip(probe.sequence_ids, probe.type_ids, probe.ids, strict=True)
    return [
        _Segment(text, [token[2] for token in run] if text is None else [], type_id)
        for (text, type_id), run in groupby(tokens, lambda token: token[:2])
    ]
