"""Holds a model's output to a schema, a pattern or a grammar, and closes it within its token budget.

This package is a library by itself, and imports neither Ray nor torch. docs/guidance-library.md is its manual.

    info = TokenizerInfo.from_pretrained(model_id)
    guide = compile_constraint(info, json_schema=schema).guide(max_tokens=200)

An engine samples under a guide's mask, which ignores the budget, and offers it the token. If the document could not be
closed after that token, the guide refuses it, notes the value for `closed_at` and narrows the mask.

`TableGuide` serves patterns, choices and regular grammars: Outlines builds a state machine over tokens, and a reverse
search gives each state's distance from a match. `WitnessGuide` serves the rest, and patterns with lookarounds or very
many states. llguidance gives its masks, and a `ParserState` finds its endings:

    JsonState       parses against a `Plan`, fills in the cheapest values, and validates with jsonschema-rs
    PatternState    searches the pattern's derivatives, best first
    EarleyState     keeps, for each rule under way, the shortest text that follows it
    ExtendedState   searches llguidance's own parser a byte at a time, for the Lark that only it knows
"""

from endstop.guidance.compiled import CompiledConstraint, compile_constraint
from endstop.guidance.guide import Guide
from endstop.guidance.tokenizer_info import TokenizerInfo
from endstop.protocol.errors import BudgetError

__all__ = ["BudgetError", "CompiledConstraint", "Guide", "TokenizerInfo", "compile_constraint"]
