"""Multiplies out `allOf`, `anyOf`, `oneOf`, `not`, `if` and dependencies, which leaves a choice among plain rules.

A factor that would make too many branches is left out. That only allows more, and the validator still enforces it.
A branch that may allow too much has an `inexact` rule.
"""

from collections.abc import Iterable
from functools import reduce
from itertools import combinations, product
from typing import Any

from endstop.guidance.patterns.syntax import parse
from endstop.guidance.schema.negation import TYPES, negate
from endstop.guidance.schema.rules import NEVER, Rule, inexact
from endstop.protocol.errors import bad_constraint

Branch = tuple[Rule, ...]  # a conjunction: a value must satisfy each rule's keywords, other than those in `_LOGIC`

_LOGIC = {"allOf", "anyOf", "oneOf", "not", "if", "then", "else", "dependentSchemas"}
_MAX_BRANCHES = 2048
# The limit, by `is_thorough`, for factors that usually rule little out: `not`, `if`, dependencies, and a `oneOf`'s
# exclusion of its other options.
_MAX_OPTIONAL = {False: 32, True: 256}
_MAX_COMPARED = 64  # branches of a `oneOf`, to show that no two options overlap


def types_of(branch: Branch) -> frozenset[str]:
    """Returns the JSON types that every rule of the branch allows."""
    return TYPES.intersection(*(rule.keywords["type"] for rule in branch if "type" in rule.keywords))


def values_of(branch: Branch, name: str) -> list[Any]:
    """Returns the value of the keyword `name` from each rule of the branch that has it."""
    return [rule.keywords[name] for rule in branch if name in rule.keywords]


def enum_of(branch: Branch) -> list[Any] | None:
    """Returns the values that every `enum` allows and no `notEnum` has, or None if the branch has no `enum`."""
    if not (enums := values_of(branch, "enum")):
        return None
    shared = set.intersection(*({_identity(value) for value in enum} for enum in enums))
    shared -= {_identity(value) for enum in values_of(branch, "notEnum") for value in enum}
    return [value for value in enums[0] if _identity(value) in shared]


def member_rules(keywords: dict[str, Any], key: str) -> list[Rule]:
    """Returns the rules that one subschema's keywords put on the value of the property `key`."""
    patterned = keywords.get("patternProperties", {})
    rules = [rule for source, rule in patterned.items() if parse(source, is_search=True).accepts(key)]
    if key in keywords.get("properties", ()):
        return [keywords["properties"][key], *rules]
    return rules or ([keywords["additionalProperties"]] if "additionalProperties" in keywords else [])


def _identity(value: Any) -> tuple[bool, Any]:
    return isinstance(value, bool), value  # to Python, True is 1


