"""Parses a document as its bytes arrive, keeping the shapes that each open value could still have."""

import sys
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import NoReturn, Self, final

from endstop.guidance.patterns import terms
from endstop.guidance.patterns.terms import Term
from endstop.guidance.schema import numbers, strings
from endstop.guidance.schema.items import NO_ITEMS, Items, canonical
from endstop.guidance.schema.shapes import NO_VALUE, Array, Keyword, Nodes, Number, Object, Shape, String
from endstop.guidance.schema.whitespace import WHITESPACE, Habits, is_bounded
from endstop.protocol.constraints import JsonStyle

NUMBER_BYTES = b"0123456789+-.eE"
_MAX_RECENT_BYTES = 2048


class Expecting(Enum):
    """What comes next in an open array or object."""

    FIRST = auto()  # a member, or the closing bracket
    KEY = auto()
    COLON = auto()
    VALUE = auto()  # also while that value is being written
    COMMA = auto()  # a comma, or the closing bracket


FIRST, KEY, COLON, VALUE, COMMA = Expecting  # in the parser's loop, looking them up on the class takes too long


@dataclass(slots=True)
class Container:
    """An open array or object. The outermost stands for the document: an array of one item, with no brackets.

    Positions share containers, so only a fresh copy may be changed.
    """

    parent: "Container | None"
    shapes: tuple[Array | Object, ...]
    expecting: Expecting
    is_object: bool = False
    depth: int = 0
    is_within_unique: bool = False  # it, or an array around it, may have `uniqueItems`
    size: int = 0  # the number of finished members
    keys: frozenset[str] = frozenset()  # an object's keys so far, with that of the current member
    key: str = ""  # of the current member
    items: Items = NO_ITEMS  # an array's finished items, if it may have `uniqueItems`
    offset: int = 0  # just past its opening bracket
    member_offset: int = 0  # just past its last comma, or else the same
    opening_space: bytes = b""  # between its opening bracket and its first member
    # `ExactEndings` keeps texts here, by shape: those that follow the closing bracket, and the current member.
    outsides: dict[Shape, bytes | None] = field(default_factory=dict)
    tails: dict[Shape, bytes | None] = field(default_factory=dict)

    def then(self, expecting: Expecting) -> "Container":
        """Returns a copy that expects something else. This is spelt out since `replace` takes ten times as long."""
        return Container(
            self.parent,
            self.shapes,
            expecting,
            self.is_object,
            self.depth,
            self.is_within_unique,
            self.size,
            self.keys,
            self.key,
            self.items,
            self.offset,
            self.member_offset,
            self.opening_space,
            self.outsides,
            self.tails,
        )

    def member_node(self, shape: Array | Object) -> int:
        """Returns the node for the current member's value, if the container has this shape."""
        return shape.value(self.key) if isinstance(shape, Object) else shape.item(self.size)

    @property
    def pointer(self) -> str:
        return self.parent.member_pointer if self.parent else ""

    @property
    def member_pointer(self) -> str:
        step = self.key.replace("~", "~0").replace("/", "~1") if self.is_object else self.size
        return f"{self.pointer}/{step}" if self.parent else ""


@final
@dataclass(slots=True)
class InString:
    """An open string value. `rests` has, for each shape that it could have, the term that its rest must match."""

    rests: dict[String, Term]
    partial: bytes = b""  # an unfinished character or escape


@final
@dataclass(slots=True)
class InKey:
    """An open key: its characters so far, and the bytes of an unfinished character or escape."""

    text: str = ""
    partial: bytes = b""


@final
@dataclass(slots=True)
class InNumber:
    """An open number: the shapes that it could have, and its text so far."""

    shapes: list[Number]
    text: str


@final
@dataclass(slots=True)
class InKeyword:
    """An open `true`, `false` or `null`, with the bytes that it still lacks."""

    shapes: list[Keyword]
    rest: bytes


Scalar = InString | InKey | InNumber | InKeyword

_NEW_KEY = InKey()
_ANY_TEXT = [terms.ANYTHING]


class _MismatchError(Exception):
    """Raised inside `Position.after` at a byte that no shape allows."""


