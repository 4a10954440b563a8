"""Puts together an ending that is valid by construction, in a few microseconds and however long the document is.

It uses only exact shapes, so the validator is not asked. It takes the first way that it sees, so the ending is short
but not always the shortest. What follows each open container is worked out once, and kept on that container.
"""

from collections.abc import Iterator
from functools import cache

from endstop.guidance.schema import numbers, strings
from endstop.guidance.schema.filler import Filler, string_endings
from endstop.guidance.schema.items import canonical
from endstop.guidance.schema.position import (
    COLON,
    COMMA,
    FIRST,
    KEY,
    VALUE,
    Container,
    InKey,
    InKeyword,
    InNumber,
    InString,
    Position,
)
from endstop.guidance.schema.shapes import Array, Nodes, Object, Shape, has_exact_filling


class ExactEndings:
    """Finds such endings for one schema. Every method returns None where it has none, which proves nothing."""

    def __init__(self, nodes: Nodes, exact_examples: list[bytes | None], is_spaced: bool) -> None:
        self._nodes = nodes
        self._examples = exact_examples
        self.filler = Filler(
            [[it for it in shapes if has_exact_filling(it)] for shapes in nodes], exact_examples, is_spaced
        )
        self._required_members = cache(self._write_required_members)

    def ending_at(self, position: Position) -> bytes | None:
        ending = self._ending_at(position)
        if ending and position.container.is_within_unique and not self._keeps_items_unique(position, ending):
            return None
        return ending

    def _ending_at(self, position: Position) -> bytes | None:
        container, scalar = position.container, position.scalar
        if scalar is None:
            return self._between_values(container, b" " if position.is_space_due else b"")
        if isinstance(scalar, InKey):
            return None if scalar.partial else self._rest_of_key(container, scalar.text)
        for shape, head in _scalar_endings(scalar):
            if (tail := self._after_value(container, shape)) is not None:
                return head + tail
        return None

    def _keeps_items_unique(self, position: Position, ending: bytes) -> bool:
        """Whether `ending` makes each open item of an array with `uniqueItems` differ from the earlier ones."""
        container: Container | None = position.container
        while container and container.is_within_unique:
            if container.items.size and container.expecting is VALUE:
                if len(container.shapes) > 1 or (tail := self._tail(container, container.shapes[0])) is None:
                    return False
                item = position.text(container.member_offset) + ending.removesuffix(tail)
                if container.items.has(canonical(item)):
                    return False
            container = container.parent
        return True

    def _between_values(self, container: Container, lead: bytes) -> bytes | None:
        expecting = container.expecting
        if expecting is KEY:
            rest = self._rest_of_key(container, "")
            return None if rest is None else lead + b'"' + rest
        if expecting is COLON:
            lead = self.filler.colon
        for shape in container.shapes:
            if expecting is FIRST:
                ending = self._from_first_member(container, shape)
            elif expecting is COMMA:
                ending = self._tail(container, shape)
            else:
                example, tail = self._examples[container.member_node(shape)], self._tail(container, shape)
                ending = None if example is None or tail is None else lead + example + tail
            if ending is not None:
                return ending
        return None

    def _from_first_member(self, container: Container, shape: Array | Object) -> bytes | None:
        if (outside := self._after_container(container, shape)) is None:
            return None
        members = (
            self._missing_members(shape, container.keys) if isinstance(shape, Object) else self._missing_items(shape, 0)
        )
        if members is not None:
            return members.removeprefix(self.filler.comma) + outside
        values = self.filler.shape_values(shape, 1) if has_exact_filling(shape) else []
        return values[0][1:] + outside if values else None

    def _rest_of_key(self, container: Container, begun: str) -> bytes | None:
        for shape in container.shapes:
            assert isinstance(shape, Object)
            outside = self._after_container(container, shape)
            if outside is None or (key := self._choose_key(shape, container.keys, begun)) is None:
                continue
            example, members = self._examples[shape.value(key)], self._missing_members(shape, container.keys, key)
            if example and members:
                return strings.escape(key[len(begun) :]) + b'"' + self.filler.colon + example + members + outside
        return None

    def _choose_key(self, shape: Object, keys: frozenset[str], begun: str) -> str | None:
        """Returns a key that starts with `begun` and may come next: a required one if it can."""
        for key in shape.required:
            if key not in keys and key.startswith(begun) and shape.admits(keys, key):
                return key
        for key in shape.next_declared(keys, begun):
            if self._examples[shape.properties[key]]:
                return key
        if not shape.takes_others(keys):
            return None
        key = begun
        while key in keys or key in shape.properties:
            key += "_"
        if shape.patterned and not self._examples[shape.value(key)]:
            key = next(self.filler.free_keys(shape, keys, begun, 1), key)
        return key if shape.is_exact_for(key) else None

    def _after_value(self, container: Container, shape: Shape) -> bytes | None:
        """Returns the rest of the document after the container's current member, if that has this shape."""
        if not shape.is_exact:
            return None
        for outer in container.shapes:
            is_member = len(container.shapes) == 1 or shape in self._nodes[container.member_node(outer)]
            if is_member and (tail := self._tail(container, outer)) is not None:
                return tail
        return None

    def _after_container(self, container: Container, shape: Array | Object) -> bytes | None:
        """Returns the rest of the document after the container's closing bracket."""
        if shape not in container.outsides:
            assert container.parent
            container.outsides[shape] = self._after_value(container.parent, shape)
        return container.outsides[shape]

    def _tail(self, container: Container, shape: Array | Object) -> bytes | None:
        """Returns the rest of the document after the container's current member, or after its last if none is open."""
        if shape not in container.tails:
            container.tails[shape] = self._write_tail(container, shape)
        if container.expecting is not COMMA and isinstance(shape, Object) and shape.patterned:
            return container.tails[shape] if shape.is_exact_for(container.key) else None
        return container.tails[shape]

    def _write_tail(self, container: Container, shape: Array | Object) -> bytes | None:
        if container.parent is None:
            return b""
        if (outside := self._after_container(container, shape)) is None:
            return None
        if isinstance(shape, Object):
            members = self._missing_members(shape, container.keys)
        else:
            members = self._missing_items(shape, container.size + (container.expecting is not COMMA))
        return None if members is None else members + outside

    def _missing_items(self, shape: Array, size: int) -> bytes | None:
        """Returns the items that an array lacks after `size`, each after a comma, and its closing bracket."""
        if size >= shape.min_items:
            return b"]"
        in_prefix = [self._examples[node] for node in shape.prefix[size : shape.min_items]]
        num_later, later = shape.min_items - size - len(in_prefix), self._examples[shape.rest]
        if shape.is_unique or None in in_prefix or (num_later and not later):
            return None
        comma = self.filler.comma
        return b"".join(comma + item for item in in_prefix if item) + (comma + (later or b"")) * num_later + b"]"

    def _missing_members(self, shape: Object, keys: frozenset[str], next_key: str | None = None) -> bytes | None:
        """Returns the members that an object lacks after these keys, each after a comma, and its closing brace."""
        members = [text for key, text in self._required_members(shape) if key not in keys and key != next_key]
        size = len(keys) + (next_key is not None) + len(members)
        if b"" in members or not shape.min_properties <= size <= shape.max_properties:
            return None
        return b"".join(members) + b"}"

    def _write_required_members(self, shape: Object) -> list[tuple[str, bytes]]:
        """Returns each required key with its member's text, which is empty if the value has no exact example."""
        members = []
        for key in shape.required:
            example = self._examples[shape.properties[key]]
            members.append((key, self.filler.comma + self.filler.label(key) + example if example else b""))
        return members


def _scalar_endings(scalar: InString | InNumber | InKeyword) -> Iterator[tuple[Shape, bytes]]:
    """Yields the shapes that an open value can still have, each with a text that finishes it."""
    if isinstance(scalar, InString):
        for string, term in scalar.rests.items():
            for ending in (
                [b'"'] if term.matches_empty and not scalar.partial else string_endings(term, scalar.partial, 1)
            ):
                yield string, ending
    elif isinstance(scalar, InNumber):
        for number in scalar.shapes:
            for text in numbers.completions(number, scalar.text, 1):
                yield number, text[len(scalar.text) :].encode()
    else:
        for keyword in scalar.shapes:
            yield keyword, scalar.rest
