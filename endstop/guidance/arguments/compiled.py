"""Fits a tool's compiled constraint to the way in which a model writes arguments."""

import math
from itertools import islice

from endstop.guidance.arguments.guide import TranslatingGuide, Translation
from endstop.guidance.arguments.tagged import TaggedState
from endstop.guidance.arguments.text_input import TextInputState
from endstop.guidance.parser_state import ParserState
from endstop.guidance.run_on import RunOnDetector
from endstop.guidance.tokenizer_info import TokenizerInfo
from endstop.protocol.reply_format import ArgumentSyntax


class TranslatedArguments:
    """Makes guides for one tool's arguments, where they are tagged or the tool takes text."""

    def __init__(
        self, start: ParserState, takes_text: bool, syntax: ArgumentSyntax | None, info: TokenizerInfo
    ) -> None:
        """`start` is the parser of the tool's constraint. In `info`, the format's special tokens count as text."""
        json = TextInputState(start) if takes_text else start
        state = TaggedState.start(syntax, json) if syntax else json
        assert state is None or isinstance(state, Translation)
        self._info, self._start = info, state
        endings = islice(state.for_reply().endings(), 1) if state else ()
        self._witness = next((each for each in map(info.speller.spell, endings) if each.is_possible), None)
        # For tagged arguments, this is for a call that has some. One with none has syntax of its own.
        self.required_tokens = self._witness.num_tokens if self._witness else math.inf
        self.may_be_empty = bool(syntax and (empty := json.extend(b"{}")) and empty.is_ending(b""))

    def new_guide(self, budget: float, run_on: RunOnDetector | None) -> TranslatingGuide:
        assert self._start
        return TranslatingGuide(self._info, budget, self._start.for_reply(), self._witness, run_on)
