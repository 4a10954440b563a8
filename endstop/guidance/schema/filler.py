"""Writes cheap values for a compiled schema's nodes, and the members that an open array or object still lacks.

Each method gives up to `width` texts or so, the cheapest first. The later ones differ from the first in one place,
for when the validator refuses the first or the vocabulary spells another in fewer tokens.
"""

import re
from collections.abc import Iterable, Iterator
from functools import lru_cache
from itertools import chain, islice, product

from endstop.guidance.patterns import search, terms
from endstop.guidance.patterns.syntax import parse
from endstop.guidance.schema import numbers, strings
from endstop.guidance.schema.items import canonical
from endstop.guidance.schema.position import may_follow
from endstop.guidance.schema.shapes import Array, Keyword, Nodes, Number, Object, Shape, String

MAX_DOCUMENT_BYTES = 1 << 18
_VARIED_LEVELS = 3  # levels of nesting that get alternatives; a deeper value is always the cheapest
_MAX_DISTINCT_LEVELS = 8  # the same, when the items of an array must differ
_MAX_CACHED = 4096
_SCANNED_BYTES = 128
_LIKELY_TOKEN = re.compile(rb"[A-Z]?[a-z]{1,8}|[A-Z]{1,3}| +|[\d\x80-\xff]|\W{1,3}|_")


def cost(text: bytes) -> tuple[int, int]:
    """Returns a sort key for a text: a rough count of its tokens in any vocabulary, and then its length."""
    return len(_LIKELY_TOKEN.findall(text, 0, _SCANNED_BYTES)) + len(text[_SCANNED_BYTES:]) // 3, len(text)


def cheapest(texts: Iterable[bytes], count: int) -> list[bytes]:
    """Returns up to `count` of the distinct texts, those of the lowest `cost` first."""
    distinct = list(dict.fromkeys(texts))
    return sorted(distinct, key=cost)[:count] if len(distinct) > 1 else distinct


