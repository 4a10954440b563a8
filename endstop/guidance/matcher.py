"""llguidance, as the source of masks and forced tokens."""

import copy
from typing import Self

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from endstop.guidance.guide import Mask

_LIMITS = LLParserLimits(verbose_errors=False)


def grammar_error(grammar: str) -> str | None:
    is_error, messages = LLMatcher.validate_grammar_with_warnings(grammar, limits=_LIMITS)
    return messages[0] if is_error else None


def regex_grammar(pattern: str) -> str:
    return LLMatcher.grammar_from_regex(pattern)


def new_matcher(tokenizer: LLTokenizer, grammar: str) -> LLMatcher:
    return LLMatcher(tokenizer, grammar, log_level=0, limits=_LIMITS)


class Matcher:
    """Only advises: each token is checked after it is sampled. So once llguidance gives up, it allows everything."""

    def __init__(self, tokenizer: LLTokenizer, grammar: str) -> None:
        self._matcher = new_matcher(tokenizer, grammar)
        self._size = tokenizer.vocab_size - 1

    def fresh(self) -> Self:
        """Another at the same position, without compiling the grammar again."""
        other = copy.copy(self)
        other._matcher = self._matcher.deep_copy()
        return other

    def mask(self) -> Mask:
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        if self._matcher.is_error():
            return np.ones(self._size, np.bool_)
        return np.unpackbits(bits, count=self._size, bitorder="little").view(np.bool_)

    def allows(self, token_id: int) -> bool:
        # Where bytes are forced, the mask has fewer tokens than the grammar would take.
        return not self.forced_bytes() and self._matcher.validate_tokens([token_id]) == 1

    def forced_bytes(self) -> bytes:
        return b"" if self._matcher.is_error() else self._matcher.compute_ff_bytes()

    def forced_tokens(self) -> list[int]:
        return [] if self._matcher.is_error() else self._matcher.compute_ff_tokens()

    def consume(self, token_id: int) -> None:
        self._matcher.consume_token(token_id)
