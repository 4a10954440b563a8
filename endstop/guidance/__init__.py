"""Holds a model's output to a schema, a pattern or a grammar, and closes it within its token budget.

This package is a library by itself, and imports neither Ray nor torch. docs/guidance-library.md is its manual.

    info = TokenizerInfo.from_pretrained(model_id)
    guide = compile_constraint(info, json_schema=schema).guide(max_tokens=200)
"""

from endstop.guidance.compiled import CompiledConstraint, compile_constraint
from endstop.guidance.guide import Guide
from endstop.guidance.tokenizer_info import TokenizerInfo
from endstop.protocol.errors import BudgetError

__all__ = ["BudgetError", "CompiledConstraint", "Guide", "TokenizerInfo", "compile_constraint"]