class Filler:
    """Writes the placeholder JSON with which a document is closed. A node is a list of the shapes a value may have."""

    def __init__(self, nodes: Nodes, examples: list[bytes | None], is_spaced: bool) -> None:
        """`examples` has each node's cheapest value, or None while none is known."""
        self.nodes = nodes
        self.examples = examples
        self.comma, self.colon = (b", ", b": ") if is_spaced else (b",", b":")
        self._variants: dict[tuple[int, int, int], list[bytes]] = {}
        self._distinct: dict[tuple[int, int, int], list[bytes]] = {}

    def values(self, node: int, width: int, levels: int = _VARIED_LEVELS) -> list[bytes]:
        """Returns whole values for a node, or none if it has no known example."""
        example = self.examples[node]
        if example is None or width == 1 or levels == 0:
            return [] if example is None else [example]
        if (found := self._variants.get((node, width, levels))) is None:
            by_shape = [self.shape_values(shape, width, levels - 1) for shape in self.nodes[node]]
            # The best of each shape comes before the second best of any.
            ranked = (
                cheapest((texts[rank] for texts in by_shape if rank < len(texts)), width) for rank in range(width)
            )
            found = list(dict.fromkeys(chain([example], *ranked)))[:width]
            if len(self._variants) < _MAX_CACHED:
                self._variants[node, width, levels] = found
        return found

    def distinct_values(self, node: int, count: int, levels: int = _MAX_DISTINCT_LEVELS) -> list[bytes]:
        """Returns `count` or more different values for a node, if there are as many. They may differ in many places."""
        count = 1 << (count - 1).bit_length()  # so that an array's growth seldom starts a new search
        if (found := self._distinct.get((node, count, levels))) is None:
            found = self.values(node, count, min(levels, 1))
            if found and levels:
                combined = (text for shape in self.nodes[node] for text in self._combinations(shape, count, levels - 1))
                found = list(dict.fromkeys(chain(found[:1], islice(combined, 2 * count), found)))
            if len(self._distinct) < _MAX_CACHED:
                self._distinct[node, count, levels] = found
        return found

    def shape_values(self, shape: Shape, width: int, levels: int = _VARIED_LEVELS) -> list[bytes]:
        """Returns whole values of one shape."""
        match shape:
            case Keyword(text=text):
                return [text.encode()]
            case Number():
                return [text.encode() for text in numbers.completions(shape, "", width)]
            case String(options=list(options), source=None):
                return cheapest((b'"%s"' % strings.escape(option) for option in options), width)
            case String():
                return [b'"' + ending for ending in string_endings(shape.term, b"", width)]
            case Array():
                return [b"[" + ending for ending in self.array_endings(shape, 0, frozenset(), width, levels)]
            case Object():
                return [b"{" + ending for ending in self.object_endings(shape, frozenset(), width, levels)]

    def array_endings(
        self, shape: Array, size: int, taken: frozenset[str], width: int, levels: int = _VARIED_LEVELS
    ) -> list[bytes]:
        """Returns texts that close an array after `size` items. `taken` has them, `canonical`, if they must differ."""
        if not size and not all(self.examples[node] for node in shape.contains):
            return []
        needed = [shape.item(index) for index in range(size, shape.min_items)]
        layouts = [needed]
        for count in range(max(1, len(shape.contains) - min(size, width)), len(shape.contains) + 1):
            end = max(size, len(shape.prefix), shape.min_items - count)
            padded = [*map(shape.item, range(size, end)), *shape.contains[-count:]]
            if size + len(padded) <= shape.max_items:
                # Any items so far may satisfy `contains` in part or in full, so then the shorter layouts go first.
                layouts.insert(len(layouts) if size else 0, padded)
        if width > 1:
            layouts.append([*needed, shape.item(size + len(needed))])
        fillings = [self._items(nodes, taken if shape.is_unique else None, width, levels) for nodes in layouts]
        return self._joined(fillings, size, b"]", width)

    def object_endings(
        self, shape: Object, keys: frozenset[str], width: int, levels: int = _VARIED_LEVELS
    ) -> list[bytes]:
        """Returns texts that close an object after the members with these keys."""
        chosen = shape.missing(keys)
        layouts = [chosen]
        if width > 1 or len(keys) + len(chosen) < shape.min_properties:
            undecided, required = shape.unused(keys), set(chosen)
            optional = [key for key in undecided if key not in required and self.examples[shape.properties[key]]]
            optional.sort(key=lambda key: cost(key.encode() + (self.examples[shape.properties[key]] or b"")))
            num_lacking = max(0, shape.min_properties - len(keys) - len(chosen))
            optional += islice(self.free_keys(shape, keys | required, "", num_lacking + 1), num_lacking + 1)
            if len(optional) < num_lacking:
                return []
            extras = [
                optional[:num_lacking],
                *([*optional[:num_lacking], key] for key in optional[num_lacking : num_lacking + width - 1]),
            ]
            layouts = [
                [key for key in undecided if key in required or key in extra]
                + [key for key in extra if key not in shape.properties]
                for extra in extras
            ]
        fillings = [
            self._members(shape, layout, width if layout is layouts[0] else 1, levels)
            for layout in layouts
            if len(keys) + len(layout) <= shape.max_properties
        ]
        return self._joined(fillings, len(keys), b"}", width)

    def free_keys(self, shape: Object, keys: frozenset[str], start: str, count: int) -> Iterator[str]:
        """Yields undeclared keys that begin with `start` and may come next: about `count`, if there are as many."""
        names = terms.either(name.term for name in self.nodes[shape.names] if isinstance(name, String))
        kinds = [(parse(source, is_search=True).term, node) for source, node in shape.patterned.items()]
        found = set()
        for term, node in [*kinds, (terms.ANYTHING, shape.additional)]:
            rest = terms.after(terms.both([names, term]), start) if self.examples[node] else terms.NOTHING
            if rest is terms.NOTHING:
                continue
            for width in (count, 2 * count + len(keys) + 4):
                for key in (start + text for text in search.matches(rest, width)):
                    if key not in shape.properties and key not in found and may_follow(self.nodes, shape, keys, key):
                        found.add(key)
                        yield key

    def label(self, key: str) -> bytes:
        """Returns a member's text up to its value."""
        return b'"%s"%s' % (strings.escape(key), self.colon)

    def _combinations(self, shape: Shape, count: int, levels: int) -> Iterator[bytes]:
        """Yields arrays or objects of one shape, with every combination of their members' distinct values."""
        if isinstance(shape, Object):
            optional = [key for key in shape.properties if key not in shape.required]
            optional += islice(self.free_keys(shape, frozenset(shape.required), "", 1), 1)
            for size in range(shape.min_properties - len(shape.required), len(optional) + 1):
                keys = [*shape.required, *optional[:size]]
                if size < 0 or len(keys) > shape.max_properties:
                    continue
                for values in product(*(self.distinct_values(shape.value(key), count, levels) for key in keys)):
                    yield b"{%s}" % self.comma.join(map(bytes.__add__, map(self.label, keys), values))
        elif isinstance(shape, Array) and not shape.contains:
            for size in range(shape.min_items, int(min(shape.max_items, shape.min_items + count)) + 1):
                options = [self.distinct_values(shape.item(index), count + size, levels) for index in range(size)]
                if not all(options) or (shape.is_unique and len(set(chain(*options))) < size):
                    return  # the values have run out, so no longer array can be filled either
                if shape.is_unique:  # each place starts from another value, so that the first tries have no repeats
                    options = [texts[index:] + texts[:index] for index, texts in enumerate(options)]
                for items in islice(product(*options), 4 * count):
                    if not shape.is_unique or len(set(map(canonical, items))) == size:
                        yield b"[%s]" % self.comma.join(items)

    def _members(self, shape: Object, keys: list[str], width: int, levels: int) -> Iterator[list[bytes]]:
        labels = [self.label(key) for key in keys]
        for values in _single_variations([self.values(shape.value(key), width, levels) for key in keys]):
            yield [label + value for label, value in zip(labels, values, strict=True)]

    def _items(self, nodes: list[int], taken: frozenset[str] | None, width: int, levels: int) -> Iterator[list[bytes]]:
        """Returns lists of one value for each node. With `taken`, the values differ from those and from each other."""
        if sum(len(self.examples[node] or b"") for node in nodes) > MAX_DOCUMENT_BYTES:
            return iter(())
        if taken is None:
            return _single_variations([self.values(node, width, levels) for node in nodes])
        used, items, count = set(taken), [], len(taken) + len(nodes)
        options = {
            node: iter(self.distinct_values(node, count) if levels else self.values(node, 1)) for node in {*nodes}
        }
        for node in nodes:
            if (item := next((text for text in options[node] if canonical(text) not in used), None)) is None:
                return iter(())
            used.add(canonical(item))
            items.append(item)
        return iter([items])

    def _joined(self, fillings: list[Iterator[list[bytes]]], size: int, bracket: bytes, width: int) -> list[bytes]:
        """Joins each list of members into a text that ends with `bracket`.

        `fillings` has the alternative lists for each layout (a choice of keys or items). The best lists of the first
        layouts come before any layout's second best.
        """
        firsts = [members for filling in fillings for members in islice(filling, 1)]
        ordered = chain(firsts[: max(1, width // 2)], islice(chain(*fillings), width // 2), firsts)
        texts = ((self.comma if size and members else b"") + self.comma.join(members) + bracket for members in ordered)
        return list(dict.fromkeys(islice(texts, 2 * width - 1)))[:width]


@lru_cache(maxsize=1 << 10)
def string_endings(term: terms.Term, partial: bytes, width: int) -> list[bytes]:
    """Returns texts that finish a string whose rest must match `term`, each with the closing quote.

    `partial` has the bytes of an unfinished character or escape.
    """
    heads = strings.finish_character(partial, lambda start, end: search.samples(term, start, end))
    texts = (
        missing + strings.escape(text) + b'"'
        for character, missing in heads
        for text in search.matches(terms.after(term, character), width)
    )
    return cheapest(islice(texts, width) if partial.startswith(b"\\") else texts, width)


def _single_variations(choices: list[list[bytes]]) -> Iterator[list[bytes]]:
    """Yields the first choice from each list, and then each combination that differs from that in one place.

    All the second choices are tried before any third.
    """
    if not all(choices):
        return
    best = [options[0] for options in choices]
    yield best
    for rank in range(1, max(map(len, choices), default=0)):
        for index, options in enumerate(choices):
            if rank < len(options):
                yield [*best[:index], options[rank], *best[index + 1 :]]
