"""Finds the texts that would close a document from a position, working outwards from its innermost open value."""

import heapq
from collections.abc import Iterator
from itertools import islice

from endstop.guidance.patterns import search, terms
from endstop.guidance.patterns.syntax import parse
from endstop.guidance.schema import numbers, strings
from endstop.guidance.schema.filler import Filler, cheapest, string_endings
from endstop.guidance.schema.items import canonical
from endstop.guidance.schema.position import Container, Expecting, InKey, InKeyword, InNumber, InString, Position
from endstop.guidance.schema.shapes import Array, Object, Shape

_SPARE_KEYS = 3  # extra keys to try, since the shortest in bytes does not always take the fewest tokens

_EndingsByShape = dict[Shape, list[bytes]]  # for each shape that an open value could have, some texts that finish it


class EndingSearch:
    """One search for the endings of a document. `width` is about how many alternatives it keeps for each value.

    A "head" is a text that finishes a container's current member. A "tail" adds the members that the container still
    lacks, and its closing bracket.
    """

    def __init__(self, filler: Filler, position: Position, width: int) -> None:
        self._filler = filler
        self._position = position
        self._width = width

    def run(self) -> list[bytes]:
        """Returns texts that may close the document. They have yet to be validated."""
        position = self._position
        container = position.container
        if container.parent is None and container.expecting is Expecting.COMMA:
            return [b""]
        options: _EndingsByShape
        match position.scalar:
            case InString(rests=rests, partial=partial):
                inner: _EndingsByShape = {
                    shape: string_endings(term, partial, self._width) for shape, term in rests.items()
                }
                options = self._close_around(container, inner)
            case InNumber(shapes=shapes, text=text):
                found = {shape: numbers.completions(shape, text, self._width) for shape in shapes}
                inner = {shape: [each[len(text) :].encode() for each in texts] for shape, texts in found.items()}
                options = self._close_around(container, inner)
            case InKeyword(shapes=words, rest=rest):
                options = self._close_around(container, {shape: [rest] for shape in words})
            case key:
                lead = b" " if position.is_space_due else b""
                options = {shape: self._close_between_values(container, shape, key, lead) for shape in container.shapes}
        while container.parent:
            container = container.parent
            options = self._close_around(container, options)
        return next(iter(options.values()))

    def _close_between_values(
        self, container: Container, shape: Array | Object, key: InKey | None, lead: bytes
    ) -> list[bytes]:
        """Returns texts that close the container from a point that is not inside a member's value."""
        filler, expecting = self._filler, container.expecting
        if key is None and expecting in (Expecting.FIRST, Expecting.COMMA):
            return self._tails(container, shape, container.size, b"")
        if isinstance(shape, Object) and (key or expecting is Expecting.KEY):
            endings = self._key_endings(shape, container.keys, key or InKey(), b"" if key else lead + b'"')
            return cheapest(endings, 4 * self._width - 3)
        if expecting is Expecting.COLON:
            lead += filler.colon
        node = container.member_node(shape)
        if isinstance(shape, Array) and shape.is_unique:
            num_wanted = self._width + container.size  # each item so far may rule one out
            unused = (it for it in filler.distinct_values(node, num_wanted) if not container.items.has(canonical(it)))
            values = list(islice(unused, self._width))
        else:
            values = filler.values(node, self._width)
        return self._with_tails(container, shape, [lead + text for text in values])

    def _close_around(self, container: Container, inner: _EndingsByShape) -> _EndingsByShape:
        """Returns texts that close the container, given the `inner` ones that finish its current member's value."""
        options: _EndingsByShape = {}
        for shape in container.shapes:
            heads = (text for each in self._filler.nodes[container.member_node(shape)] for text in inner.get(each, ()))
            options[shape] = self._with_tails(container, shape, cheapest(heads, 4 * self._width - 3))
        return options

    def _with_tails(self, container: Container, shape: Array | Object, heads: list[bytes]) -> list[bytes]:
        """Returns texts that close the container, given `heads` that each finish its current member."""
        if container.parent is None or not heads:
            return heads
        size = container.size + 1
        if isinstance(shape, Array) and shape.is_unique:
            return [head + tail for head in heads for tail in self._tails(container, shape, size, head)[:1]]
        return _combined(heads, self._tails(container, shape, size, b""))

    def _tails(self, container: Container, shape: Array | Object, size: int, head: bytes) -> list[bytes]:
        """Returns texts that close the container after `size` members, or none if `head` repeats a unique item."""
        if isinstance(shape, Object):
            return self._filler.object_endings(shape, container.keys, self._width)
        if not shape.is_unique:
            return self._filler.array_endings(shape, size, frozenset(), self._width)
        current = []
        if size > container.size:
            current.append(canonical(self._position.text(container.member_offset) + head))
            if container.items.has(current[0]):
                return []
        may_add = size < shape.min_items or self._width > 1 or shape.contains
        taken = frozenset([*container.items.listed(), *current] if may_add else [])
        return self._filler.array_endings(shape, size, taken, self._width)

    def _key_endings(self, shape: Object, keys: frozenset[str], begun: InKey, lead: bytes) -> Iterator[bytes]:
        """Yields texts that finish the key that has `begun`, give it a value and close the object."""
        filler, missing = self._filler, set(shape.missing(keys))
        allowed = set(shape.next_declared(keys, begun.text))
        declared = [key for key, node in shape.properties.items() if key in allowed and filler.examples[node]]

        def length(key: str) -> int:
            return 0 if key in missing else len(key) + len(filler.examples[shape.properties[key]] or b"")

        def samples(start: int, end: int) -> list[str]:
            kinds = [*map(terms.word, declared), *(parse(source, is_search=True).term for source in shape.patterned)]
            return search.samples(terms.after(terms.either(kinds), begun.text), start, end)

        for character, lacking in strings.finish_character(begun.partial, samples):
            start = begun.text + character
            candidates = [key for key in declared if key.startswith(start)]
            required = [key for key in candidates if key in missing]
            if self._width == 1 and required:
                candidates = required[:1]  # it would have to follow any other
            candidates = heapq.nsmallest(self._width + _SPARE_KEYS, candidates, key=length)
            if not required and shape.takes_others(keys):
                candidates += islice(filler.free_keys(shape, keys, start, self._width), self._width)
            for key in candidates:
                label = lead + lacking + strings.escape(key[len(start) :]) + b'"' + filler.colon
                heads = [label + text for text in filler.values(shape.value(key), self._width)]
                yield from _combined(heads, filler.object_endings(shape, keys | {key}, self._width))


def _combined(heads: list[bytes], tails: list[bytes]) -> list[bytes]:
    """Returns each head with the first tail, and then the first head with each other tail."""
    if not heads or not tails:
        return []
    return [head + tails[0] for head in heads] + [heads[0] + tail for tail in tails[1:]]
