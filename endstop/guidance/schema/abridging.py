"""Shortens a long document for the validator, so that checking one value does not cost more the later it comes.

The members of an exact array or object are valid or not each by itself. So those that the validator has seen can be
left out, with placeholders for the ones that are required.
"""

from endstop.guidance.schema.filler import Filler
from endstop.guidance.schema.position import Container, Expecting, Position
from endstop.guidance.schema.shapes import Array


def abridged(position: Position, checked: Position, filler: Filler) -> bytes:
    """Returns a text that has the same endings as the text so far. `checked` is an earlier position that had one.

    `filler` must have only exact examples.
    """
    chain, container = [], checked.container
    while container.parent:
        chain.append(container)
        container = container.parent
    pieces, start = [], 0
    for container in reversed(chain):
        shape = container.shapes[0]
        if len(container.shapes) > 1 or not shape.is_exact:
            break
        if (placeholders := _placeholders(container, filler)) is not None:
            pieces += [position.text(start, container.offset), placeholders]
            start = container.member_offset
        # Here more is asked of the current member than its own shape says, so it must stay whole.
        if shape.is_unique if isinstance(shape, Array) else not shape.is_exact_for(container.key):
            break
    return b"".join([*pieces, position.text(start)])


def _placeholders(container: Container, filler: Filler) -> bytes | None:
    """Returns what can stand for the members before the latest one, or None if they must stay."""
    shape = container.shapes[0]
    if isinstance(shape, Array):
        if shape.is_unique:
            return None
        num_before = container.size - (container.expecting is Expecting.COMMA)
        members = [
            (b"", shape.item(index)) for index in range(min(num_before, max(len(shape.prefix), shape.min_items)))
        ]
    else:
        if shape.min_properties:
            return None
        latest = None if container.expecting is Expecting.KEY else container.key
        keys = [key for key in shape.required if key in container.keys and key != latest]
        members = [(filler.label(key), shape.properties[key]) for key in keys]
    texts = [label + example + b"," for label, node in members if (example := filler.examples[node])]
    return b"".join(texts) if len(texts) == len(members) else None
