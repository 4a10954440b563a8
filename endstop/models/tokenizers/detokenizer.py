"""Turns token ids into text, at a constant cost for each token."""

import codecs
from collections.abc import Iterable

from endstop.guidance.vocabulary import Vocabulary


class Detokenizer:
    """An incremental detokenizer, which holds back the bytes of a character until the token that completes it."""

    def __init__(self, vocabulary: Vocabulary, skip_special_tokens: bool, starts_text: bool) -> None:
        self._token_bytes = vocabulary.token_bytes
        self._skipped_ids = vocabulary.special_ids if skip_special_tokens else frozenset()
        self._drops_space = starts_text and vocabulary.drops_leading_space
        self._utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")

    def add(self, token_id: int) -> str:
        if token_id in self._skipped_ids:
            return ""
        data = self._token_bytes[token_id]
        if self._drops_space:
            data, self._drops_space = data.removeprefix(b" "), False
        return self._utf8.decode(data)

    def flush(self) -> str:
        """Returns the text that was held back: U+FFFD if the tokens ended inside a character, and otherwise none."""
        return self._utf8.decode(b"", final=True)


def detokenize(vocabulary: Vocabulary, token_ids: Iterable[int], skip_special_tokens: bool = False) -> str:
    detokenizer = Detokenizer(vocabulary, skip_special_tokens, starts_text=True)
    return "".join(map(detokenizer.add, token_ids)) + detokenizer.flush()
