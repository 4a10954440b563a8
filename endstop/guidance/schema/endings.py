"""Finds the texts that would close a document from a position, working outwards from its innermost open value."""

import heapq
import json
from collections.abc import Iterator
from itertools import islice

from endstop.guidance.patterns import search, terms
from endstop.guidance.patterns.syntax import parse
from endstop.guidance.schema import numbers, strings
from endstop.guidance.schema.filler import Filler, cheapest, string_endings
from endstop.guidance.schema.position import Container, Expecting, InKey, InKeyword, InNumber, InString, Position
from endstop.guidance.schema.shapes import Array, Object, Shape

_SPARE_KEYS = 3  # the shortest in bytes is not always the cheapest

_Options = dict[Shape, list[bytes]]  # for each shape that a value could have, some ways to finish the value as that


class EndingSearch:
    """One search. `width` is about how many alternatives it keeps for each value."""

    def __init__(self, filler: Filler, document: bytes, width: int) -> None:
        self._filler = filler
        self._document = document
        self._width = width

    def run(self, position: Position) -> list[bytes]:
        container = position.container
        if container.parent is None and container.expecting is Expecting.COMMA:
            return [b""]
        options: _Options
        match position.scalar:
            case InString(rests=rests, partial=partial):
                inner: _Options = {shape: string_endings(term, partial, self._width) for shape, term in rests.items()}
                options = self._around(container, inner)
            case InNumber(shapes=shapes, text=text):
                found = {shape: numbers.completions(shape, text, self._width) for shape in shapes}
                inner = {shape: [each[len(text) :].encode() for each in texts] for shape, texts in found.items()}
                options = self._around(container, inner)
            case InKeyword(shapes=words, rest=rest):
                options = self._around(container, {shape: [rest] for shape in words})
            case key:
                lead = b" " if position.is_space_due else b""
                options = {shape: self._within(container, shape, key, lead) for shape in container.shapes}
        while container.parent:
            container = container.parent
            options = self._around(container, options)
        return next(iter(options.values()))

    def _within(self, container: Container, shape: Array | Object, key: InKey | None, lead: bytes) -> list[bytes]:
        """From a point in the container that is not inside a member's value."""
        filler, expecting = self._filler, container.expecting
        if key is None and expecting in (Expecting.FIRST, Expecting.COMMA):
            return self._tails(container, shape, container.size, b"")
        if isinstance(shape, Object) and (key or expecting is Expecting.KEY):
            endings = self._key_endings(shape, container.keys, key or InKey(), b"" if key else lead + b'"')
            return cheapest(endings, 4 * self._width - 3)
        lead += filler.colon if expecting is Expecting.COLON else b""
        num_wanted = self._width + (container.size if isinstance(shape, Array) and shape.is_unique else 0)
        return self._then(
            container, shape, [lead + text for text in filler.values(container.member_node(shape), num_wanted)]
        )

    def _around(self, container: Container, inner: _Options) -> _Options:
        options: _Options = {}
        for shape in container.shapes:
            heads = (text for each in self._filler.nodes[container.member_node(shape)] for text in inner.get(each, ()))
            options[shape] = self._then(container, shape, cheapest(heads, 4 * self._width - 3))
        return options

    def _then(self, container: Container, shape: Array | Object, heads: list[bytes]) -> list[bytes]:
        """Each head finishes the container's current member."""
        if container.parent is None or not heads:
            return heads
        size = container.size + 1
        if isinstance(shape, Array) and shape.is_unique:
            return [head + tail for head in heads for tail in self._tails(container, shape, size, head)[:1]]
        return _combined(heads, self._tails(container, shape, size, b""))

    def _tails(self, container: Container, shape: Array | Object, size: int, head: bytes) -> list[bytes]:
        if isinstance(shape, Object):
            return self._filler.object_endings(shape, container.keys, self._width)
        taken = json.loads(self._document[container.offset :] + head + b"]") if shape.is_unique else []
        if taken and any(
            item == taken[-1] and isinstance(item, bool) == isinstance(taken[-1], bool) for item in taken[:-1]
        ):
            return []
        return self._filler.array_endings(shape, size, taken, self._width)

    def _key_endings(self, shape: Object, keys: tuple[str, ...], begun: InKey, lead: bytes) -> Iterator[bytes]:
        filler, missing = self._filler, shape.missing(keys)
        declared = shape.undecided(keys)
        if missing:
            declared = declared[: declared.index(missing[0]) + 1]
        declared = [key for key in declared if key.startswith(begun.text) and filler.examples[shape.properties[key]]]

        def length(key: str) -> int:
            return 0 if key in missing[:1] else len(key) + len(filler.examples[shape.properties[key]] or b"")

        def samples(start: int, end: int) -> list[str]:
            kinds = [*map(terms.word, declared), *(parse(source, is_search=True).term for source in shape.patterned)]
            return search.samples(terms.after(terms.either(kinds), begun.text), start, end)

        for character, lacking in strings.finish_character(begun.partial, samples):
            start = begun.text + character
            candidates = [key for key in declared if key.startswith(start)]
            if self._width == 1 and missing and missing[0] in candidates:
                candidates = missing[:1]  # any other would come on top of it
            candidates = heapq.nsmallest(self._width + _SPARE_KEYS, candidates, key=length)
            if not missing:
                candidates += islice(filler.free_keys(shape, keys, start, self._width), self._width)
            for key in candidates:
                label = lead + lacking + strings.escape(key[len(start) :]) + b'"' + filler.colon
                heads = [label + text for text in filler.values(shape.value(key), self._width)]
                yield from _combined(heads, filler.object_endings(shape, (*keys, key), self._width))


def _combined(heads: list[bytes], tails: list[bytes]) -> list[bytes]:
    if not heads or not tails:
        return []
    return [head + tails[0] for head in heads] + [heads[0] + tail for tail in tails[1:]]