class Brancher:
    """Expands rules into disjunctive normal form: a list of branches, of which a value must satisfy one."""

    def __init__(self, is_thorough: bool) -> None:
        """With `is_thorough`, a `oneOf`'s options exclude even rivals with properties, which makes a larger plan."""
        self._is_thorough = is_thorough
        self._branches: dict[Rule, list[Branch] | None] = {}
        self._negations: dict[Rule, Rule] = {}

    def of_all(self, rules: Iterable[Rule]) -> list[Branch]:
        """Returns the branches for a value that must satisfy all the rules. An empty list means that none can."""
        return reduce(self._product, [self._of(rule) for rule in rules] or [[()]])

    def _of(self, rule: Rule) -> list[Branch]:
        if rule not in self._branches:
            self._branches[rule] = None
            self._branches[rule] = self._expand(rule)
        if (branches := self._branches[rule]) is None:
            raise bad_constraint(f"$ref at {rule.path} leads back to itself without entering an array or an object.")
        return branches

    def _of_negation(self, rule: Rule) -> list[Branch]:
        if rule not in self._negations:
            self._negations[rule] = negate(rule)
        return self._of(self._negations[rule])

    def _expand(self, rule: Rule) -> list[Branch]:
        keywords = rule.keywords
        own: Branch = (rule,) if keywords.keys() - _LOGIC else ()
        branches = [own] if _is_possible(own) else []
        if "allOf" in keywords:
            branches = self._product(branches, self.of_all(keywords["allOf"]))
        if "anyOf" in keywords:
            branches = self._product(branches, [branch for option in keywords["anyOf"] for branch in self._of(option)])
        if "oneOf" in keywords:
            branches = self._one_of(branches, keywords["oneOf"])
        if "not" in keywords:
            branches = self._product(branches, self._of_negation(keywords["not"]), is_optional=True)
        if "if" in keywords:
            met = self.of_all([keywords["if"], keywords.get("then", Rule())])
            unmet = self._product(self._of_negation(keywords["if"]), self._of(keywords.get("else", Rule())))
            branches = self._product(branches, met + unmet, is_optional=True)
        if "not" in keywords or "if" in keywords:  # since a negation may allow too much
            branches = _marked(branches, TYPES)
        for key, dependent in keywords.get("dependentSchemas", {}).items():
            absent, present = Rule({"properties": {key: NEVER}}, rule.path), Rule({"required": [key]}, rule.path)
            branches = self._product(branches, [(absent,), *self.of_all([present, dependent])], is_optional=True)
        return branches

    def _one_of(self, common: list[Branch], options: list[Rule]) -> list[Branch]:
        chosen = [self._product(common, self._of(option)) for option in options]
        rivals = options if len(options) <= _MAX_OPTIONAL[self._is_thorough] else []
        for index, option in enumerate(options):
            for rival in rivals:
                is_simple = not any(values_of(branch, "properties") for branch in self._of(rival))
                if rival is not option and (is_simple or self._is_thorough) and self._may_overlap(option, rival):
                    chosen[index] = self._product(chosen[index], self._of_negation(rival), is_optional=True)
        # A negation may also allow too little, and then an option's branches do not show all that it overlaps.
        shared = _shared_types([[()] if _has_negation(each) else self._of(each) for each in options], common)
        return [branch for branches, types in zip(chosen, shared, strict=True) for branch in _marked(branches, types)]

    def _may_overlap(self, one: Rule, other: Rule) -> bool:
        """Whether a value might satisfy both rules.

        The options of a tagged union cannot, because they have no value in common for a required property.
        """
        for branch in self.of_all([one, other]):
            tables = values_of(branch, "properties")
            required = (key for keys in values_of(branch, "required") for key in keys)
            if all(self.of_all(table[key] for table in tables if key in table) for key in required):
                return True
        return False

    def _product(self, branches: list[Branch], factor: list[Branch], is_optional: bool = False) -> list[Branch]:
        """Returns the branches that satisfy one of `branches` and one of `factor`, or `branches` if too many do."""
        limit = _MAX_OPTIONAL[self._is_thorough] if is_optional else _MAX_BRANCHES
        if min(len(branches), len(factor)) > 1 and len(branches) * len(factor) > 4 * limit:
            return _marked(branches, TYPES)
        merged = dict.fromkeys(tuple(dict.fromkeys(left + right)) for left in branches for right in factor)
        possible = [branch for branch in merged if _is_possible(branch)]
        return _marked(branches, TYPES) if is_optional and len(possible) > max(limit, len(branches)) else possible


def _marked(branches: list[Branch], types: frozenset[str]) -> list[Branch]:
    """Returns the branches, noted as inexact for values of these types."""
    return [tuple(dict.fromkeys((*branch, inexact(types)))) for branch in branches] if types else branches


def _has_negation(rule: Rule) -> bool:
    keywords = rule.keywords
    parts = [*keywords.get("allOf", ()), *keywords.get("anyOf", ()), *keywords.get("dependentSchemas", {}).values()]
    return not keywords.keys().isdisjoint({"not", "if", "oneOf"}) or any(map(_has_negation, parts))


def _shared_types(options: list[list[Branch]], common: list[Branch]) -> list[frozenset[str]]:
    """Returns, for each option of a `oneOf`, the types in which a value might satisfy another option too."""
    if sum(map(len, options)) > _MAX_COMPARED:
        return [TYPES] * len(options)
    given = common[0] if len(common) == 1 else ()
    shared: list[frozenset[str]] = [frozenset()] * len(options)
    for first, second in combinations(range(len(options)), 2):
        for one, other in product(options[first], options[second]):
            types = _possible_types((*given, *one, *other))
            shared[first] |= types
            shared[second] |= types
    return shared


def _possible_types(branch: Branch, looks_inside: bool = True) -> frozenset[str]:
    """Returns the types that are not plainly ruled out, as objects are if two tags have no value in common."""
    types = types_of(branch)
    if (enum := enum_of(branch)) is not None:
        return types - {"array", "object"} if enum else frozenset()
    if "object" in types and looks_inside:
        for key in (key for keys in values_of(branch, "required") for key in keys):
            rules = [each for rule in branch for each in member_rules(rule.keywords, key)]
            if not _possible_types(_with_conjuncts(rules), looks_inside=False):
                return types - {"object"}
    return types


def _with_conjuncts(rules: list[Rule]) -> Branch:
    """Returns the rules with all that their `allOf` and references bring in."""
    found = dict.fromkeys(rules)
    for rule in (pending := list(found)):
        pending += [each for each in rule.keywords.get("allOf", ()) if each not in found]
        found |= dict.fromkeys(pending)
    return tuple(found)


def _is_possible(branch: Branch) -> bool:
    """Returns False for a branch with a plain contradiction. Dropping those keeps products small."""
    types = types_of(branch)
    if types == {"object"}:
        tables = values_of(branch, "properties")
        for keys in values_of(branch, "required"):
            if any(table.get(key) is NEVER for key in keys for table in tables):
                return False
    return bool(types) and enum_of(branch) != []
