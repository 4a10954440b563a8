"""`x-quote`: a string whose value must be a verbatim span of the request's own text.

The compiled schema is shared, and knows only which strings are quotes. Each request adds its text to those.
"""

from collections import defaultdict
from dataclasses import replace
from functools import lru_cache

import numpy as np

from endstop.guidance.patterns import charsets, terms
from endstop.guidance.schema.plan import Plan
from endstop.guidance.schema.planner import exact_examples, find_examples
from endstop.guidance.schema.position import InString, Position
from endstop.guidance.schema.shapes import Shape, String
from endstop.guidance.schema.strings import ESCAPED_ASCII
from endstop.guidance.source_text import SourceText
from endstop.guidance.tokenizer_info import TokenizerInfo
from endstop.protocol.bitmask import Mask


def has_quotes(plan: Plan) -> bool:
    return any(isinstance(shape, String) and shape.is_quote for shapes in plan.nodes for shape in shapes)


def quoting(plan: Plan, source: SourceText) -> Plan:
    """Returns the plan with its quotes held to this text. The caller must keep `source` alive as long as the plan."""

    def held(shape: Shape) -> Shape:
        return replace(shape, source=terms.quotation(source)) if isinstance(shape, String) and shape.is_quote else shape

    nodes, examples = find_examples(
        [[held(shape) for shape in shapes] for shapes in plan.nodes], plan.style == "spaced"
    )
    return replace(plan, nodes=nodes, examples=examples, exact_examples=exact_examples(nodes, examples, plan.style))


def open_quote(position: Position) -> bytes | None:
    """Returns the bytes so far of the open string, if it can only be a quote and is not within an escape."""
    scalar = position.scalar
    if not isinstance(scalar, InString) or scalar.partial.startswith(b"\\"):
        return None
    quoted = None
    for term in scalar.rests.values():
        parts = term.parts if isinstance(term, terms.Intersection) else [term]
        quotation = next((part for part in parts if isinstance(part, terms.Quotation)), None)
        if quotation:
            quoted = quotation.quoted.encode() + scalar.partial
        elif term is not terms.NOTHING:
            return None
    return quoted


class QuoteMasks:
    """Finds the tokens with which a quote from one request's text can go on."""

    def __init__(self, info: TokenizerInfo, source: SourceText) -> None:
        self._index = _token_index(info)
        self._vocab_size = info.vocab_size
        self._source = source
        self._opening = self._search(b"")  # by far the dearest, since a quote may start anywhere

    def after(self, quoted: bytes) -> Mask:
        """Returns the tokens whose text, up to any quotation mark or escape, follows `quoted` in the source."""
        return self._search(quoted) if quoted else self._opening

    def _search(self, quoted: bytes) -> Mask:
        index, data = self._index, self._source.data
        token_ids = list(index.plain.get(b"", ()))
        starts, length = list(self._source.ends_of(quoted)), 0
        while starts:
            length += 1
            spans = {span for start in starts if len(span := data[start : start + length]) == length}
            for span in spans:
                token_ids += index.plain.get(span, ())
                if span[-1] >= 0x80 or charsets.contains(ESCAPED_ASCII, span[-1]):
                    token_ids += index.escaping.get(span[:-1], ())
            spans &= index.prefixes
            starts = [start for start in starts if start + length < len(data) and data[start : start + length] in spans]
        mask = np.zeros(self._vocab_size, np.bool_)
        mask[token_ids] = True
        return mask


class _TokenIndex:
    """A vocabulary's tokens by their text up to the first quotation mark or backslash."""

    def __init__(self, info: TokenizerInfo) -> None:
        self.plain: dict[bytes, list[int]] = defaultdict(list)
        self.escaping: dict[bytes, list[int]] = defaultdict(list)  # the tokens that go on with a backslash
        for token_id, data in enumerate(info.content):
            head, backslash, _ = data.partition(b'"')[0].partition(b"\\")
            (self.escaping if backslash else self.plain)[head].append(token_id)
        self.prefixes = {head[:length] for head in (*self.plain, *self.escaping) for length in range(len(head) + 1)}


_token_index = lru_cache(maxsize=8)(_TokenIndex)
