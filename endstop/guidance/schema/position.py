"""Parses a document as its bytes arrive, keeping the shapes that each open value could still have."""

from enum import Enum, auto
from typing import NamedTuple, Self

from endstop.guidance.patterns import terms
from endstop.guidance.patterns.terms import Term
from endstop.guidance.schema import numbers, strings
from endstop.guidance.schema.shapes import NO_VALUE, Array, Keyword, Nodes, Number, Object, Shape, String
from endstop.guidance.schema.whitespace import WHITESPACE, Habits, is_bounded
from endstop.protocol.constraints import JsonStyle

NUMBER_BYTES = b"0123456789+-.eE"


class Expecting(Enum):
    """What comes next in an open array or object."""

    FIRST = auto()  # a member, or the closing bracket
    KEY = auto()
    COLON = auto()
    VALUE = auto()  # also while that value is being written
    COMMA = auto()  # a comma, or the closing bracket


class Container(NamedTuple):
    """An open array or object. The outermost stands for the document: an array of one item, with no brackets."""

    parent: "Container | None"
    shapes: tuple[Array | Object, ...]
    expecting: Expecting
    offset: int = 0  # of its opening bracket
    depth: int = 0
    size: int = 0  # the number of finished members
    keys: tuple[str, ...] = ()  # an object's keys so far, with that of the current member
    opening_space: bytes = b""  # between its opening bracket and its first member

    @property
    def is_object(self) -> bool:
        return isinstance(self.shapes[0], Object)

    def member_node(self, shape: Array | Object) -> int:
        """Returns the node for the current member's value, if the container has this shape."""
        return shape.value(self.keys[-1]) if isinstance(shape, Object) else shape.item(self.size)

    @property
    def pointer(self) -> str:
        return self.parent.member_pointer if self.parent else ""

    @property
    def member_pointer(self) -> str:
        step = self.keys[-1].replace("~", "~0").replace("/", "~1") if self.is_object else self.size
        return f"{self.pointer}/{step}" if self.parent else ""


class InString(NamedTuple):
    """An open string value. `rests` has, for each shape that it could have, the term that its rest must match."""

    rests: dict[String, Term]
    partial: bytes = b""  # an unfinished character or escape


class InKey(NamedTuple):
    """An open key: its characters so far, and the bytes of an unfinished character or escape."""

    text: str = ""
    partial: bytes = b""


class InNumber(NamedTuple):
    """An open number: the shapes that it could have, and its text so far."""

    shapes: list[Number]
    text: str


class InKeyword(NamedTuple):
    """An open `true`, `false` or `null`, with the bytes that it still lacks."""

    shapes: list[Keyword]
    rest: bytes


Scalar = InString | InKey | InNumber | InKeyword


class _MismatchError(Exception):
    """Raised inside `Position.after` at a byte that no shape allows."""


