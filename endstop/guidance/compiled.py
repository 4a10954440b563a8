"""The entry point of the library: compiles a constraint for one model's tokenizer, and makes guides from it."""

import copy
import json
import logging
import math
from collections.abc import Callable, Iterable, Sequence
from functools import cache, partial
from itertools import islice
from typing import Any, Self, get_args

from endstop.guidance.arguments.compiled import TranslatedArguments
from endstop.guidance.compiler import CompilerOutput, pattern_start, run_compiler
from endstop.guidance.grammars.extended import ExtendedState
from endstop.guidance.grammars.loading import read_grammar, start_state
from endstop.guidance.guide import Guide
from endstop.guidance.matcher import MatcherPool
from endstop.guidance.parser_state import ParserState
from endstop.guidance.patterns.guide import TableGuide
from endstop.guidance.run_on import MIN_BUDGET, RunOnDetector
from endstop.guidance.schema.free_keys import free_key_mask
from endstop.guidance.schema.guide import JsonGuide
from endstop.guidance.schema.plan import Plan
from endstop.guidance.schema.quotes import QuoteMasks, has_quotes, quoting
from endstop.guidance.schema.state import JsonState
from endstop.guidance.source_text import SourceText
from endstop.guidance.spelling import Spelling
from endstop.guidance.tokenizer_info import TokenizerInfo
from endstop.guidance.witness import WitnessGuide
from endstop.protocol.constraints import Constraint, ConstraintKind, JsonStyle
from endstop.protocol.errors import BudgetError, bad_constraint
from endstop.protocol.reply_format import ArgumentSyntax
from endstop.protocol.validation import quote

logger = logging.getLogger(__name__)


