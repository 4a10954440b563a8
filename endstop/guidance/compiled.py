"""A constraint once it is compiled, and the guides that are made from it."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Self

import msgpack

from endstop.guidance.compiler import pattern_start
from endstop.guidance.grammar import GrammarPrefix
from endstop.guidance.guide import Guide
from endstop.guidance.lexicon import Lexicon
from endstop.guidance.matcher import Matcher
from endstop.guidance.patterns.guide import TableGuide
from endstop.guidance.patterns.table import TokenTable
from endstop.guidance.prefix import Prefix
from endstop.guidance.schema.plan import Plan
from endstop.guidance.spelling import Speller, Spelling
from endstop.guidance.witness import Step, WitnessGuide
from endstop.messages import Constraint, GenerationRequest

MAX_LIVE_CONSTRAINTS = 512  # whose `Guides` a model replica keeps


@dataclass
class Compiled:
    """A token table, or else a grammar for the masks and some short documents, one of which is the first witness."""

    table: TokenTable | None = None
    grammar: str = ""
    documents: list[bytes] = field(default_factory=list)
    plan: str = ""  # of a schema
    _witnesses: dict[Speller, Spelling | None] = field(default_factory=dict)

    @classmethod
    def load(cls, data: bytes) -> Self:
        fields = msgpack.unpackb(data)
        return cls(TokenTable.load(fields["table"])) if "table" in fields else cls(**fields)

    def witness(self, speller: Speller) -> Spelling | None:
        if speller not in self._witnesses:
            spellings = (spelling for text in self.documents if (spelling := speller.spell(text)).is_possible)
            self._witnesses[speller] = min(spellings, key=lambda spelling: spelling.num_tokens, default=None)
        return self._witnesses[speller]

    def required_tokens(self, speller: Speller) -> int | None:
        """A budget that is enough, if the vocabulary can spell any of the documents."""
        if self.table:
            return int(self.table.distances[0])
        return witness.num_tokens if (witness := self.witness(speller)) else None


class Guides:
    """Makes guides for one constraint and one model. Making this compiles the masks, so do it off the event loop."""

    def __init__(self, constraint: Constraint, compiled: Compiled, lexicon: Lexicon) -> None:
        self.compiled = compiled
        self._lexicon = lexicon
        self._table = compiled.table
        if self._table:
            return
        self._matcher = Matcher(lexicon.tokenizer, compiled.grammar)
        self._witness = compiled.witness(lexicon.speller)
        self._start: Callable[[], Prefix]
        if constraint.kind == "grammar":
            self._start = GrammarPrefix.start(compiled.grammar).fresh
        else:
            prefix = Plan.load(compiled.plan).start() if compiled.plan else pattern_start(constraint)
            self._start = lambda: prefix

    def for_request(self, request: GenerationRequest) -> Guide:
        """Caught up with the request's tokens so far."""
        guide = self.new(request.sampling.max_tokens if request.closes_within_budget else math.inf)
        guide.replay(request.output_ids)
        return guide

    def new(self, budget: float, keeps_room: bool = True) -> Guide:
        if self._table:
            return TableGuide(self._table, self._lexicon, budget)
        return WitnessGuide(
            self._lexicon, budget, self._matcher.fresh(), Step(self._start(), self._witness), keeps_room
        )