class Position:
    """A point in a partly written JSON document: the innermost open container, and the open scalar if there is one."""

    __slots__ = ("container", "habits", "nodes", "num_values", "offset", "scalar", "space", "style")

    def __init__(self, nodes: Nodes, container: Container, style: JsonStyle, habits: Habits) -> None:
        self.nodes = nodes
        self.container = container
        self.style = style
        self.habits = habits
        self.scalar: Scalar | None = None
        self.space = b""  # the whitespace since the last value or punctuation
        self.offset = 0
        self.num_values = 0  # the values that have begun, finished or not

    @classmethod
    def at_start(cls, nodes: Nodes, root: int, style: JsonStyle) -> Self:
        return cls(nodes, Container(None, (Array([root], NO_VALUE, 1, 1),), Expecting.VALUE), style, Habits())

    @property
    def is_after_separator(self) -> bool:
        """Whether a comma or a colon is the last thing but whitespace."""
        container = self.container
        return not self.scalar and container.depth > 0 and container.expecting in (Expecting.KEY, Expecting.VALUE)

    @property
    def is_space_due(self) -> bool:
        return self.style == "spaced" and not self.space and self.is_after_separator

    def in_style(self, style: JsonStyle) -> Self:
        """Returns a copy that reads whatever follows in this style."""
        other = type(self)(self.nodes, self.container, style, self.habits)
        other.scalar, other.space, other.num_values = self.scalar, self.space, self.num_values
        other.offset = self.offset
        return other

    def after(self, data: bytes) -> Self | None:
        """Returns a new position after more bytes, or None if no shape allows them. This one is unchanged."""
        other = self.in_style(self.style)
        other.offset += len(data)
        try:
            while data:
                data = other._continue_scalar(other.scalar, data) if other.scalar else other._read_structure(data)
        except _MismatchError:
            return None
        return other

    def _continue_scalar(self, scalar: Scalar, data: bytes) -> bytes:
        """Adds bytes to the open scalar, and returns those that lie past its end."""
        if isinstance(scalar, InKeyword):
            _require(scalar.rest.startswith(data[: len(scalar.rest)]))
            self.scalar = InKeyword(scalar.shapes, scalar.rest[len(data) :])
            if len(data) >= len(scalar.rest):
                self._end_value([*scalar.shapes])
            return data[len(scalar.rest) :]
        if isinstance(scalar, InNumber):
            rest = data.lstrip(NUMBER_BYTES)
            text = scalar.text + data[: len(data) - len(rest)].decode()
            self.scalar = InNumber(scalar.shapes, text)
            if rest:
                self._end_value([shape for shape in scalar.shapes if numbers.is_complete(shape, text)])
            return rest

        if (result := strings.read(scalar.partial + data)) is None:
            raise _MismatchError
        text, partial, beyond = result
        if isinstance(scalar, InKey):
            self.scalar = InKey(scalar.text + text, partial)
            if beyond is not None:
                self._end_key(scalar.text + text)
        else:
            rests = {shape: terms.after(term, text) for shape, term in scalar.rests.items()}
            _require(any(term is not terms.NOTHING for term in rests.values()))
            self.scalar = InString(rests, partial)
            if beyond is not None:
                self._end_value([shape for shape, term in rests.items() if term.matches_empty])
        return beyond or b""

    def _read_structure(self, data: bytes) -> bytes:
        """Reads whitespace, or one other byte outside any scalar, and returns the rest."""
        if data[0] in WHITESPACE:
            return self._read_space(data)
        _require(not self.is_space_due)
        self._end_space()
        byte, container = data[:1], self.container
        expecting, is_object = container.expecting, container.is_object
        if expecting in (Expecting.FIRST, Expecting.COMMA) and byte == (b"}" if is_object else b"]"):
            self._close()
        elif expecting in (Expecting.COLON, Expecting.COMMA):
            _require(byte == (b":" if expecting is Expecting.COLON else b",") and container.parent is not None)
            is_key_next = is_object and expecting is Expecting.COMMA
            self.container = container._replace(expecting=Expecting.KEY if is_key_next else Expecting.VALUE)
        elif is_object and expecting is not Expecting.VALUE:
            _require(byte == b'"')
            self.scalar = InKey()
        else:
            self._begin_value(byte, self.offset - len(data))
        return data[1:]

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
        container, space = self.container, self.space
        self.space = b""
        if container.expecting is Expecting.FIRST:
            self.container = container._replace(opening_space=space)
            self.habits = self.habits.with_opening(container.depth, container.is_object, space)
        elif container.expecting is Expecting.COLON:
            self.habits = self.habits._replace(before_colon=space)
        elif container.expecting is Expecting.VALUE and container.is_object:
            self.habits = self.habits._replace(after_colon=space)
        elif self.is_after_separator and b"\n" not in container.opening_space:
            self.habits = self.habits._replace(after_comma=space)

    def _begin_value(self, byte: bytes, offset: int) -> None:
        self.container = outer = self.container._replace(expecting=Expecting.VALUE)
        nodes = dict.fromkeys(map(outer.member_node, outer.shapes))
        shapes = [shape for node in nodes for shape in self.nodes[node]]
        self.num_values += 1
        if byte in (b"{", b"["):
            kind = Object if byte == b"{" else Array
            inner = tuple(shape for shape in shapes if isinstance(shape, kind))
            self.container = Container(outer, inner, Expecting.FIRST, offset, outer.depth + 1)
            _require(inner)
            return
        if byte == b'"':
            self.scalar = InString({shape: shape.term for shape in shapes if isinstance(shape, String)})
        elif byte == b"-" or byte.isdigit():
            self.scalar = InNumber([shape for shape in shapes if isinstance(shape, Number)], byte.decode())
        else:
            words = [shape for shape in shapes if isinstance(shape, Keyword) and ord(shape.text[0]) == byte[0]]
            self.scalar = InKeyword(words, words[0].text[1:].encode() if words else b"")
        _require(self.scalar[0])

    def _end_key(self, key: str) -> None:
        container = self.container
        shapes = tuple(
            shape
            for shape in container.shapes
            if isinstance(shape, Object) and may_follow(self.nodes, shape, container.keys, key)
        )
        _require(shapes)
        self.container = container._replace(shapes=shapes, expecting=Expecting.COLON, keys=(*container.keys, key))
        self.scalar = None

    def _end_value(self, matched: list[Shape]) -> None:
        """Finishes the current member, keeping the container's shapes that allow one of the `matched` shapes there."""
        container, found = self.container, set(matched)
        shapes = tuple(
            shape for shape in container.shapes if not found.isdisjoint(self.nodes[container.member_node(shape)])
        )
        _require(shapes)
        self.container = container._replace(shapes=shapes, expecting=Expecting.COMMA, size=container.size + 1)
        self.scalar = None

    def _close(self) -> None:
        inner = self.container
        if inner.parent is None:
            raise _MismatchError
        self.container = inner.parent
        self._end_value([shape for shape in inner.shapes if may_close(shape, inner)])


def may_follow(nodes: Nodes, shape: Object, keys: tuple[str, ...], key: str) -> bool:
    """Whether `key` may come after `keys` in an object: its name and place are allowed, and it can have a value."""
    is_name_allowed = key in shape.properties or any(
        isinstance(name, String) and terms.after(name.term, key).matches_empty for name in nodes[shape.names]
    )
    return is_name_allowed and shape.admits(keys, key) and bool(nodes[shape.value(key)])


def may_close(shape: Array | Object, container: Container) -> bool:
    """Whether the container, if it has this shape, has enough members to end."""
    if isinstance(shape, Array):
        return container.size >= shape.min_items
    return shape.min_properties <= container.size <= shape.max_properties and not shape.missing(container.keys)


def _require(condition: object) -> None:
    if not condition:
        raise _MismatchError
