"""Compiles a JSON Schema into a `Plan`, or raises an error that names the keyword that stands in the way."""

import json
import re
from typing import Any

import jsonschema_rs

from endstop.guidance.schema.dialects import standardise
from endstop.guidance.schema.filler import MAX_DOCUMENT_BYTES, Filler, cost
from endstop.guidance.schema.normaliser import Normaliser
from endstop.guidance.schema.plan import Plan
from endstop.guidance.schema.rules import Rule, pointer_to, read_rules
from endstop.guidance.schema.shapes import NO_VALUE, Array, Nodes, Object, Shape, has_exact_filling
from endstop.guidance.schema.validator import DRAFTS, Validator
from endstop.protocol.constraints import JsonStyle
from endstop.protocol.errors import RequestError, bad_constraint

_DRAFT_NAME = re.compile(r'"\$schema": "([^"]*)"')  # the validator reads a subschema that has one in that draft
_ATTEMPTS = [(False, True), (True, True), (True, False)]  # `Normaliser`'s is_thorough and implies_types, as tried


def plan_schema(schema: Any, style: JsonStyle, keeps_order: bool) -> tuple[Plan, bytes]:
    """Returns the schema's plan and a short valid document.

    Raises `RequestError` if the schema is malformed, or if no document is found.
    """
    if isinstance(schema, dict) and "schema" in schema and schema.keys() <= {"name", "description", "strict", "schema"}:
        raise bad_constraint("The schema is wrapped, and as it stands would allow anything. Send what is at #/schema.")
    try:
        schema, draft, validator = _choose_draft(standardise(schema))
        rules, has_ignored_keywords = read_rules(schema, draft)
        has_ignored_keywords |= any(draft not in name for name in _DRAFT_NAME.findall(json.dumps(schema)))
        for attempt in _ATTEMPTS:
            table = Normaliser(rules, keeps_order, has_ignored_keywords, *attempt)
            nodes, examples = find_examples(table.nodes, style == "spaced")
            plan = Plan(schema, draft, style, nodes, table.root, examples, exact_examples(nodes, examples, style))
            if document := next(plan.start(validator).endings(), None):
                return plan, document
    except RecursionError:
        raise bad_constraint("The schema's subschemas and each $ref nest too deeply to be followed from #.") from None
    except (jsonschema_rs.ValidationError, jsonschema_rs.ReferencingError) as error:
        raise _malformed(error) from None
    if (example := examples[table.root]) is None:
        raise _impossible(table, examples)
    path = next(validator.objections(example), [])
    raise bad_constraint(f"Found no document that satisfies {_keyword_in(path)} at {pointer_to('#', *path)}.")


def _choose_draft(schema: Any) -> tuple[Any, str, Validator]:
    """Returns the schema without `$schema`, its draft, and a validator.

    The draft is the one that the schema names, or else the newest in which it is well formed.
    """
    if not isinstance(schema, dict):
        return schema, DRAFTS[0], Validator(schema, DRAFTS[0])
    named = [draft for draft in DRAFTS if draft in str(schema.get("$schema"))]
    schema = {name: value for name, value in schema.items() if name != "$schema"}
    errors = []
    for draft in named or DRAFTS:
        try:
            return schema, draft, Validator(schema, draft)
        except (jsonschema_rs.ValidationError, jsonschema_rs.ReferencingError) as error:
            if isinstance(getattr(error, "kind", None), jsonschema_rs.ValidationErrorKind.Referencing):
                read_rules(schema, draft)  # its refusal says where the reference is
            errors.append(error)
    raise errors[0]


def find_examples(nodes: Nodes, is_spaced: bool) -> tuple[Nodes, list[bytes | None]]:
    """Returns the nodes without the shapes that have no value, and each node's cheapest value.

    Nodes may be recursive, so the values are found as a least fixpoint.
    """
    examples: list[bytes | None] = [None] * len(nodes)
    possible: set[Shape] = set()
    leaves_first = (0, *reversed(range(1, len(nodes))))
    unsettled = [(node, shape) for node in leaves_first for shape in nodes[node]]
    has_changed = True
    while has_changed:
        has_changed = False
        filler = Filler(nodes, examples, is_spaced)
        pending, unsettled = unsettled, []
        for node, shape in pending:
            text = next(iter(filler.shape_values(shape, 1)), None)
            if isinstance(shape, Array | Object) and text not in (b"[]", b"{}"):
                unsettled.append((node, shape))
            if text is not None and len(text) <= MAX_DOCUMENT_BYTES:
                possible.add(shape)
                if (best := examples[node]) is None or (text != best and cost(text) < cost(best)):
                    examples[node], has_changed = text, True
    return [[shape for shape in shapes if shape in possible] for shapes in nodes], examples


def exact_examples(nodes: Nodes, examples: list[bytes | None], style: JsonStyle) -> list[bytes | None]:
    """Returns each node's cheapest value among those that have exact shapes throughout."""
    exact = [[shape for shape in shapes if has_exact_filling(shape)] for shapes in nodes]
    return examples if exact == nodes else find_examples(exact, style == "spaced")[1]


def _impossible(table: Normaliser, examples: list[bytes | None]) -> RequestError:
    """Returns the error for a schema with no document, naming the required node that is itself at fault."""
    trail = [table.root]
    while True:
        needed = (node for shape in table.nodes[trail[-1]] for node in _required_children(shape))
        child = next((node for node in needed if examples[node] is None and node != NO_VALUE), None)
        rules = table.sources[trail[-1]]
        where = rules[0].path if rules else "#"
        if child is None:
            names = ", ".join(dict.fromkeys(name for rule in rules for name in _keyword_names(rule))) or "false"
            return bad_constraint(f"Found no value that satisfies {names} at {where}.")
        if child in trail:
            return bad_constraint(
                f"No finite document satisfies the schema: at {where}, a required $ref recurs for ever."
            )
        trail.append(child)


def _required_children(shape: Shape) -> list[int]:
    if isinstance(shape, Object):
        return [shape.properties[key] for key in shape.required]
    return [shape.item(index) for index in range(shape.min_items)] if isinstance(shape, Array) else []


def _keyword_names(rule: Rule) -> list[str]:
    if rule.keywords == {"type": set()}:
        return []
    parts = rule.keywords.get("allOf", ())
    return [
        *(name for name in rule.keywords if name != "allOf"),
        *(name for part in parts for name in _keyword_names(part)),
    ]


def _keyword_in(path: list[str | int]) -> str:
    return next((step for step in reversed(path) if isinstance(step, str)), "the schema")


def _malformed(error: Exception) -> RequestError:
    path = getattr(error, "instance_path", [])
    cause = str(getattr(error, "message", error))[:200]
    return bad_constraint(f"The schema is malformed: {_keyword_in(path)} at {pointer_to('#', *path)}: {cause}.")
