"""Compiles each kind of constraint to plain data, which can be stored and sent to other processes."""

import json
from dataclasses import dataclass, field
from itertools import islice
from typing import Self

import msgpack

from endstop.guidance.grammars.extended import ExtendedState, compile_extended
from endstop.guidance.grammars.gbnf import is_gbnf
from endstop.guidance.grammars.loading import read_grammar, start_state
from endstop.guidance.grammars.masks import to_lark
from endstop.guidance.matcher import lark_grammar, regex_grammar
from endstop.guidance.patterns import terms
from endstop.guidance.patterns.rendering import render
from endstop.guidance.patterns.state import PatternState
from endstop.guidance.patterns.syntax import MAX_LENGTH, parse
from endstop.guidance.patterns.table import TokenTable, build_table
from endstop.guidance.schema.masks import mask_grammar
from endstop.guidance.schema.planner import plan_schema
from endstop.guidance.vocabulary import Vocabulary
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
    is_extended: bool = False  # whether llguidance parses the replies too, so that a shorter document may exist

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


def run_compiler(constraint: Constraint, vocabulary: Vocabulary | None) -> CompilerOutput:
    """Compiles a constraint. A schema needs no vocabulary, and its output serves every model."""
    if constraint.kind == "schema":
        plan, document = plan_schema(json.loads(constraint.source), constraint.json_style, constraint.keeps_order)
        grammar, fallback = mask_grammar(plan.nodes, plan.root)
        return CompilerOutput(grammar=grammar, documents=[document], plan=plan.dump(), fallback=fallback)
    assert vocabulary
    if constraint.kind != "grammar":
        return _compile_pattern(pattern_start(constraint), vocabulary, constraint.kind)
    try:
        return _compile_grammar(constraint.source, vocabulary)
    except ValueError as error:
        notation = "GBNF grammar" if is_gbnf(constraint.source) else "grammar"
        raise bad_constraint(f"The {notation} cannot be used: {error}.") from None
    except RecursionError:
        raise bad_constraint("The grammar cannot be used: its rules nest too deeply.") from None


def _compile_grammar(source: str, vocabulary: Vocabulary) -> CompilerOutput:
    if (rules := read_grammar(source, vocabulary)) is None:
        grammar = compile_extended(source)
        return CompilerOutput(grammar=grammar, documents=list(ExtendedState.start(grammar).endings()), is_extended=True)
    if isinstance(start := start_state(rules), PatternState):
        return _compile_pattern(start, vocabulary, "grammar")
    return CompilerOutput(grammar=lark_grammar(to_lark(rules)), documents=list(islice(start.endings(), _NUM_DOCUMENTS)))


def _compile_pattern(start: PatternState, vocabulary: Vocabulary, kind: str) -> CompilerOutput:
    if start.term.min_length > MAX_LENGTH:
        raise bad_constraint(f"The {kind} cannot be used: its shortest match has over {MAX_LENGTH} characters.")
    if start.check is None and (table := build_table(start.term, vocabulary.content_bytes)):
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
