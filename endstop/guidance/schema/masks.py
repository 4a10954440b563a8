"""Writes a compiled schema's nodes as a Lark grammar, from which llguidance computes the masks.

The grammar allows any whitespace, whatever the style, so that the guide sees what the model wanted.
"""

import math
from enum import IntEnum

from endstop.guidance.matcher import grammar_error, lark_grammar
from endstop.guidance.patterns import terms
from endstop.guidance.patterns.syntax import parse
from endstop.guidance.schema import lexemes
from endstop.guidance.schema.shapes import ANY_VALUE, Array, Keyword, Nodes, Number, Object, Shape, String

_LARGEST_LENGTH = 1 << 16
_LARGEST_COUNT = 1 << 10
_PARAMETER_BITS = 64  # of a parametric rule

# The guide finds forced text itself, since it knows the style.
_PREAMBLE = r"""%llguidance {"no_forcing": true}
SPACE: /[ \t\r\n]+/
OPEN_BRACE: "{" SPACE?
CLOSE_BRACE: SPACE? "}"
OPEN_BRACKET: "[" SPACE?
CLOSE_BRACKET: SPACE? "]"
COMMA: SPACE? "," SPACE?
COLON: SPACE? ":" SPACE?"""


class _Detail(IntEnum):
    """How much of the schema the masks enforce. The rest is enforced after sampling."""

    SYNTAX = 0
    STRUCTURE = 1
    SCALARS = 2
    KEY_PATTERNS = 3


_LEFT_OUT = {
    _Detail.SCALARS: "patternProperties",
    _Detail.STRUCTURE: "patterns, lengths and bounds",
    _Detail.SYNTAX: "the schema's structure",
}


def mask_grammar(nodes: Nodes, root: int) -> tuple[str, str | None]:
    """Returns the most detailed grammar that llguidance compiles, and what that leaves out, if anything."""
    for detail in reversed(_Detail):
        lark = _LarkWriter(nodes, detail).write(ANY_VALUE if detail is _Detail.SYNTAX else root)
        if grammar_error(grammar := lark_grammar(lark)) is None:
            break
    if detail in _LEFT_OUT:
        return grammar, f"llguidance could not compile {_LEFT_OUT[detail]}"
    return grammar, None


