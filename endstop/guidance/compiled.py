"""The entry point of the library: compiles a constraint for one model's tokenizer, and makes guides from it."""

import json
import logging
import math
from collections.abc import Callable, Sequence
from typing import Any, get_args

from endstop.guidance.compiler import CompilerOutput, pattern_start, run_compiler
from endstop.guidance.grammar import GrammarState
from endstop.guidance.guide import Guide
from endstop.guidance.matcher import Matcher
from endstop.guidance.parser_state import ParserState
from endstop.guidance.patterns.guide import TableGuide
from endstop.guidance.schema.plan import Plan
from endstop.guidance.tokenizer_info import TokenizerInfo
from endstop.guidance.witness import WitnessGuide
from endstop.protocol.constraints import Constraint, ConstraintKind, JsonStyle
from endstop.protocol.errors import BudgetError, bad_constraint
from endstop.protocol.validation import quote

logger = logging.getLogger(__name__)


class CompiledConstraint:
    """Makes a guide for each reply under one constraint. Any number of replies and threads may share it."""

    def __init__(self, constraint: Constraint, output: CompilerOutput, info: TokenizerInfo) -> None:
        """Raises `RequestError` if the model's vocabulary cannot spell any valid document."""
        self.info = info
        self._constraint = constraint
        self._output = output
        self._start: tuple[Matcher, Callable[[], ParserState]] | None = None
        spellings = (spelling for text in output.documents if (spelling := info.speller.spell(text)).is_possible)
        self._witness = min(spellings, key=lambda spelling: spelling.num_tokens, default=None)
        if self.required_tokens is None and constraint.kind != "grammar":
            raise bad_constraint("This model's vocabulary has no tokens with which to write a valid reply.")

    @property
    def required_tokens(self) -> int | None:
        """A budget that is enough for a whole document. None only for a grammar in which no sentence was found."""
        if self._output.table:
            return int(self._output.table.distances[0])
        return self._witness.num_tokens if self._witness else None

    def guide(self, max_tokens: int | None = None) -> Guide:
        """Returns a guide that closes its document within `max_tokens`. With None, it only keeps the text valid.

        Raises `BudgetError` if `max_tokens` is less than `required_tokens`.
        """
        if max_tokens is None:
            return self.new_guide(math.inf)
        if max_tokens < (required := self.required_tokens or 0):
            message = f"max_tokens is {max_tokens}, but a reply for this {self._constraint.kind} needs {required}."
            raise BudgetError(f"{message} Raise max_tokens.", "max_tokens", required)
        return self.new_guide(max_tokens)

    def new_guide(self, budget: float, keeps_reserve: bool = True) -> Guide:
        """Returns a guide as `guide` does, but accepts a budget that is too small for a whole document.

        Without `keeps_reserve`, no tokens are set aside for later values, which may then get only their placeholders.
        """
        if self._output.table:
            return TableGuide(self._output.table, self.info, budget)
        matcher, new_state = self._load()
        return WitnessGuide(self.info, budget, matcher.fork(), new_state(), self._witness, keeps_reserve)

    def warm_up(self) -> None:
        """Builds the matcher and the parser ahead of time, which the first guide would otherwise wait for."""
        if not self._output.table:
            self._load()

    def _load(self) -> tuple[Matcher, Callable[[], ParserState]]:
        """Returns the matcher at the start of a document, and a factory of start states. Both are built once."""
        if self._start is None:
            output = self._output
            if output.fallback:
                logger.warning("A schema's masks fall back: %s. Its tokens are still checked.", output.fallback)
            self._start = Matcher(self.info.llguidance, output.grammar, output.fallback), self._state_factory()
        return self._start

    def _state_factory(self) -> Callable[[], ParserState]:
        if self._constraint.kind == "grammar":  # a grammar's parser is mutable, so each reply needs its own
            return GrammarState.start(self._output.grammar).fresh
        state = Plan.load(self._output.plan).start() if self._output.plan else pattern_start(self._constraint)
        return lambda: state


def compile_constraint(
    info: TokenizerInfo,
    *,
    json_schema: Any = None,
    regex: str | None = None,
    choice: Sequence[str] | None = None,
    grammar: str | None = None,
    json_style: JsonStyle = "compact",
) -> CompiledConstraint:
    """Compiles one constraint for a model. Raises `RequestError`, with the cause, for one that cannot be kept.

    `json_schema` is a JSON Schema, as data or as text, or a pydantic model. `grammar` is Lark or GBNF.
    """
    arguments: list[tuple[str, ConstraintKind, Any]] = [
        ("json_schema", "schema", json_schema),
        ("regex", "regex", regex),
        ("choice", "choice", choice),
        ("grammar", "grammar", grammar),
    ]
    given = [argument for argument in arguments if argument[2] is not None]
    if len(given) != 1:
        found = " and ".join(name for name, _, _ in given) or "none"
        raise bad_constraint(f"Give one of json_schema, regex, choice and grammar, but the call has {found}.")
    if json_style not in get_args(JsonStyle):
        raise bad_constraint(f"json_style is {quote(json_style)}, but must be one of {quote(get_args(JsonStyle))}.")
    ((name, kind, value),) = given
    if not isinstance(info, TokenizerInfo):
        raise TypeError(f"info is a {type(info).__name__}, but must be a TokenizerInfo. Use its from_pretrained.")
    value = _checked_argument(name, value)
    try:
        json.dumps(value, ensure_ascii=False, allow_nan=False).encode()
    except (TypeError, ValueError) as error:
        raise bad_constraint(f"{name} cannot be written as JSON in UTF-8: {error}.") from None
    constraint = Constraint.of(kind, value, json_style, name)
    compiled = CompiledConstraint(constraint, run_compiler(constraint, info.content), info)
    compiled.warm_up()
    return compiled


def _checked_argument(name: str, value: Any) -> Any:
    """Returns an argument of `compile_constraint` as text or JSON data. Raises `RequestError` if it is malformed."""
    if name == "json_schema":
        try:
            schema = json.loads(value) if isinstance(value, str) else value
        except ValueError as error:
            raise bad_constraint(f"json_schema is not valid JSON: {error}.") from None
        if hasattr(schema, "model_json_schema"):
            return schema.model_json_schema()
        if not isinstance(schema, dict | bool):
            raise bad_constraint(f"json_schema is {quote(value)}, but must be a JSON Schema or a pydantic model.")
        return schema
    if name == "choice":
        if not (isinstance(value, list | tuple) and value and all(isinstance(each, str) for each in value)):
            raise bad_constraint(f"choice is {quote(value)}, but must be a list of one or more strings.")
    elif not isinstance(value, str):
        raise bad_constraint(f"{name} is {quote(value)}, but must be a string.")
    return value
