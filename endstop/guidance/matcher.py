"""Wraps llguidance's matcher, which gives a guide its masks and its forced tokens."""

import copy
import logging
import re
from typing import Self

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from endstop.protocol.bitmask import Bitmask, num_words

logger = logging.getLogger(__name__)

# llguidance's defaults stop at some 500 optional properties, or 2,000 alternatives.
_LIMITS = LLParserLimits(
    max_items_in_row=100_000,  # default 2,000: the rules that one position may be in at once
    step_max_items=2_000_000,  # default 50,000: the parser's work for one mask, some 20,000 to the millisecond
    step_lexer_fuel=2_000_000,  # default 200,000: the lexer's work for one mask, some 14,000 to the millisecond
    verbose_errors=False,
)
# A lexer grows with its replies, and so does the time that it takes to copy.
_MAX_REUSED_REPLIES = 4
_MAX_REUSED_TOKENS = 1024
_LIMIT_MESSAGE = re.compile(r"Current row has \d+ items; max is \d+|[Tt]oo many (?:items|states|expressions)")


def grammar_error(grammar: str) -> str | None:
    """Returns llguidance's reason for refusing a grammar, or None if it compiles."""
    is_error, messages = LLMatcher.validate_grammar_with_warnings(grammar, limits=_LIMITS)
    return messages[0] if is_error else None


def lark_grammar(source: str) -> str:
    return LLMatcher.grammar_from_lark(source)


def regex_grammar(pattern: str) -> str:
    return LLMatcher.grammar_from_regex(pattern)


def new_matcher(tokenizer: LLTokenizer, grammar: str) -> LLMatcher:
    return LLMatcher(tokenizer, grammar, log_level=0, limits=_LIMITS)


def failure_cause(matcher: LLMatcher) -> str:
    """Says why a matcher has failed. llguidance's own message is not used whole, since it may quote the reply."""
    if limit := _LIMIT_MESSAGE.search(matcher.get_error()):
        return f"llguidance passed a limit ({limit[0].lower()})"
    return "llguidance could not follow the text"


class MatcherPool:
    """Gives out the matchers for one grammar. Any number of threads may share it.

    llguidance builds its lexer as it goes, which is a large part of what a first reply's masks cost. So the first
    few replies hand their matchers back, and later ones start from a copy of what those have built.
    """

    def __init__(self, tokenizer: LLTokenizer, grammar: str, fallback: str | None = None) -> None:
        self.fallback = fallback
        self.vocab_size = tokenizer.vocab_size  # with the end token that was added for llguidance
        self._best = new_matcher(tokenizer, grammar), 0  # and the number of replies that it has been through

    def take(self) -> "Matcher":
        matcher, num_replies = self._best
        return Matcher(self, matcher.deep_copy(), num_replies + 1)

    def give_back(self, matcher: LLMatcher, num_replies: int) -> None:
        if self._best[1] < num_replies <= _MAX_REUSED_REPLIES and not matcher.is_error() and matcher.reset():
            self._best = matcher, num_replies


class Matcher:
    """Computes the masks for one reply. They need not be exact, since the guide checks each token after sampling.

    So if llguidance fails, the reply goes on with a mask of every token. That is logged, and shows in `fallback`.
    """

    def __init__(self, pool: MatcherPool, matcher: LLMatcher, num_replies: int) -> None:
        self.fallback = pool.fallback
        self._pool, self._matcher, self._num_replies = pool, matcher, num_replies
        self._num_tokens = 0
        self._is_failure_logged = False
        self._allocate()

    def __del__(self) -> None:
        if 0 < self._num_tokens <= _MAX_REUSED_TOKENS:
            self._pool.give_back(self._matcher, self._num_replies)

    def _allocate(self) -> None:
        words = np.zeros(num_words(self._pool.vocab_size), np.int32)
        self._buffer = words.ctypes.data, words.nbytes
        self._is_open: bool | None = None  # whether more may follow; None while the buffer lacks this position's mask
        self._words = words[: num_words(self._pool.vocab_size - 1)]  # a view, which keeps the buffer alive

    def fork(self) -> Self:
        """Returns an independent matcher at the same position, without compiling the grammar again."""
        other = copy.copy(self)
        other._matcher = self._matcher.deep_copy()
        other._allocate()
        return other

    def write_mask(self, words: Bitmask, among: Bitmask) -> bool:
        """Writes which of the tokens in `among` may come next. Returns False if the result may be empty."""
        if self._is_open is None:
            self._matcher.unsafe_compute_mask_ptr(*self._buffer)  # `compute_bitmask` takes 7 µs more, to make bytes
            self._is_open = not self._matcher.is_stopped()
        np.bitwise_and(self._words, among, words)
        if self._is_open:
            return True
        if self._has_failed():
            words[:] = among
        return False

    def allows(self, token_id: int) -> bool:
        # Where bytes are forced, the mask has fewer tokens than the grammar would take.
        return not self.forced_bytes() and self._matcher.validate_tokens([token_id]) == 1

    def forced_bytes(self) -> bytes:
        return b"" if self._has_failed() else self._matcher.compute_ff_bytes()

    def forced_tokens(self) -> list[int]:
        return [] if self._has_failed() else self._matcher.compute_ff_tokens()

    def consume(self, token_id: int) -> None:
        self._num_tokens += 1
        self._is_open = None
        self._matcher.consume_token(token_id)

    def _has_failed(self) -> bool:
        if not self._matcher.is_error():
            return False
        if not self._is_failure_logged:
            self.fallback, self._is_failure_logged = failure_cause(self._matcher), True
            logger.warning("A reply goes on without masks: %s. Its tokens are still checked.", self.fallback)
        return True
