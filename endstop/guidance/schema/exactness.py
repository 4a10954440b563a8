"""Works out which shapes are exact: a value that the parser matches to one is valid, with no need for the validator.

Every doubt here is settled against exactness, which costs only speed.
"""

from collections.abc import Iterator
from dataclasses import replace

from endstop.guidance.patterns.syntax import parse
from endstop.guidance.schema.branches import Branch, types_of, values_of
from endstop.guidance.schema.formats import EMAIL, INEXACT_FORMATS, LONGEST_EXACT_EMAIL
from endstop.guidance.schema.shapes import Array, Keyword, Nodes, Number, Object, Shape, String

_LARGEST_EXACT_INTEGER = 1 << 53  # past this, a validator may compare numbers as doubles


def mark_inexact(nodes: Nodes, sources: list[list[Branch]], branch_of: dict[Shape, Branch], marks_all: bool) -> Nodes:
    """Returns the nodes with `is_exact` cleared where it does not hold. `sources` has each node's branches.

    An array or object may be exact although some members are not, since the validator is asked about each of those.
    But its yes says nothing about one branch if the node has others, so then the members must all be exact too.
    """
    inexact = {shape for shape, branch in branch_of.items() if marks_all or not _is_exact(shape, branch)}
    doubtful = _nodes_that_reach(nodes, inexact | set(filter(_has_doubtful_members, branch_of)))
    for shapes, branches in zip(nodes, sources, strict=True):
        for shape in shapes:
            has_doubts = _has_doubtful_members(shape) or not doubtful.isdisjoint(_children(shape))
            if has_doubts and sum(bool(_types(shape) & types_of(branch)) for branch in branches) > 1:
                inexact.add(shape)
    return [[replace(shape, is_exact=False) if shape in inexact else shape for shape in shapes] for shapes in nodes]


def exact_subsets(shape: String) -> Iterator[String]:
    """Yields an exact shape for most of an email address's values. Else a required address would slow all before it."""
    if EMAIL in shape.patterns and shape.min_length <= LONGEST_EXACT_EMAIL:
        yield replace(shape, max_length=min(shape.max_length, LONGEST_EXACT_EMAIL), is_subset=True)


def _is_exact(shape: Shape, branch: Branch) -> bool:
    """Whether the shape says all that the branch does about the value itself, its members aside."""

    def has(*names: str) -> bool:
        return any(values_of(branch, name) for name in names)

    if any(_types(shape) & types for types in values_of(branch, "inexactTypes")):
        return False
    match shape:
        case Number():
            limits = (abs(each) for each in (shape.low, shape.high, *shape.avoided))
            return not any(_LARGEST_EXACT_INTEGER <= each < float("inf") for each in limits)
        case String(options=None):
            patterns = values_of(branch, "pattern")
            if shape.is_subset:
                return all(map(_is_exact_pattern, patterns)) and set(values_of(branch, "format")) == {EMAIL}
            return all(map(_is_exact_pattern, patterns)) and INEXACT_FORMATS.isdisjoint(values_of(branch, "format"))
        case String():
            return not has("format")
        case Array():
            return not has("contains", "unevaluatedItems")
        case Object():
            if has("propertyNames", "unevaluatedProperties") or len(values_of(branch, "patternProperties")) > 1:
                return False
            needs_free_keys = shape.min_properties > len(shape.required)
            has_plain_keys = all(key.isascii() and key.isprintable() for key in shape.properties)
            has_exact_patterns = all(map(_is_exact_pattern, shape.patterned))
            return not shape.patterned or (has_exact_patterns and has_plain_keys and not needs_free_keys)
    return True


def _is_exact_pattern(source: str) -> bool:
    return parse(source, is_search=True).is_exact


def _has_doubtful_members(shape: Shape) -> bool:
    """Whether the validator may have to be asked about a member, whatever that member's own shape."""
    return (isinstance(shape, Array) and shape.is_unique) or (isinstance(shape, Object) and bool(shape.patterned))


def _types(shape: Shape) -> set[str]:
    if isinstance(shape, Keyword):
        return {"null" if shape.text == "null" else "boolean"}
    return {Number: {"integer", "number"}, String: {"string"}, Array: {"array"}, Object: {"object"}}[type(shape)]


def _children(shape: Shape) -> Iterator[int]:
    if isinstance(shape, Array):
        yield from (*shape.prefix, shape.rest)
    elif isinstance(shape, Object):
        yield from (*shape.properties.values(), *shape.patterned.values(), shape.additional)


def _nodes_that_reach(nodes: Nodes, shapes: set[Shape]) -> set[int]:
    """Returns the nodes whose values may have one of these shapes, or hold a value that has."""
    parents: list[list[int]] = [[] for _ in nodes]
    for node, own in enumerate(nodes):
        for child in {child for shape in own for child in _children(shape)}:
            parents[child].append(node)
    found: set[int] = set()
    pending = [node for node, own in enumerate(nodes) if not shapes.isdisjoint(own)]
    while pending:
        if (node := pending.pop()) not in found:
            found.add(node)
            pending += parents[node]
    return found
