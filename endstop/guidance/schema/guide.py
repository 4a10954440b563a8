"""Guides a JSON document, and sees to it that holding the model to a style does not change its values.

The masks offer any whitespace. A token whose whitespace is not allowed is refused, and the mask narrows to its "twin",
the token for the same text without it. So a model that wants ` -62` gets `-62`, and not its next best digit.
"""

from functools import lru_cache

import numpy as np

from endstop.guidance.matcher import Matcher
from endstop.guidance.parser_state import ParserState
from endstop.guidance.run_on import RunOnDetector
from endstop.guidance.schema import numbers
from endstop.guidance.schema.forced import MAX_FORCED_BYTES, forced_punctuation, forced_text
from endstop.guidance.schema.free_keys import free_key_mask, is_in_free_key
from endstop.guidance.schema.position import NUMBER_BYTES, Expecting, InKey, InNumber, InString, Position
from endstop.guidance.schema.quotes import QuoteMasks, open_quote
from endstop.guidance.schema.state import LAYOUT_TOKENS, JsonState
from endstop.guidance.schema.whitespace import WHITESPACE
from endstop.guidance.spelling import Spelling
from endstop.guidance.tokenizer_info import TokenizerInfo
from endstop.guidance.witness import Refusal, Step, WitnessGuide
from endstop.protocol.bitmask import Bitmask, Mask, pack, set_bits


class JsonGuide(WitnessGuide):
    """A `WitnessGuide` for a schema."""

    _state: JsonState

    def __init__(
        self,
        info: TokenizerInfo,
        budget: float,
        matcher: Matcher,
        state: ParserState,
        witness: Spelling | None,
        keeps_reserve: bool,
        run_on: RunOnDetector | None,
        quotes: QuoteMasks | None,
    ) -> None:
        super().__init__(info, budget, matcher, state, witness, keeps_reserve, run_on)
        self._quotes = quotes
        self._num_blanks_left = self._num_left / 2  # the tokens that may be nothing but whitespace
        self._forced: bytes | None = None  # the forced text, once it has been worked out

    def set_budget(self, num_left: float) -> float:
        self._forced = None
        return super().set_budget(num_left)

    def write_mask(self, words: Bitmask) -> None:
        if self._mask is None and is_in_free_key(self._state.position):
            words[:] = free_key_mask(self._info)
        else:
            super().write_mask(words)

    def allows(self, token_id: int) -> bool:
        return not self._forced_punctuation() and self._quote_mask() is None and super().allows(token_id)

    def forced_tokens(self) -> list[int]:
        if not (text := self._forced_text()):
            return []
        # Left to join the colon to the value, a model that is used to a space there chooses the value's type blindly.
        is_before_choice = self._state.position.style == "compact" and text.endswith(b'":')
        may_be_last = not self._state.position.container.depth or text.endswith((b"]", b"}"))
        if is_before_choice or (may_be_last and (state := self._state.extend(text)) and state.is_final):
            return self._info.encode(text)
        return self._info.settled_tokens(text)

    def _forced_text(self) -> bytes:
        if self._forced is None:
            position = self._state.position
            self._forced = forced_text(position if self._can_afford_layout() else _plain(position))
        return self._forced

    def _can_afford_layout(self) -> bool:
        if self._witness is None:  # the budget is ample
            return True
        shares = self._reserve.shares
        return self._num_left - self.required_tokens >= sum(shares) + LAYOUT_TOKENS * (len(shares) + 1)

    def _forced_punctuation(self) -> bytes:
        """Returns the punctuation that a fixed style writes next."""
        position = self._state.position
        return b"" if position.style == "flexible" else forced_punctuation(position)

    def _quote_mask(self) -> Mask | None:
        quoted = open_quote(self._state.position) if self._quotes else None
        return self._quotes.after(quoted) if self._quotes and quoted is not None else None

    def _candidate_tokens(self) -> Bitmask:
        forced = self._state.position.style != "flexible" and self._forced_punctuation()
        tokens = _tokens_that_finish(self._info, forced) if forced else self._info.content_bits
        if self._quotes and (quotable := self._quote_mask()) is not None:
            return tokens & pack(quotable) & self._info.content_bits
        return tokens

    def _offer(self, token_id: int) -> bool:
        """While the budget is ample and the model has not been overruled, the parser alone decides."""
        if self._witness is None and self._wanted is None and self._num_blanks_left >= 1:
            data = self._info.content[token_id]
            if data and (state := self._state.extend(data)) and self._is_budget_ample(state):
                self._commit(token_id, (state, None))
                return True
        return super()._offer(token_id)

    def _judge(self, token_id: int) -> Step | Refusal:
        if self._num_blanks_left < 1 and self._is_layout(token_id) and not self._is_space_before_number(token_id):
            return Refusal.TOO_LONG
        return super()._judge(token_id)

    def _can_afford(self, token_id: int, state: ParserState, witness: Spelling | None) -> bool:
        """The space before a number is paid for from that number's own share of the reserve."""
        is_part_of_value = self._is_space_before_number(token_id) and self._stuck_depth is None
        return is_part_of_value or super()._can_afford(token_id, state, witness)

    def _is_space_before_number(self, token_id: int) -> bool:
        """Whether the token is a lone space where a number may follow. Denied it, a model may write other digits."""
        position = self._state.position
        return (
            self._info.content[token_id] == b" "
            and position.style == "flexible"
            and position.container.expecting is Expecting.VALUE
            and not (position.scalar or position.space)
            and any(position.after(b"%d" % digit) for digit in range(10))
        )

    def _rest_of_witness(self, data: bytes) -> bytes | None:
        """Whitespace between values keeps to the witness too, which a new search might not find again."""
        if (rest := super()._rest_of_witness(data)) is not None:
            return rest
        position = self._state.position
        if position.style != "flexible" or position.scalar or not self._witness or data[:1] not in WHITESPACE:
            return None
        text = data.lstrip(WHITESPACE)
        return self._witness.text[len(text) :] if self._witness.text.startswith(text) else None

    def _commit(self, token_id: int, step: Step) -> None:
        data, forced, self._forced = self._info.content[token_id], self._forced, None
        if data.isspace() and self._is_layout(token_id):
            self._num_blanks_left -= 1
        # The rest of a forced text is still forced, unless it was cut off or the budget may now change its whitespace.
        if forced and self._witness is None and step[1] is None and len(data) < len(forced) < MAX_FORCED_BYTES:
            self._forced = forced[len(data) :] if forced.startswith(data) else None
        super()._commit(token_id, step)

    def _is_layout(self, token_id: int) -> bool:
        position = self._state.position
        is_text = isinstance(position.scalar, InString | InKey)
        return not is_text and position.style == "flexible" and not self._info.content[token_id].strip(WHITESPACE)

    def _narrow(self, token_id: int, refusal: Refusal) -> None:
        data, mask = self._info.content[token_id], self.mask()
        restyled = _restyled(self._state.position, data)
        if refusal is Refusal.TOO_LONG and self._is_space_before_number(token_id):
            self._mark([self._state.position.container.member_pointer])
        if restyled == b"" and data:
            self._drop_whitespace(data)
        elif restyled and restyled != data and (twins := self._info.speller.openings(restyled)):
            mask[token_id] = False
            self._offer_only(twins[-1])  # the longest
        else:
            if isinstance(number := self._state.position.scalar, InNumber) and refusal is Refusal.INVALID:
                self._overrule_number(number, data)
            super()._narrow(token_id, refusal)
        if not mask.any():
            mask[self._witness_tokens()] = True

    def _offer_only(self, twin_id: int) -> None:
        """Narrows the mask to a refused token's twin, or as if the model had chosen the twin if that is refused too."""
        if isinstance(verdict := self._judge(twin_id), Refusal):
            super()._narrow(twin_id, verdict)
        else:
            self._keep_only(np.arange(self._info.vocab_size) == twin_id)
            self.mask()[twin_id] = True

    def _drop_whitespace(self, data: bytes) -> None:
        """Refuses all bare whitespace here, and keeps to what this whitespace shows of the model's intent."""
        info, position = self._info, self._state.position
        self._keep_only(~info.is_blank)
        if isinstance(position.scalar, InNumber):
            self._end_number()
        elif data == b" " and not position.space and position.container.expecting is Expecting.VALUE:
            # Where a token joins the space to the value's first character, the model would have chosen that token.
            joined = [byte for byte in b'"-[{tfn0123456789' if info.speller.token_for(b" %c" % byte) is not None]
            self._prefer(~np.isin(info.first_bytes, [*joined, *WHITESPACE]))

    def _overrule_number(self, number: InNumber, data: bytes) -> None:
        """Handles a token that a number refuses although the masks offer it, and flags a value that may be changed.

        That includes an integer's point: `5.0` loses nothing, but there is no telling it from `5.7` or `5.1e3`.
        """
        if data[:1] in b".eE" and all(shape.is_integer for shape in number.shapes):
            self._end_number()
        is_cut = data[:1] in NUMBER_BYTES
        if is_cut or all(numbers.needs_exponent(shape, number.text) for shape in number.shapes):
            self._mark([self._state.position.container.member_pointer])

    def _end_number(self) -> None:
        self._prefer(~np.isin(self._info.first_bytes, list(NUMBER_BYTES)))

    def _prefer(self, tokens: Mask) -> None:
        """Narrows the mask to these tokens, if it has any and the open number, should there be one, may end."""
        number = self._state.position.scalar
        may_end = not isinstance(number, InNumber) or any(numbers.is_complete(it, number.text) for it in number.shapes)
        if may_end and (self.mask() & tokens).any():
            self._keep_only(tokens)

    def _keep_only(self, tokens: Mask) -> None:
        self.mask()[~tokens] = False
        self._refusals.append(Refusal.RESPELT)


