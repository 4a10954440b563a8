"""The reply that /v1/completions gives."""

from collections.abc import Iterator

from pydantic import BaseModel

from endstop.api.choices.reply import Choice, ChoicesReply, ChoicesWriter
from endstop.api.completions.request import CompletionRequest
from endstop.api.writer import LEAST_LOGPROB, token_text
from endstop.protocol.messages import TextChunk, TextLogprob


class CompletionLogprobs(BaseModel):
    tokens: list[str]
    token_logprobs: list[float | None]
    top_logprobs: list[dict[str, float] | None]
    text_offset: list[int]


class CompletionChoice(Choice):
    text: str
    logprobs: CompletionLogprobs | None = None


class CompletionReply(ChoicesReply):
    choices: list[CompletionChoice]


class CompletionWriter(ChoicesWriter[CompletionRequest]):
    id_prefix = "cmpl-"
    reply_object = event_object = "text_completion"

    def _choice(self, index: int, chunk: TextChunk) -> Choice:
        return CompletionChoice(
            index=index,
            text=chunk.text,
            token_ids=self._token_ids(chunk),
            logprobs=None if self._body.logprobs is None else _logprobs(chunk.logprobs),
            finish_reason=chunk.finish_reason,
            **self._closing_fields(index, chunk),
        )

    def _deltas(self, index: int, chunk: TextChunk, is_first: bool) -> Iterator[Choice]:
        if self._has_content(chunk) or chunk.finish_reason:
            yield self._choice(index, chunk)


def _logprobs(entries: tuple[TextLogprob, ...]) -> CompletionLogprobs:
    def alternatives(entry: TextLogprob, own_logprob: float) -> dict[str, float]:
        top: dict[str, float] = {}
        for token, logprob in (*entry.top, (entry.token, own_logprob)):  # this API lists the chosen token too
            top.setdefault(token_text(token), max(logprob, LEAST_LOGPROB))
        return top

    return CompletionLogprobs(
        tokens=[token_text(entry.token) for entry in entries],
        token_logprobs=[None if entry.logprob is None else max(entry.logprob, LEAST_LOGPROB) for entry in entries],
        top_logprobs=[None if entry.logprob is None else alternatives(entry, entry.logprob) for entry in entries],
        text_offset=[entry.text_offset for entry in entries],
    )
