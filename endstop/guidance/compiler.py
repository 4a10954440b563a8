"""Compiles each kind of constraint to plain data, which can be stored and sent to other processes."""

import json
from dataclasses import dataclass, field
from itertools import islice
from typing import Self

import msgpack

from endstop.guidance.grammar import GrammarState, compile_grammar
from endstop.guidance.matcher import regex_grammar
from endstop.guidance.patterns import terms
from endstop.guidance.patterns.rendering import render
from endstop.guidance.patterns.state import PatternState
from endstop.guidance.patterns.syntax import parse
from endstop.guidance.patterns.table import TokenTable, build_table
from endstop.guidance.schema.masks import mask_grammar
from endstop.guidance.schema.planner import plan_schema
from endstop.protocol.constraints import Constraint
from endstop.protocol.errors import bad_constraint

_NUM_DOCUMENTS = 8  # short matches to keep for a pattern: a vocabulary may spell a longer one in fewer tokens


@dataclass(frozen=True)
class CompilerOutput:
    """A compiled constraint as data: either a token table, or an llguidance grammar and some short valid documents."""

    table: TokenTable | None = None
    grammar: str = ""
    documents: list[bytes] = field(default_factory=list)  # a guide starts with the one of fewest tokens as its ending
    plan: str = ""  # a schema's `Plan`, as JSON
    fallback: str | None = None  # what the masks leave out because llguidance could not compile it

    @property
    def num_bytes(self) -> int:
        tables = vars(self.table).values() if self.table else ()
        return sum(array.nbytes for array in tables) + sum(map(len, (self.grammar, self.plan, *self.documents)))

    def dump(self) -> bytes:
        return bytes(msgpack.packb(vars(self), default=TokenTable.dump))

    @classmethod
    def load(cls, data: bytes) -> Self:
        fields = msgpack.unpackb(data)
        return cls(**fields | {"table": fields["table"] and TokenTable.load(fields["table"])})


def run_compiler(constraint: Constraint, content: list[bytes]) -> CompilerOutput:
    """Compiles a constraint. `content` has each token's bytes, and only a pattern or a choice reads it."""
    if constraint.kind == "schema":
        plan, document = plan_schema(json.loads(constraint.source), constraint.json_style == "spaced")
        grammar, fallback = mask_grammar(plan.nodes, plan.root, plan.is_spaced)
        return CompilerOutput(grammar=grammar, documents=[document], plan=plan.dump(), fallback=fallback)
    if constraint.kind == "grammar":
        grammar = compile_grammar(constraint.source)
        return CompilerOutput(grammar=grammar, documents=list(GrammarState.start(grammar).endings()))

    start = pattern_start(constraint)
    if start.check is None and (table := build_table(start.term, content)):
        return CompilerOutput(table=table)
    if not (documents := list(islice(start.endings(), _NUM_DOCUMENTS))):
        raise bad_constraint("Found no text that matches the pattern.")
    return CompilerOutput(grammar=regex_grammar(render(start.term)), documents=documents)


def pattern_start(constraint: Constraint) -> PatternState:
    """Returns the parser state of a pattern or a choice before any text."""
    if constraint.kind == "choice":
        return PatternState(terms.either(map(terms.word, json.loads(constraint.source))))
    try:
        pattern = parse(constraint.source)
    except ValueError as error:
        raise bad_constraint(f"The pattern cannot be used: {error}.") from None
    return PatternState(pattern.term, None if pattern.is_exact else pattern)