@lru_cache(maxsize=1 << 8)
def _tokens_that_finish(info: TokenizerInfo, punctuation: bytes) -> Bitmask:
    """Returns the tokens that write as much of the punctuation as one token can, or more.

    A model stops short in `":"` only to write a space next, and without that it may write an empty value.
    """
    speller, words = info.speller, np.zeros(info.num_words, np.int32)
    for text in (punctuation, punctuation.rstrip()):  # a last space may be left to the value's own token
        set_bits(words, speller.openings(text)[-1:])
    set_bits(words, speller.extensions(punctuation))
    set_bits(words, speller.extensions(b" " + punctuation))  # to be exchanged for their twins
    return words


def _plain(position: Position) -> Position:
    """Returns the position under a style that leaves the model no whitespace of its own."""
    return position.in_style("compact") if position.style == "flexible" else position


def _restyled(position: Position, data: bytes) -> bytes | None:
    """Returns the text with only the whitespace that `_plain` has, or None if it is wrong in some other way."""
    position, text = _plain(position), b""
    for byte in (data[index : index + 1] for index in range(len(data))):
        if byte in WHITESPACE and not isinstance(position.scalar, InString | InKey):
            if not position.is_space_due:
                continue
            byte = b" "
        elif position.is_space_due:
            byte = b" " + byte
        if (following := position.after(byte)) is None:
            return None
        position, text = following, text + byte
    return text
