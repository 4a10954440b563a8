"""Multiplies out `allOf`, `anyOf`, `oneOf`, `not`, `if` and dependencies, which leaves a choice among plain rules.

A factor that would make too many branches is left out. That only allows more, and the validator still enforces it.
"""

from collections.abc import Iterable
from functools import reduce
from typing import Any

from endstop.guidance.schema.negation import TYPES, negate
from endstop.guidance.schema.rules import NEVER, Rule
from endstop.protocol.errors import bad_constraint

Branch = tuple[Rule, ...]  # a value must satisfy the plain keywords of each

_LOGIC = {"allOf", "anyOf", "oneOf", "not", "if", "then", "else", "dependentSchemas"}
_MAX_BRANCHES = 2048
_MAX_OPTIONAL = {False: 32, True: 256}  # with factors that mostly rule a little out, by thoroughness


def types_of(branch: Branch) -> frozenset[str]:
    return TYPES.intersection(*(rule.keywords["type"] for rule in branch if "type" in rule.keywords))


def values_of(branch: Branch, name: str) -> list[Any]:
    return [rule.keywords[name] for rule in branch if name in rule.keywords]


def enum_of(branch: Branch) -> list[Any] | None:
    """The values that every `enum` allows and no `notEnum` has, if there is an `enum`."""
    if not (enums := values_of(branch, "enum")):
        return None
    shared = set.intersection(*({_identity(value) for value in enum} for enum in enums))
    shared -= {_identity(value) for enum in values_of(branch, "notEnum") for value in enum}
    return [value for value in enums[0] if _identity(value) in shared]


def _identity(value: Any) -> tuple[bool, Any]:
    return isinstance(value, bool), value  # to Python, True is 1


class Brancher:
    def __init__(self, is_thorough: bool) -> None:
        """Thoroughly, each option of a `oneOf` is told how to fail the others, which makes for a larger plan."""
        self._is_thorough = is_thorough
        self._branches: dict[Rule, list[Branch] | None] = {}
        self._negations: dict[Rule, Rule] = {}

    def of_all(self, rules: Iterable[Rule]) -> list[Branch]:
        return reduce(self._times, [self._of(rule) for rule in rules] or [[()]])

    def _of(self, rule: Rule) -> list[Branch]:
        if rule not in self._branches:
            self._branches[rule] = None
            self._branches[rule] = self._expand(rule)
        if (branches := self._branches[rule]) is None:
            raise bad_constraint(f"$ref at {rule.path} leads back to itself without entering an array or an object.")
        return branches

    def _of_opposite(self, rule: Rule) -> list[Branch]:
        if rule not in self._negations:
            self._negations[rule] = negate(rule)
        return self._of(self._negations[rule])

    def _expand(self, rule: Rule) -> list[Branch]:
        keywords = rule.keywords
        own: Branch = (rule,) if keywords.keys() - _LOGIC else ()
        branches = [own] if _is_possible(own) else []
        if "allOf" in keywords:
            branches = self._times(branches, self.of_all(keywords["allOf"]))
        if "anyOf" in keywords:
            branches = self._times(branches, [branch for option in keywords["anyOf"] for branch in self._of(option)])
        if "oneOf" in keywords:
            branches = self._one_of(branches, keywords["oneOf"])
        if "not" in keywords:
            branches = self._times(branches, self._of_opposite(keywords["not"]), is_optional=True)
        if "if" in keywords:
            met = self.of_all([keywords["if"], keywords.get("then", Rule())])
            unmet = self._times(self._of_opposite(keywords["if"]), self._of(keywords.get("else", Rule())))
            branches = self._times(branches, met + unmet, is_optional=True)
        for key, dependent in keywords.get("dependentSchemas", {}).items():
            absent, present = Rule({"properties": {key: NEVER}}, rule.path), Rule({"required": [key]}, rule.path)
            branches = self._times(branches, [(absent,), *self.of_all([present, dependent])], is_optional=True)
        return branches

    def _one_of(self, common: list[Branch], options: list[Rule]) -> list[Branch]:
        chosen = [self._times(common, self._of(option)) for option in options]
        for index, option in enumerate(options):
            for rival in options if len(options) <= _MAX_OPTIONAL[self._is_thorough] else ():
                is_simple = not any(values_of(branch, "properties") for branch in self._of(rival))
                if rival is not option and (is_simple or self._is_thorough) and self._may_overlap(option, rival):
                    chosen[index] = self._times(chosen[index], self._of_opposite(rival), is_optional=True)
        return [branch for branches in chosen for branch in branches]

    def _may_overlap(self, one: Rule, other: Rule) -> bool:
        """Tells tagged unions by a required property that has no value in common."""
        for branch in self.of_all([one, other]):
            tables = values_of(branch, "properties")
            required = (key for keys in values_of(branch, "required") for key in keys)
            if all(self.of_all(table[key] for table in tables if key in table) for key in required):
                return True
        return False

    def _times(self, branches: list[Branch], factor: list[Branch], is_optional: bool = False) -> list[Branch]:
        limit = _MAX_OPTIONAL[self._is_thorough] if is_optional else _MAX_BRANCHES
        if min(len(branches), len(factor)) > 1 and len(branches) * len(factor) > 4 * limit:
            return branches
        merged = dict.fromkeys(tuple(dict.fromkeys(left + right)) for left in branches for right in factor)
        possible = [branch for branch in merged if _is_possible(branch)]
        return branches if is_optional and len(possible) > max(limit, len(branches)) else possible


def _is_possible(branch: Branch) -> bool:
    """Catches the plain contradictions, which keeps products small."""
    types = types_of(branch)
    if types == {"object"}:
        tables = values_of(branch, "properties")
        if any(table.get(key) is NEVER for keys in values_of(branch, "required") for key in keys for table in tables):
            return False
    return bool(types) and enum_of(branch) != []
