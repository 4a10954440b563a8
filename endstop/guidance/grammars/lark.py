"""Reads Lark, with enough of llguidance's extensions to it to tell that a grammar uses them."""

import ast
import json
import re
from typing import NamedTuple

from endstop.guidance.grammars.reader import Reader
from endstop.guidance.grammars.rules import Grammar
from endstop.guidance.patterns import terms
from endstop.guidance.patterns.dialects import with_unicode_words
from endstop.guidance.patterns.syntax import parse
from endstop.guidance.patterns.terms import Term

_NAME = r"[A-Za-z_](?:\w|-(?!>))*+"
_LITERAL = r'"(?:[^"\\\n]|\\.)*"'
_REGEX = r"/((?:[^/\\]|\\.)+)/([imslux]*)"
_PARAMETER = r"::(?:\w+\([^)]*\)|\w+)"
_COMMENT = r"(?://|#)[^\n]*"
_RUST_CLASS_OPERATOR = re.compile(r"(?<!\\)\[(?:[^\]\\]|\\.|\](?=&&|--|~~))*?(?:&&|--|~~|\[:\w+:\])")
_SOME_TEXT = terms.ANY_CHARACTER  # in the place of an extension, which is all that finding dead rules needs

_DECIMAL, _EXPONENT = r"(?:[0-9]+\.[0-9]*|\.[0-9]+)", "[eE][+-]?[0-9]+"
_FLOAT = f"(?:[0-9]+{_EXPONENT}|{_DECIMAL}(?:{_EXPONENT})?)"
_COMMON = {  # what `%import common` offers
    "DIGIT": "[0-9]",
    "HEXDIGIT": "[0-9a-fA-F]",
    "INT": "[0-9]+",
    "SIGNED_INT": "[+-]?[0-9]+",
    "DECIMAL": _DECIMAL,
    "FLOAT": _FLOAT,
    "SIGNED_FLOAT": f"[+-]?{_FLOAT}",
    "NUMBER": f"{_FLOAT}|[0-9]+",
    "SIGNED_NUMBER": f"[+-]?(?:{_FLOAT}|[0-9]+)",
    "ESCAPED_STRING": r'"(?:[^"\\\n]|\\.)*"',
    "LCASE_LETTER": "[a-z]",
    "UCASE_LETTER": "[A-Z]",
    "LETTER": "[A-Za-z]",
    "WORD": "[A-Za-z]+",
    "CNAME": "[A-Za-z_][A-Za-z0-9_]*",
    "WS_INLINE": r"[ \t]+",
    "WS": r"[ \t\f\r\n]+",
    "CR": r"\r",
    "LF": r"\n",
    "NEWLINE": r"(?:\r?\n)+",
}


class LarkGrammar(NamedTuple):
    grammar: Grammar
    is_plain: bool  # if not, `grammar` is only a sketch, and llguidance has to parse the replies


def read_lark(source: str) -> LarkGrammar:
    """Raises `ValueError`, with the line, for a mistake or for syntax that only llguidance knows."""
    return _LarkReader(source).read()


def for_llguidance(source: str) -> str:
    """Rewrites what Lark takes and llguidance does not: `?rule` and `!rule`, which only shape a tree, and `~2..4`."""
    source = re.sub(r"^([ \t]*)[?!]+(?=\w+\s*:)", r"\1", source, flags=re.M)
    pieces = rf"(?P<count>~\s*\d+)\.\.|{_LITERAL}|{_COMMENT}|{_REGEX}"
    return re.sub(pieces, lambda match: f"{match['count']} .. " if match["count"] else match[0], source)


class _LarkReader(Reader):
    def __init__(self, source: str) -> None:
        super().__init__(source, rf"(?:[ \t\r]|{_COMMENT}|\\\r?\n)*")
        self._grammar = Grammar("start")
        self._is_plain = True

    def read(self) -> LarkGrammar:
        while not self._take(r"\Z"):
            if not self._take(r"\n"):
                self._statement()
                self._expect(r"\n|\Z", "the end of the line")
        return LarkGrammar(self._grammar, self._is_plain)

    def _statement(self) -> None:
        if match := self._take(r"%import\s+common\s*(?:\.(\w+)(?:[ \t]*->[ \t]*(\w+))?|\(([^)]*)\))"):
            for name in [match[1]] if match[1] else re.findall(r"\w+", match[3]):
                self._grammar.define(
                    match[2] or name, parse(_COMMON[name]).term if name in _COMMON else self._extension()
                )
        elif self._take("%ignore"):  # which makes sense only with a lexer
            self._alternatives()
            self._extension()
        elif self._take("%llguidance"):
            self._json_block()
        else:
            head = self._expect(rf"[?!]*({_NAME})(::_|\[[^\n]*?\])?(?:\.-?\d+)?[ \t]*:", "a rule's name and a colon")
            if self._grammar.reference(head[1]) in self._grammar.rules:
                self._fail(f"{head[1]} is defined twice")
            if head[2]:
                self._extension()
            self._grammar.define(head[1], self._alternatives())

    def _alternatives(self) -> Term:
        options = [self._sequence()]
        while self._take(rf"(?:\s|(?>{_COMMENT}))*+\|"):
            options.append(self._sequence())
        return terms.either(options)

    def _sequence(self) -> Term:
        sequence = super()._sequence()
        self._take(rf"->\s*{_NAME}")
        if self._take(r"%if[^|\n]*"):
            self._extension()
        return sequence

    def _atom(self) -> Term | None:
        if match := self._take(rf"({_LITERAL})\s*\.\.\s*({_LITERAL})"):
            return self._regex(f"[{re.escape(self._text(match[1]))}-{re.escape(self._text(match[2]))}]", "")
        if match := self._take(rf"({_LITERAL})(i\b)?"):
            text = self._text(match[1])
            return self._regex(re.escape(text), "i") if match[2] else terms.word(text)
        if match := self._take(_REGEX):
            return self._extension() if _RUST_CLASS_OPERATOR.search(match[1]) else self._regex(match[1], match[2])
        if match := self._take(r"[(\[]"):
            self._take(r"\s*")
            group = self._alternatives()
            self._expect(*((r"\s*\)", "a closing )") if match[0] == "(" else (r"\s*\]", "a closing ]")))
            return group if match[0] == "(" else terms.repeat(group, 0, 1)
        if match := self._take(rf"({_NAME})({_PARAMETER})?"):
            return self._grammar.reference(match[1])
        if self._take(r"%(?:json|regex)\b"):
            return self._json_block()
        return self._extension() if self._take(r"[&~]|<[^>\s]*>") else None

    def _text(self, literal: str) -> str:
        try:
            text = json.loads(literal, strict=False)
        except ValueError:  # Lark has Python's escapes too
            if not re.fullmatch(r"(?:[^\\]|\\[\\\"'nrtf]|\\(?:x|u\w\w|U\w{6})[0-9a-fA-F]{2})*", literal):
                self._fail(f"{literal} has an unknown escape")
            text = ast.literal_eval(literal)
        return str(text).encode().decode()  # which refuses a lone surrogate

    def _regex(self, source: str, flags: str) -> Term:
        flags = flags.replace("l", "")
        try:
            pattern = parse((f"(?{flags})" if flags else "") + with_unicode_words(source))
        except ValueError:  # Rust's syntax may have it
            return self._extension()
        return pattern.term if pattern.is_exact else self._extension()

    def _json_block(self) -> Term:
        self._take(r"\s*")
        _, self._offset = json.JSONDecoder().raw_decode(self._source, self._offset)
        return self._extension()

    def _extension(self) -> Term:
        self._is_plain = False
        return _SOME_TEXT