class _LarkWriter:
    """Writes a table of nodes at one level of detail. Node N becomes the rule `nN`."""

    def __init__(self, nodes: Nodes, detail: _Detail) -> None:
        self._nodes = nodes
        self._detail = detail
        self._lines = [_PREAMBLE]
        self._terminals: dict[str, str] = {}  # their names, by their definitions
        self._referenced: dict[int, None] = {}

    def write(self, root: int) -> str:
        self._lines.append(f"start: SPACE? {self._value(root)} SPACE?")
        num_written = 0
        while unwritten := list(self._referenced)[num_written:]:
            num_written += len(unwritten)
            for node in unwritten:
                shapes = [it for it in self._nodes[node] if not (isinstance(it, String) and it.is_subset)]
                options = [self._shape(it, f"n{node}_{index}") for index, it in enumerate(shapes or self._nodes[node])]
                self._lines.append(f"n{node}: {' | '.join(dict.fromkeys(options))}")
        return "\n".join([*self._lines, *(f"{name}: {text}" for text, name in self._terminals.items())])

    def _value(self, node: int) -> str:
        self._referenced[node] = None
        return f"n{node}"

    def _terminal(self, definition: str) -> str:
        return self._terminals.setdefault(definition, f"T{len(self._terminals)}")

    def _shape(self, shape: Shape, name: str) -> str:
        """Returns the expansion for a shape. Any rule that it needs gets a name that starts with `name`."""
        match shape:
            case Keyword(text=text):
                return f'"{text}"'
            case String():
                return self._string(shape)
            case Number():
                is_detailed = self._detail >= _Detail.SCALARS
                return self._terminal(lexemes.number(shape if is_detailed else Number(shape.is_integer)))
            case Array():
                return self._array(shape, name)
            case Object():
                return self._object(shape, name)

    def _string(self, shape: String) -> str:
        if shape.options is not None:
            return self._terminal(lexemes.string(shape.term))
        if self._detail < _Detail.SCALARS:
            return self._terminal(lexemes.ANY_STRING)
        conditions = [parse(source, is_search=True).term for source in shape.patterns]
        most = shape.max_length if shape.max_length <= _LARGEST_LENGTH else math.inf
        least = min(shape.min_length, _LARGEST_LENGTH)
        if not any(least <= each.min_length and each.max_length <= most for each in conditions):
            conditions.append(terms.repeat(terms.ANY_CHARACTER, least, most))
        return self._terminal(" & ".join(map(lexemes.string, conditions)))

    def _array(self, shape: Array, name: str) -> str:
        """Each item of the prefix, and in any case the first, has a rule for itself and all that follows it."""
        length = max(1, len(shape.prefix))
        length = next((index for index in range(length) if not self._nodes[shape.item(index)]), length)
        following = ""
        if length >= len(shape.prefix) and self._nodes[shape.item(length)]:
            least = min(max(0, shape.min_items - length), _LARGEST_COUNT)
            most = shape.max_items - length if shape.max_items <= _LARGEST_COUNT else ""
            following = f"(COMMA {self._value(shape.rest)}){{{least},{most}}}"
        for index in reversed(range(length)):
            self._lines.append(
                f"{name}_{index}: {'COMMA' if index else ''} {self._value(shape.item(index))} {following}"
            )
            following = f"{name}_{index}" if index < shape.min_items else f"{name}_{index}?"
        return f"OPEN_BRACKET {following} CLOSE_BRACKET"

    def _object(self, shape: Object, name: str) -> str:
        keys = [key for key, node in shape.properties.items() if self._nodes[node]]
        members = {key: f"{self._key(key)} COLON {self._value(shape.properties[key])}" for key in keys}
        others = self._other_members(shape)
        if keys != shape.ordered or (keys and others and shape.invites_others):
            self._add_member_rules(shape, name, members, others)
            options = [f"OPEN_BRACE {name}_member::0"]
        else:  # the order is fixed
            other = f"({' | '.join(others)})" if others else ""
            first = " COMMA ".join(members.values()) or other
            options = [f"OPEN_BRACE {first} {f'(COMMA {other})*' if other else ''} CLOSE_BRACE"] if first else []
        if not shape.required and not shape.min_properties:
            options.append("OPEN_BRACE CLOSE_BRACE")
        return " | ".join(options)

    def _add_member_rules(self, shape: Object, name: str, members: dict[str, str], others: list[str]) -> None:
        """Adds two parametric rules, `member` and `rest`, which take an object's members in any order.

        The parameter counts the ordered keys so far in its low bits, and has a bit for each other declared key, the
        required ones first. Keys for which no bit is left may repeat, as far as the masks go.
        """
        width = len(shape.ordered).bit_length()
        counter, ordered, required = f"[0:{width}]", set(shape.ordered), set(shape.required)
        unordered = sorted((key for key in members if key not in ordered), key=lambda key: key not in required)
        bits = dict(zip(unordered, range(width, _PARAMETER_BITS), strict=False))

        def condition_that_all_came(keys: list[str]) -> str:
            tests = [f"eq({counter}, {len(ordered)})"] if ordered else []
            if count := sum(key in bits for key in keys):
                tests.append(f"is_ones([{width}:{width + count}])")
            return f"and({', '.join(tests)})" if len(tests) > 1 else "".join(tests)

        def option(text: str, condition: str) -> str:
            return f"{text} %if {condition}" if condition else text

        rest, is_whole = f"{name}_rest::", condition_that_all_came(shape.required)
        options = [
            *(
                option(f"{members[key]} {rest}incr({counter})", f"eq({counter}, {i})")
                for i, key in enumerate(shape.ordered)
            ),
            *(option(f"{members[key]} {rest}set_bit({bit})", f"bit_clear({bit})") for key, bit in bits.items()),
            *(f"{members[key]} {rest}_" for key in unordered if key not in bits),
            *(option(f"{member} {rest}_", "" if shape.invites_others else is_whole) for member in others),
        ]
        is_endless = others or len(bits) < len(unordered)
        has_room = "" if is_endless else f"not({condition_that_all_came(unordered)})"
        self._lines.append(f"{name}_member::_: {' | '.join(options)}")
        self._lines.append(
            f"{rest}_: {option('CLOSE_BRACE', is_whole)} | {option(f'COMMA {name}_member::_', has_room)}"
        )

    def _key(self, key: str) -> str:
        return self._terminal(lexemes.string(terms.word(key)))

    def _other_members(self, shape: Object) -> list[str]:
        """Returns an expansion for each kind of undeclared member: one for each pattern, and one for the rest."""
        names = [each for each in self._nodes[shape.names] if isinstance(each, String)]
        if not names or not any(self._nodes[node] for node in (shape.additional, *shape.patterned.values())):
            return []
        allowed = f"({' | '.join(map(self._string, names))})"
        taken = [self._key(key) for key in shape.properties]
        members = []

        def add(node: int, *conditions: str) -> None:
            if self._nodes[node]:
                excluded = [f"~({' | '.join(taken)})"] if taken else []
                key = self._terminal(" & ".join([allowed, *conditions, *excluded]))
                members.append(f"{key} COLON {self._value(node)}")

        for source, node in shape.patterned.items():
            if self._detail < _Detail.KEY_PATTERNS:
                add(node)
                continue
            pattern = parse(source, is_search=True)
            add(node, matching := self._terminal(lexemes.string(pattern.term)))
            if pattern.is_exact:
                taken.append(matching)
        add(shape.additional)
        return members
