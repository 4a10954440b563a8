"""Keeps a client's text from becoming control tokens, with which it could forge a turn or a tool's result.

Before a conversation is rendered, each marker in it is broken with a secret number. So a marker that is whole in the
prompt is the template's own. The number is taken out again as the prompt is tokenised.
"""

import json
import re
import secrets
from collections.abc import Collection, Iterable
from functools import cached_property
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
            if len(token.content) > 1 and (token.special or (token.content in template and _is_tag(token.content)))
        }
        self._markers = re.compile(_any_of(self._tokens) or "(?!)")
        self._longest = max(map(len, self._tokens), default=0)
        # Digits, which none of a template's filters will change.
        self._break = f"{secrets.randbelow(10**24):024}"
        self._placeholder = f"<{secrets.token_hex(16)}>"

    def found_in(self, text: str) -> list[str]:
        return self._markers.findall(text)

    def escape(self, value: Any, allowed: Collection[str] = ()) -> Any:
        """Returns JSON data with each marker in its strings broken, but for those that are `allowed`."""
        if isinstance(value, str):
            return self._escape_text(value, allowed)
        if isinstance(value, dict):
            return {self.escape(key): self.escape(member, allowed) for key, member in value.items()}
        if not isinstance(value, list | tuple):
            return value
        items = [self.escape(item, allowed) for item in value]
        parts = [item for item in items if isinstance(item, dict) and isinstance(item.get("text"), str)]
        for part in parts[:-1]:
            part["text"] = self._with_safe_end(part["text"])
        return items

    def is_escaped(self, text: str) -> bool:
        return self._break in text

    def unescape(self, text: str) -> str:
        return text.replace(self._break, "")

    def encode(self, text: str, add_special_tokens: bool) -> list[int]:
        """Tokenises a prompt that has broken markers, each as the ordinary text that it was."""
        first, *rest = re.split(f"({self._markers.pattern})", text)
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

    def _with_safe_end(self, part: str) -> str:
        """Breaks the end of a message's part if a marker could begin there, since templates join the parts."""
        text = part.rstrip()
        may_begin = any(text[-length:] in self._beginnings for length in range(1, self._longest))
        return text + self._break + part[len(text) :] if may_begin else part

    @cached_property
    def _beginnings(self) -> set[str]:
        return {marker[:length] for marker in self._tokens for length in range(1, len(marker))}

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


def _is_tag(text: str) -> bool:
    """Tells markers from the runs of white space, and the words, that some tokenizers add."""
    return not text.isspace() and not text.strip().isalnum()


def _any_of(words: Iterable[str]) -> str:
    """Returns a pattern for the longest of the words. It is a trie, since some tokenizers have thousands."""
    branches = [
        re.escape(first) + _any_of(word[1:] for word in group) if first else ""
        for first, group in groupby(sorted(words, reverse=True), lambda word: word[:1])
    ]
    return f"(?:{'|'.join(branches)})" if len(branches) > 1 else "".join(branches)