class Position:
    """A point in a partly written JSON document: the innermost open container, and the open scalar if there is one."""

    __slots__ = (
        "_earlier",
        "_recent",
        "container",
        "habits",
        "nodes",
        "num_doubts",
        "num_values",
        "scalar",
        "space",
        "style",
    )

    def __init__(self, nodes: Nodes, container: Container, style: JsonStyle, habits: Habits) -> None:
        self.nodes = nodes
        self.container = container
        self.style = style
        self.habits = habits
        self.scalar: Scalar | None = None
        self.space = b""  # the whitespace since the last value or punctuation
        self.num_values = 0  # the values that have begun, finished or not
        self.num_doubts = 0  # the finished values that only the validator can vouch for
        self._earlier = self._recent = b""  # the text, in two parts so that a token copies only the short one

    @classmethod
    def at_start(cls, nodes: Nodes, root: int, style: JsonStyle) -> Self:
        return cls(nodes, Container(None, (Array([root], NO_VALUE, 1, 1),), VALUE), style, Habits())

    @property
    def is_after_separator(self) -> bool:
        """Whether a comma or a colon is the last thing but whitespace."""
        container = self.container
        return not self.scalar and container.depth > 0 and container.expecting in (KEY, VALUE)

    @property
    def is_space_due(self) -> bool:
        return self.style == "spaced" and not self.space and self.is_after_separator

    @property
    def length(self) -> int:
        """The bytes of the document so far."""
        return len(self._earlier) + len(self._recent)

    def text(self, start: int = 0, end: int = sys.maxsize) -> bytes:
        """Returns the document's text so far, or the part between two byte offsets."""
        middle = len(self._earlier)
        return self._earlier[start:end] + self._recent[max(0, start - middle) : max(0, end - middle)]

    def in_style(self, style: JsonStyle) -> Self:
        """Returns a copy that reads whatever follows in this style."""
        other = object.__new__(type(self))
        other.nodes, other.container, other.style = self.nodes, self.container, style
        other.habits, other.scalar, other.space = self.habits, self.scalar, self.space
        other.num_values, other.num_doubts = self.num_values, self.num_doubts
        other._earlier, other._recent = self._earlier, self._recent
        return other

    def after(self, data: bytes) -> Self | None:
        """Returns a new position after more bytes, or None if no shape allows them. This one is unchanged."""
        other = self.in_style(self.style)
        if len(self._recent) > _MAX_RECENT_BYTES:
            other._earlier, other._recent = self._earlier + self._recent, b""
        other._recent += data
        try:
            while data:
                if (scalar := other.scalar) is None:
                    data = other._read_structure(data)
                elif type(scalar) is InKey:
                    data = other._continue_key(scalar, data)
                elif type(scalar) is InString:
                    data = other._continue_string(scalar, data)
                elif type(scalar) is InNumber:
                    data = other._continue_number(scalar, data)
                else:
                    data = other._continue_keyword(scalar, data)
        except _MismatchError:
            return None
        return other

    # Each of the next four methods adds bytes to an open scalar, and returns those that lie past its end.

    def _continue_key(self, key: InKey, data: bytes) -> bytes:
        text, partial, beyond = strings.read(key.partial + data) or _mismatch()
        if beyond is None:
            self.scalar = InKey(key.text + text, partial)
            return b""
        self._end_key(key.text + text)
        return beyond

    def _continue_string(self, string: InString, data: bytes) -> bytes:
        text, partial, beyond = strings.read(string.partial + data) or _mismatch()
        rests = string.rests
        if text and [*rests.values()] != _ANY_TEXT:
            rests = {shape: terms.after(term, text) for shape, term in rests.items()}
            _require([*rests.values()].count(terms.NOTHING) < len(rests))
        if beyond is not None:
            self._end_value([shape for shape, term in rests.items() if term.matches_empty], beyond)
            return beyond
        if rests is not string.rests or partial != string.partial:
            self.scalar = InString(rests, partial)
        return b""

    def _continue_number(self, number: InNumber, data: bytes) -> bytes:
        rest = data.lstrip(NUMBER_BYTES)
        text = number.text + data[: len(data) - len(rest)].decode()
        if rest:
            self._end_value([shape for shape in number.shapes if numbers.is_complete(shape, text)], rest)
        else:
            self.scalar = InNumber(number.shapes, text)
        return rest

    def _continue_keyword(self, word: InKeyword, data: bytes) -> bytes:
        _require(word.rest.startswith(data[: len(word.rest)]))
        self.scalar, rest = InKeyword(word.shapes, word.rest[len(data) :]), data[len(word.rest) :]
        if len(data) >= len(word.rest):
            self._end_value([*word.shapes], rest)
        return rest

    def _read_structure(self, data: bytes) -> bytes:
        """Reads whitespace, or one other byte outside any scalar, and returns the rest."""
        if data[0] in WHITESPACE:
            return self._read_space(data)
        if self.style == "spaced":
            _require(not self.is_space_due)
        self._end_space()
        byte, rest, container = data[:1], data[1:], self.container
        expecting, is_object = container.expecting, container.is_object
        if byte == (b"}" if is_object else b"]") and (expecting is FIRST or expecting is COMMA):
            self._close(rest)
        elif expecting is COLON:
            _require(byte == b":")
            self.container = container.then(VALUE)
        elif expecting is COMMA:
            _require(byte == b"," and container.parent is not None)
            self.container = container = container.then(KEY if is_object else VALUE)
            container.tails, container.member_offset = {}, self.length - len(rest)
        elif is_object and expecting is not VALUE:
            _require(byte == b'"')
            self.scalar = _NEW_KEY
        else:
            self._begin_value(byte, rest)
        return rest

    def _read_space(self, data: bytes) -> bytes:
        rest = data.lstrip(WHITESPACE)
        space = self.space + data[: len(data) - len(rest)]
        if self.style == "flexible":
            _require(is_bounded(space, self.container.depth))
        else:
            _require(space == b" " and self.is_space_due)
        self.space = space
        return rest

    def _end_space(self) -> None:
        """Notes what the whitespace that ends here, or its absence, shows of the model's habits."""
        container, space, habits = self.container, self.space, self.habits
        expecting, self.space = container.expecting, b""
        if expecting is FIRST:
            if space:
                self.container = container.then(FIRST)
                self.container.opening_space = space
            self.habits = habits.with_opening(container.depth, container.is_object, space)
        elif expecting is COLON:
            if space != habits.before_colon:
                self.habits = habits._replace(before_colon=space)
        elif expecting is VALUE and container.is_object:
            if space != habits.after_colon:
                self.habits = habits._replace(after_colon=space)
        elif space != habits.after_comma and self.is_after_separator and b"\n" not in container.opening_space:
            self.habits = habits._replace(after_comma=space)

    def _begin_value(self, byte: bytes, rest: bytes) -> None:
        outer = self.container
        if outer.expecting is FIRST:
            self.container = outer = outer.then(VALUE)
            outer.tails = {}
        if len(outer.shapes) == 1:
            shapes = self.nodes[outer.member_node(outer.shapes[0])]
        else:
            shapes = [it for node in dict.fromkeys(map(outer.member_node, outer.shapes)) for it in self.nodes[node]]
        self.num_values += 1
        if byte == b'"':
            self.scalar = InString({it: it.term for it in shapes if isinstance(it, String)} or _mismatch())
        elif byte in b"{[":
            self._open(shapes, byte == b"{", rest)
        elif byte == b"-" or byte.isdigit():
            self.scalar = InNumber([it for it in shapes if isinstance(it, Number)] or _mismatch(), byte.decode())
        else:
            words = [it for it in shapes if isinstance(it, Keyword) and ord(it.text[0]) == byte[0]] or _mismatch()
            self.scalar = InKeyword(words, words[0].text[1:].encode())

    def _open(self, shapes: list[Shape], is_object: bool, rest: bytes) -> None:
        outer, kind = self.container, Object if is_object else Array
        inner = tuple([shape for shape in shapes if isinstance(shape, kind)])
        _require(inner)
        is_within_unique = outer.is_within_unique or (not is_object and any(map(_is_unique, inner)))
        self.container = Container(outer, inner, FIRST, is_object, outer.depth + 1, is_within_unique)
        self.container.offset = self.container.member_offset = self.length - len(rest)

    def _end_key(self, key: str) -> None:
        self.container = container = self.container.then(COLON)
        keys = container.keys
        container.shapes = tuple(
            [it for it in container.shapes if isinstance(it, Object) and may_follow(self.nodes, it, keys, key)]
        )
        _require(container.shapes)
        container.keys, container.key, container.tails = keys | {key}, key, {}
        self.scalar = None

    def _end_value(self, matched: list[Shape], rest: bytes) -> None:
        """Finishes the current member, keeping the container's shapes that allow one of the `matched` shapes there."""
        _require(matched)
        self.container = container = self.container.then(COMMA)
        if len(container.shapes) > 1:
            found = set(matched)
            container.shapes = tuple(
                shape for shape in container.shapes if not found.isdisjoint(self.nodes[container.member_node(shape)])
            )
            _require(container.shapes)
        shape = container.shapes[0]  # only a container's sole shape can be exact in spite of its members
        is_exact = matched[0].is_exact or any(each.is_exact for each in matched)
        if isinstance(shape, Object):
            is_exact = is_exact and shape.is_exact_for(container.key)
        elif container.is_within_unique and any(map(_is_unique, container.shapes)):
            item = canonical(self.text(container.member_offset).removesuffix(rest))
            is_exact = is_exact and not container.items.has(item)
            container.items = container.items.plus(item)
        self.num_doubts += not is_exact
        container.size += 1
        self.scalar = None

    def _close(self, rest: bytes) -> None:
        inner = self.container
        if inner.parent is None:
            raise _MismatchError
        self.container = inner.parent
        self._end_value([shape for shape in inner.shapes if may_close(shape, inner)], rest)


def may_follow(nodes: Nodes, shape: Object, keys: frozenset[str], key: str) -> bool:
    """Whether `key` may come after `keys` in an object: its name and place are allowed, and it can have a value."""
    is_name_allowed = key in shape.properties or any(
        isinstance(name, String) and terms.after(name.term, key).matches_empty for name in nodes[shape.names]
    )
    return is_name_allowed and shape.admits(keys, key) and bool(nodes[shape.value(key)])


def may_close(shape: Array | Object, container: Container) -> bool:
    """Whether the container, if it has this shape, has enough members to end."""
    if isinstance(shape, Array):
        return container.size >= shape.min_items
    return shape.min_properties <= container.size <= shape.max_properties and container.keys.issuperset(shape.required)


def _is_unique(shape: Shape) -> bool:
    return isinstance(shape, Array) and shape.is_unique


def _require(condition: object) -> None:
    if not condition:
        raise _MismatchError


def _mismatch() -> NoReturn:
    raise _MismatchError