class CompiledConstraint:
    """Makes a guide for each reply under one constraint. Any number of replies and threads may share it."""

    def __init__(self, constraint: Constraint, output: CompilerOutput, info: TokenizerInfo) -> None:
        """Raises `RequestError` if the model's vocabulary cannot spell any valid document."""
        self.info = info
        self._constraint = constraint
        self._output = output
        # These are built at their first use, and shared with the copies that `for_request` makes.
        self._matchers = cache(partial(_load_matchers, output, info))
        self._plan = cache(partial(Plan.load, output.plan))
        self._start: Callable[[], ParserState] = cache(partial(_load_start, constraint, output, info, self._plan))
        self._schema_text = SourceText([constraint.source] if output.plan else [])  # whose descriptions may ask too
        # These differ in those copies.
        self._witness = self._cheapest(output.documents)
        self._table_state = 0
        self._source = SourceText()
        self._prefill_ids: Sequence[int] = ()
        self._quotes: Callable[[], QuoteMasks] | None = None
        self._ends_run_ons = True
        self._translations: dict[object, TranslatedArguments] = {}
        if self.required_tokens is None and not output.is_extended:
            raise bad_constraint("This model's vocabulary has no tokens with which to write a valid reply.")

    @property
    def required_tokens(self) -> int | None:
        """A budget that is enough for a whole document. None only for a grammar in which no sentence was found."""
        if self._output.table:
            return int(self._output.table.distances[self._table_state])
        return self._witness.num_tokens if self._witness else None

    @property
    def is_guaranteed(self) -> bool:
        """Whether every reply with `required_tokens` is sure to be whole. Only some Lark grammars lack that."""
        return not self._output.is_extended

    def guide(self, max_tokens: int | None = None, *, source: str | Sequence[str] = (), prefill: str = "") -> Guide:
        """Returns a guide that closes its document within `max_tokens`. With None, it only keeps the text valid.

        `source` is the text or texts that the model was given, which `x-quote` quotes. `prefill` is the beginning of
        the document, if the prompt ends with it. Raises `BudgetError` if `max_tokens` is less than `required_tokens`.
        """
        bound = self.for_request(SourceText([source] if isinstance(source, str) else source), prefill)
        if max_tokens is None:
            return bound.new_guide(math.inf)
        if max_tokens < (required := bound.required_tokens or 0):
            message = f"max_tokens is {max_tokens}, but a reply for this {self._constraint.kind} needs {required}."
            raise BudgetError(f"{message} Raise max_tokens.", "max_tokens", required)
        return bound.new_guide(max_tokens)

    def for_request(self, source: SourceText, prefill: str = "", ends_run_ons: bool = True) -> Self:
        """Returns a copy for one request's replies. Raises `RequestError` if its text or prefill leaves no document."""
        bound = copy.copy(self)
        bound._source, bound._ends_run_ons = source, ends_run_ons
        if self._constraint.may_quote and has_quotes(self._plan()):
            bound._hold_quotes_to(source)
        if prefill:
            bound._begin_with(prefill)
        return bound

    def new_guide(self, budget: float, keeps_reserve: bool = True) -> Guide:
        """Returns a guide as `guide` does, but accepts a budget that is too small for a whole document.

        Without `keeps_reserve`, no tokens are set aside for later values, which may then get only their placeholders.
        """
        run_on = self.run_on_detector(budget)
        if self._output.table:
            return TableGuide(self._output.table, self.info, budget, self._table_state, run_on)
        matcher = self._matchers().take()
        for token_id in self._prefill_ids:
            matcher.consume(token_id)
        arguments = self.info, budget, matcher, self._start().for_reply(), self._witness, keeps_reserve, run_on
        if self._output.plan:
            return JsonGuide(*arguments, self._quotes() if self._quotes else None)
        return WitnessGuide(*arguments)

    def run_on_detector(self, budget: float) -> RunOnDetector | None:
        """Returns a detector for one reply, if a reply with this budget is to be watched."""
        is_watched = self._ends_run_ons and MIN_BUDGET <= budget < math.inf
        return RunOnDetector((self._source, self._schema_text), self.info.content) if is_watched else None

    def as_arguments(self, syntax: ArgumentSyntax | None, special_tokens: tuple[str, ...]) -> TranslatedArguments:
        """Returns the constraint as that of a tool that takes text, or of one whose arguments are tagged."""
        if (key := (syntax, special_tokens)) not in self._translations:
            info = self.info.with_text_tokens(special_tokens) if syntax else self.info
            takes_text = self._constraint.kind != "schema"
            self._translations[key] = TranslatedArguments(self._start(), takes_text, syntax, info)
        return self._translations[key]

    def warm_up(self) -> None:
        """Builds the matcher and the parser ahead of time, which the first guide would otherwise wait for."""
        if not self._output.table:
            self._matchers()
            self._start()
        if self._output.plan:
            free_key_mask(self.info)
        if self._quotes:
            self._quotes()

    def _hold_quotes_to(self, source: SourceText) -> None:
        shared = self._start()
        assert isinstance(shared, JsonState)
        self._quotes = cache(partial(QuoteMasks, self.info, source))
        if not self._start_from(quoting(self._plan(), source).start(shared.tools.validator)):
            raise bad_constraint("Found no span of the request's text that a required x-quote string could hold.")

    def _begin_with(self, prefill: str) -> None:
        data = prefill.encode()
        self._prefill_ids = list(self.info.speller.tokens(data))
        if table := self._output.table:
            state: int | None = 0
            for token_id in self._prefill_ids:
                state = None if state is None else table.target(state, token_id)
            is_possible, self._table_state = state is not None, state or 0
        else:
            is_possible = self._start_from(self._start().for_reply().after_prefill(data))
        if not is_possible:
            raise bad_constraint(
                f"The reply is prefilled with {quote(prefill)}, but no valid reply for this {self._constraint.kind} "
                "begins that way. A prefill counts as the beginning of the document, so put any lead-in before it."
            )

    def _start_from(self, state: ParserState | None) -> bool:
        """Makes `state` the start of every guide. Returns False if no document can come of it."""
        if state is None:
            return False
        self._translations = {}
        self._start, self._witness = lambda: state, self._cheapest(islice(state.endings(), 1))
        return self._witness is not None or state.may_lack_ending

    def _cheapest(self, texts: Iterable[bytes]) -> Spelling | None:
        spellings = (spelling for text in texts if (spelling := self.info.speller.spell(text)).is_possible)
        return min(spellings, key=lambda spelling: spelling.num_tokens, default=None)


def _load_matchers(output: CompilerOutput, info: TokenizerInfo) -> MatcherPool:
    if output.fallback:
        logger.warning("A schema's masks fall back: %s. Its tokens are still checked.", output.fallback)
    return MatcherPool(info.llguidance_for_json if output.plan else info.llguidance, output.grammar, output.fallback)


def _load_start(
    constraint: Constraint, output: CompilerOutput, info: TokenizerInfo, plan: Callable[[], Plan]
) -> ParserState:
    """Returns the parser state before any text."""
    if output.plan:
        return plan().start()
    if output.is_extended:
        return ExtendedState.start(output.grammar)
    if constraint.kind == "grammar" and (grammar := read_grammar(constraint.source, info.vocabulary)):
        return start_state(grammar)
    return pattern_start(constraint)


def compile_constraint(
    info: TokenizerInfo,
    *,
    json_schema: Any = None,
    regex: str | None = None,
    choice: Sequence[str] | None = None,
    grammar: str | None = None,
    json_style: JsonStyle = "flexible",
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
    constraint = Constraint.of(kind, value, name).in_style(json_style)
    compiled = CompiledConstraint(constraint, run_compiler(constraint, info.vocabulary), info)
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
