"""Compiles each kind of constraint to data. These run in a worker process, which may be stopped at any moment."""

import json
from itertools import islice

import msgpack

from endstop.errors import bad_constraint
from endstop.guidance.grammar import GrammarPrefix, compile_grammar
from endstop.guidance.matcher import regex_grammar
from endstop.guidance.patterns import terms
from endstop.guidance.patterns.prefix import PatternPrefix
from endstop.guidance.patterns.rendering import render
from endstop.guidance.patterns.syntax import parse
from endstop.guidance.patterns.table import build_table
from endstop.guidance.schema.masks import mask_grammar
from endstop.guidance.schema.planner import plan_schema
from endstop.messages import Constraint

_NUM_DOCUMENTS = 8  # a vocabulary may spell a longer one in fewer tokens


def compile_constraint(constraint: Constraint, content: list[bytes]) -> bytes:
    """The fields of a `Compiled`. Only a pattern or a choice needs `content`, the bytes of each token."""
    if constraint.kind == "schema":
        plan, document = plan_schema(json.loads(constraint.source), constraint.is_spaced)
        grammar = mask_grammar(plan.nodes, plan.root, plan.is_spaced)
        return _packed(documents=[document], grammar=grammar, plan=plan.dump())
    if constraint.kind == "grammar":
        grammar = compile_grammar(constraint.source)
        return _packed(documents=list(GrammarPrefix.start(grammar).endings()), grammar=grammar)

    start = pattern_start(constraint)
    if start.check is None and (table := build_table(start.term, content)):
        return _packed(table=table.dump())
    if not (documents := list(islice(start.endings(), _NUM_DOCUMENTS))):
        raise bad_constraint("Found no text that matches the pattern.")
    return _packed(documents=documents, grammar=regex_grammar(render(start.term)))


def pattern_start(constraint: Constraint) -> PatternPrefix:
    if constraint.kind == "choice":
        return PatternPrefix(terms.either(map(terms.word, json.loads(constraint.source))))
    try:
        pattern = parse(constraint.source)
    except ValueError as error:
        raise bad_constraint(f"The pattern cannot be used: {error}.") from None
    return PatternPrefix(pattern.term, None if pattern.is_exact else pattern)


def _packed(**fields: object) -> bytes:
    return bytes(msgpack.packb(fields))
