"""Reads a schema of any draft into rules: one spelling for each keyword, and references already followed."""

from collections.abc import Collection
from dataclasses import dataclass, field
from functools import cache
from itertools import product
from typing import Any

import referencing.jsonschema
from jsonschema_specifications import REGISTRY as METASCHEMAS
from referencing.exceptions import Unresolvable

from endstop.guidance.patterns.syntax import MAX_LENGTH, parse
from endstop.guidance.schema.formats import FORMATS
from endstop.protocol.errors import bad_constraint
from endstop.protocol.validation import quote

_SPECIFICATIONS = {
    "2020-12": referencing.jsonschema.DRAFT202012,
    "2019-09": referencing.jsonschema.DRAFT201909,
    "draft-07": referencing.jsonschema.DRAFT7,
    "draft-06": referencing.jsonschema.DRAFT6,
    "draft-04": referencing.jsonschema.DRAFT4,
}
_COUNTS = {"minLength", "maxLength", "minItems", "maxItems", "minProperties", "maxProperties", "minContains"}
_NUMBERS = {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"}
_SUBSCHEMAS = {"additionalProperties", "propertyNames", "unevaluatedProperties", "items", "contains"}
_SUBSCHEMAS |= {"unevaluatedItems", "not", "if", "then", "else"}
_ANNOTATIONS = {"title", "description", "default", "examples", "$comment"}
_CONDITIONS = ("contains", "not", "if")  # only the validator enforces these in full, and it has no text to quote
_REFERENCES = {"$ref", "$dynamicRef", "$recursiveRef"}
# The keywords that rules apply in every draft, although the validator ignores them in this one.
_IGNORED: dict[str, set[str]] = {"2020-12": set(), "2019-09": {"prefixItems"}}
_IGNORED["draft-07"] = _IGNORED["2019-09"] | {"dependentRequired", "dependentSchemas", "minContains", "maxContains"}
_IGNORED["draft-07"] |= {"unevaluatedProperties", "unevaluatedItems"}
_IGNORED["draft-06"] = _IGNORED["draft-07"] | {"if"}
_IGNORED["draft-04"] = _IGNORED["draft-06"] | {"const", "contains", "propertyNames"}


@dataclass(eq=False)
class Rule:
    """A normalised subschema, and its `path` in the schema for error messages.

    `keywords` are those of draft 2020-12, with rules for subschemas, and so possibly with cycles. They differ from the
    draft in these ways. `type` is a set, in which "number" brings "integer". `enum` has only scalars and stands for
    `const` too. `allOf` has references too, and `dependentSchemas` every kind of dependency. `format` is a pattern.
    `isConstant` marks an object that stands for a value of an `enum`. `inexactTypes` comes from `inexact`.
    """

    keywords: dict[str, Any] = field(default_factory=dict)
    path: str = "#"


NEVER = Rule({"type": set()})


def inexact(types: Collection[str]) -> Rule:
    """Returns a rule that rules nothing out, but notes that values of these types must go to the validator."""
    return _inexact(frozenset(types))


@cache
def _inexact(types: frozenset[str]) -> Rule:
    return Rule({"inexactTypes": types})


def read_rules(schema: Any, draft: str) -> tuple[Rule, bool]:
    """Returns the schema's root rule, and whether the validator may read some keyword differently.

    Raises `RequestError` for a bad reference, pattern or minimum count.
    """
    specification = _SPECIFICATIONS[draft]
    resolver = METASCHEMAS.resolver_with_root(specification.create_resource(schema))
    reader = _RuleReader(draft)
    root = reader.read(schema, resolver, "#")
    _check_quotes(reader.rules.values())
    return root, reader.has_ignored_keywords


def pointer_to(path: str, *steps: str | int) -> str:
    """Returns the JSON pointer `path` with the steps escaped and appended."""
    return path + "".join("/" + str(step).replace("~", "~0").replace("/", "~1") for step in steps)


class _RuleReader:
    def __init__(self, draft: str) -> None:
        self._draft = draft
        self._specification = _SPECIFICATIONS[draft]
        self._is_ref_alone = draft.startswith("draft")  # before 2019-09, a reference hides its siblings
        self._ignored = _IGNORED[draft] | _REFERENCES - {"$ref"}  # a dynamic reference is followed as a plain one
        self.rules: dict[int, Rule] = {}
        self.has_ignored_keywords = False

    def read(self, schema: Any, resolver: Any, path: str) -> Rule:
        if not isinstance(schema, dict):
            return Rule({} if schema else {"type": set()}, path)
        if id(schema) not in self.rules:
            rule = self.rules[id(schema)] = Rule({"allOf": []}, path)
            self.has_ignored_keywords |= self._draft not in str(schema.get("$schema", self._draft))  # a metaschema's
            is_only_reference = self._is_ref_alone and "$ref" in schema
            for name in schema:
                if name in ("$ref", "x-quote") or not (is_only_reference or name in _ANNOTATIONS):
                    self._read_keyword(rule, schema, name, resolver)
            if not rule.keywords["allOf"]:
                del rule.keywords["allOf"]
        return self.rules[id(schema)]

    def _read_keyword(self, rule: Rule, schema: dict[str, Any], name: str, resolver: Any) -> None:
        def read_child(child: Any, *steps: str | int) -> Rule:
            inner = resolver
            if isinstance(child, dict) and isinstance(child.get("$id", child.get("id")), str):
                inner = resolver.in_subresource(self._specification.create_resource(child))
            return self.read(child, inner, pointer_to(rule.path, *steps))

        keywords, where = rule.keywords, pointer_to(rule.path, name)
        self.has_ignored_keywords |= name in self._ignored
        match name, schema[name]:
            case _, str(reference) if name in _REFERENCES:
                keywords["allOf"].append(self._follow(reference, resolver, where))
            case "type", names:
                kinds = {names} if isinstance(names, str) else set(names)
                keywords["type"] = kinds | {"integer"} if "number" in kinds else kinds
            case "enum" | "const", value:
                keywords["allOf"].append(_enum_rule(value if name == "enum" else [value], rule.path))
            case "exclusiveMinimum" | "exclusiveMaximum", bool(is_exclusive):  # draft 4
                if is_exclusive and (bound := schema.get(name.removeprefix("exclusive").lower())) is not None:
                    keywords[name] = bound
            case _, int(value) | float(value) if name in _COUNTS | _NUMBERS:
                if name.startswith("min") and name in _COUNTS and value > MAX_LENGTH:
                    raise bad_constraint(f"{name} at {where} is {value}, but the limit is {MAX_LENGTH}.")
                keywords[name] = int(value) if name in _COUNTS else value
            case "pattern", str(source):
                keywords[name] = _checked_pattern(source, where)
            case "format", str(format_name) if format_name in FORMATS:
                keywords[name] = FORMATS[format_name]
            case ("required", list(value)) | ("uniqueItems" | "x-quote", True as value):
                keywords[name] = value
            case "x-quote", value if value is not False:
                raise bad_constraint(f"x-quote at {where} is {quote(value)}, but must be true or false.")
            case "items" | "prefixItems", list(children):
                keywords["prefixItems"] = [read_child(child, name, index) for index, child in enumerate(children)]
                if name == "items" and "additionalItems" in schema:
                    keywords["items"] = read_child(schema["additionalItems"], "additionalItems")
            case _, (dict() | bool()) as child if name in _SUBSCHEMAS:
                keywords[name] = read_child(child, name)
            case "allOf" | "anyOf" | "oneOf", list(children):
                keywords.setdefault(name, []).extend(
                    read_child(child, name, index) for index, child in enumerate(children)
                )
            case "properties", dict(children):
                keywords[name] = {key: read_child(child, name, key) for key, child in children.items()}
            case "patternProperties", dict(children):
                keywords[name] = {
                    _checked_pattern(key, where): read_child(child, name, key) for key, child in children.items()
                }
            case "dependencies" | "dependentRequired" | "dependentSchemas", dict(children):
                dependents = {
                    key: Rule({"required": child}, where) if isinstance(child, list) else read_child(child, name, key)
                    for key, child in children.items()
                }
                keywords["allOf"].append(Rule({"dependentSchemas": dependents}, rule.path))
            case "contentEncoding" | "contentMediaType", _:
                keywords["allOf"].append(inexact({"string"}))
            case "maxContains", value:
                keywords[name] = value

    def _follow(self, reference: str, resolver: Any, where: str) -> Rule:
        try:
            target = resolver.lookup(reference)
        except (Unresolvable, ValueError):
            cause = "nothing in the schema" if reference.startswith("#") else "another document, and none is fetched"
            raise bad_constraint(f"$ref at {where} is {quote(reference)}, which points to {cause}.") from None
        return self.read(target.contents, target.resolver, reference)


def _check_quotes(rules: Collection[Rule]) -> None:
    """Refuses an `x-quote` that would not be enforced, since its user counts on it."""
    quotes = {rule for rule in rules if "x-quote" in rule.keywords}
    for rule in quotes:
        if "string" not in rule.keywords.get("type", {"string"}):
            raise bad_constraint(f"x-quote at {rule.path} is not on a string. Put it on the string's own schema.")
    for rule, name in product(rules if quotes else (), _CONDITIONS):
        if found := quotes & _reachable(rule.keywords.get(name)):
            where = min(each.path for each in found)
            raise bad_constraint(f"x-quote at {where} is under the {name} at {rule.path}, where it cannot be enforced.")


def _reachable(start: Rule | None) -> set[Rule]:
    found: set[Rule] = set()
    pending: list[Any] = [start]
    while pending:
        match pending.pop():
            case Rule() as rule if rule not in found:
                found.add(rule)
                pending += rule.keywords.values()
            case dict(children):
                pending += children.values()
            case list(children):
                pending += children
    return found


def _checked_pattern(source: str, where: str) -> str:
    try:
        parse(source, is_search=True)
    except ValueError as error:
        raise bad_constraint(f"The pattern {quote(source)} at {where} cannot be used: {error}.") from None
    return source


def _enum_rule(values: list[Any], path: str) -> Rule:
    """Returns a rule that allows only these values. Each array or object among them becomes a rule of its own."""
    options = [Rule({"enum": [value for value in values if not isinstance(value, list | dict)]}, path)]
    for value in values:
        if isinstance(value, list):
            items = [_enum_rule([item], path) for item in value]
            options.append(
                Rule({"type": {"array"}, "prefixItems": items, "minItems": len(items), "items": NEVER}, path)
            )
        elif isinstance(value, dict):
            members = {key: _enum_rule([member], path) for key, member in value.items()}
            keywords = {"type": {"object"}, "properties": members, "required": list(value), "isConstant": True}
            options.append(Rule(keywords | {"additionalProperties": NEVER}, path))
    return Rule({"anyOf": options}, path) if len(options) > 1 else options[0]
