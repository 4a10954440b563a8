"""Finds the text that must come next in a JSON document, so that an engine can append it without sampling.

The schema forces keys and punctuation. The whitespace between them is the style's, or in the flexible style what the
model has itself written in such places. Where the model has yet to show that, the forced text stops.
"""

import os
from collections.abc import Iterator

from endstop.guidance.patterns import search, terms
from endstop.guidance.schema import numbers, strings
from endstop.guidance.schema.position import Container, Expecting, InKey, InKeyword, InString, Position, may_close
from endstop.guidance.schema.shapes import Array, Keyword, Nodes, Number, Object, Shape, String

MAX_FORCED_BYTES = 256
_PUNCTUATION = b'":,[]{} '
_OPENERS = {String: b'"', Array: b"[", Object: b"{"}


def forced_text(position: Position) -> bytes:
    text = b""
    while len(text) < MAX_FORCED_BYTES and (piece := _next_piece(position)):
        if (following := position.after(piece)) is None:
            break
        text, position = text + piece, following
    return text


def forced_punctuation(position: Position) -> bytes:
    """Returns the punctuation with which `forced_text` begins, without working out the rest."""
    text = b""
    while not _is_within_word(position) and (piece := _next_piece(position)):
        if piece.strip(_PUNCTUATION):
            return text + piece[: -len(piece.lstrip(_PUNCTUATION))]
        if len(text) > MAX_FORCED_BYTES or (following := position.after(piece)) is None:
            break
        text, position = text + piece, following
    return text


def _is_within_word(position: Position) -> bool:
    """A quick test for places where no punctuation is forced, since the open key or value need not end there."""
    scalar = position.scalar
    if isinstance(scalar, InKey):
        return not any(isinstance(it, Object) and scalar.text in it.properties for it in position.container.shapes)
    return scalar is not None and not (isinstance(scalar, InString) and terms.EMPTY in scalar.rests.values())


def _next_piece(position: Position) -> bytes:
    match position.scalar:
        case None:
            return _next_punctuation(position)
        case InKeyword(rest=rest):
            return rest
        case InKey(text=begun, partial=b""):
            return _rest_of_key(position.nodes, position.container, begun)
        case InString(rests=rests, partial=b"") if terms.ANYTHING not in rests.values():
            term = terms.either(rests.values())
            return b'"' if term is terms.EMPTY else strings.escape(search.forced_start(term))
    return b""


def _next_punctuation(position: Position) -> bytes:
    """Returns the one byte that can come next outside a scalar, after the rest of the whitespace before it."""
    options = _next_bytes(position.nodes, position.container)
    if len(options) != 1:
        return b" " if position.is_space_due else b""
    (byte,) = options
    space = _space_before(position, byte)
    if space is None or not space.startswith(position.space):
        return b""
    return space[len(position.space) :] + byte


def _next_bytes(nodes: Nodes, container: Container) -> set[bytes]:
    """Returns the bytes that may come next, whitespace aside. It may have too many, but never lacks one."""
    expecting, shapes = container.expecting, container.shapes
    if expecting in (Expecting.COLON, Expecting.KEY):
        return {b":" if expecting is Expecting.COLON else b'"'}
    if expecting is Expecting.VALUE:
        return _value_starts(nodes, container)
    if container.parent is None:
        return set()
    found = set()
    if any(may_close(shape, container) for shape in shapes):
        found.add(b"}" if container.is_object else b"]")
    if any(_may_grow(nodes, shape, container) for shape in shapes):
        if expecting is Expecting.COMMA:
            found.add(b",")
        else:
            found |= {b'"'} if container.is_object else _value_starts(nodes, container)
    return found


def _value_starts(nodes: Nodes, container: Container) -> set[bytes]:
    return {byte for outer in container.shapes for it in nodes[container.member_node(outer)] for byte in _starts(it)}


def _starts(shape: Shape) -> list[bytes]:
    if isinstance(shape, Number) and shape.low == shape.high:
        return [text.encode() for text in numbers.completions(shape, "", 1)]  # the whole of it is forced
    if isinstance(shape, Number):
        return [b"-", b"0"]  # which stand for all that may start a number
    return [shape.text[:1].encode() if isinstance(shape, Keyword) else _OPENERS[type(shape)]]


def _may_grow(nodes: Nodes, shape: Array | Object, container: Container) -> bool:
    if isinstance(shape, Array):
        return bool(nodes[shape.item(container.size)])
    has_key = _takes_others(nodes, shape, container) or next(_declared_keys(nodes, shape, container), None) is not None
    return container.size < shape.max_properties and has_key


def _takes_others(nodes: Nodes, shape: Object, container: Container) -> bool:
    has_value = nodes[shape.additional] or (shape.patterned and any(nodes[node] for node in shape.patterned.values()))
    return bool(has_value) and shape.takes_others(container.keys)


def _declared_keys(nodes: Nodes, shape: Object, container: Container, begun: str = "") -> Iterator[str]:
    return (key for key in shape.next_declared(container.keys, begun) if nodes[shape.properties[key]])


def _rest_of_key(nodes: Nodes, container: Container, begun: str) -> bytes:
    """Returns what all the keys that start with `begun` go on with, and the closing quote if only one does."""
    keys: set[str] = set()
    for shape in container.shapes:
        assert isinstance(shape, Object)
        if _takes_others(nodes, shape, container):
            return b""
        keys.update(_declared_keys(nodes, shape, container, begun))
    if len(keys) == 1:
        return strings.escape(keys.pop()[len(begun) :]) + b'"'
    return strings.escape(os.path.commonprefix(list(keys))[len(begun) :])


def _space_before(position: Position, byte: bytes) -> bytes | None:
    """Returns the whitespace that belongs before the next byte, or None if the model has not shown it."""
    container, habits = position.container, position.habits
    if position.style != "flexible":
        return b" " if position.style == "spaced" and position.is_after_separator else b""
    if container.parent is None:
        return b""
    if byte in b"]}":
        return _closing_space(container)
    match container.expecting:
        case Expecting.FIRST:
            return habits.openings.get((container.depth, container.is_object))
        case Expecting.COLON:
            return habits.before_colon
        case Expecting.COMMA:
            return b""
        case Expecting.VALUE if container.is_object:
            return habits.after_colon
    if b"\n" in container.opening_space:
        return container.opening_space
    return habits.after_colon if habits.after_comma is None else habits.after_comma


def _closing_space(container: Container) -> bytes:
    """A closing bracket mirrors the opening one, but goes back to the indentation of the container around it."""
    line_break, _, _ = container.opening_space.rpartition(b"\n")
    if b"\n" not in container.opening_space:
        return container.opening_space
    outer = container.parent
    while outer and b"\n" not in outer.opening_space:
        outer = outer.parent
    return outer.opening_space if outer else line_break[-1:].strip(b" \t\n") + b"\n"
