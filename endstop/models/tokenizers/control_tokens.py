"""Keeps a client's text from becoming control tokens, with which it could forge a turn or a tool's result.

Before a conversation is rendered, each marker in it is broken with a secret number. So a marker that is whole in the
prompt is the template's own. The number is taken out again as the prompt is tokenised.
"""

import json
import re
import secrets
from collections.abc import Callable, Collection, Iterable
from functools import cache, cached_property
from itertools import groupby
from typing import Any

from tokenizers import AddedToken, Tokenizer


class ControlTokens:
    """A tokenizer's special tokens, and those of its other added tokens that a chat template writes."""

    def __init__(self, tokenizer: Tokenizer, template: str) -> None:
        self._tokenizer = tokenizer
        self._tokens = {
            token.content: (token_id, token)
            for token_id, token in tokenizer.get_added_tokens_decoder().items()
            if len(token.content) > 1 and (token.special or (token.content in template and _is_marker(token.content)))
        }
        self._markers = _finder(tuple(self._tokens))
        # The `<` or `[` of each marker.
        self._first_signs = {sign[0] for marker in self._tokens if (sign := re.search(r"[^\w\s]", marker))}
        # Digits, which none of a template's filters will change.
        self._break = f"{secrets.randbelow(10**12):012}"
        self._placeholder = f"<{secrets.token_hex(16)}>"

    def found_in(self, text: str) -> list[str]:
        return self._markers.findall(text)

    def escape(self, value: Any, allowed: Collection[str] = ()) -> Any:
        """Returns JSON data with each marker in its strings broken, but for those that are `allowed`."""
        return _map_strings(value, lambda text: self._escape_text(text, allowed))

    def escape_beginnings(self, value: Any, allowed: Collection[str] = ()) -> Any:
        """Breaks JSON data wherever a marker could begin, so that no cutting or joining of its strings can make one."""
        kept = _finder(tuple(allowed))

        def broken(text: str) -> str:
            pieces = kept.split(text)
            for sign in self._first_signs:
                pieces[::2] = [piece.replace(sign, sign + self._break) for piece in pieces[::2]]
            return "".join(pieces)

        return _map_strings(value, broken)

    def is_escaped(self, text: str) -> bool:
        return self._break in text

    def unescape(self, text: str) -> str:
        return text.replace(self._break, "")

    def encode(self, text: str, add_special_tokens: bool) -> list[int]:
        """Tokenises a prompt that has broken markers, each as the ordinary text that it was."""
        first, *rest = self._markers.split(text)
        texts, own_ids = [first], []
        for marker, following in zip(rest[::2], rest[1::2], strict=True):
            token_id, token = self._tokens[marker]
            own_ids.append(token_id)
            if token.lstrip:
                texts[-1] = texts[-1].rstrip()
            texts.append(following.lstrip() if token.rstrip else following)
        plain, own, token_ids = self._plain_tokenizer, iter(own_ids), list[int]()
        encoding = plain.encode(self.unescape(self._placeholder.join(texts)), add_special_tokens=add_special_tokens)
        placeholder_id = plain.token_to_id(self._placeholder)
        for token_id, piece, is_added in zip(encoding.ids, encoding.tokens, encoding.special_tokens_mask, strict=True):
            if token_id == placeholder_id:
                token_ids.append(next(own))
            elif piece in self._tokens and not is_added:  # the vocabulary has it as an ordinary piece too
                token_ids += (each.id for character in piece for each in plain.model.tokenize(character))
            else:
                token_ids.append(token_id)
        return token_ids

    def _escape_text(self, text: str, allowed: Collection[str]) -> str:
        def broken(match: re.Match[str]) -> str:
            marker = match[0]
            return marker if marker in allowed else marker[0] + self._break + self._escape_text(marker[1:], ())

        return self._markers.sub(broken, text)

    @cached_property
    def _plain_tokenizer(self) -> Tokenizer:
        """A copy that knows no control token, and has one placeholder token to stand for them all."""
        description = json.loads(self._tokenizer.to_str())
        for token in description["added_tokens"]:
            token["special"] = token["content"] in self._tokens
        plain = Tokenizer.from_str(json.dumps(description | {"truncation": None, "padding": None}))
        plain.encode_special_tokens = True
        plain.add_tokens([AddedToken(self._placeholder, normalized=False)])
        return plain


def _map_strings(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, str):
        return change(value)
    if isinstance(value, dict):
        return {_map_strings(key, change): _map_strings(member, change) for key, member in value.items()}
    return [_map_strings(item, change) for item in value] if isinstance(value, list | tuple) else value


def _is_marker(text: str) -> bool:
    """Tells markers from the runs of white space, and the words, that some tokenizers add."""
    return not text.isspace() and not text.strip().isalnum()


@cache
def _finder(words: tuple[str, ...]) -> re.Pattern[str]:
    """Returns a pattern whose one group is any of the words. With no words, it matches nothing."""
    return re.compile(f"({_any_of(words) or '(?!)'})")


def _any_of(words: Iterable[str]) -> str:
    """Returns a pattern for the longest of the words. It is a trie, since some tokenizers have thousands."""
    branches = [
        re.escape(first) + _any_of(word[1:] for word in group) if first else ""
        for first, group in groupby(sorted(words, reverse=True), lambda word: word[:1])
    ]
    return f"(?:{'|'.join(branches)})" if len(branches) > 1 else "".join(branches)
