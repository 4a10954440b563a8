"""Turns one choice's tokens into the text that the client gets."""

import time
from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing
from dataclasses import replace

from endstop import metrics
from endstop.messages import CallDelta, ChoiceRequest, TextChunk, TextLogprob, TokenChunk, TokenLogprob
from endstop.text.detokenizer import Detokenizer
from endstop.text.reply_parser import Parts, ReplyParser
from endstop.text.stops import StopMatcher
from endstop.text.vocabulary import Vocabulary


async def postprocess(
    choice: ChoiceRequest, vocabulary: Vocabulary, chunks: AsyncGenerator[TokenChunk, None]
) -> AsyncGenerator[TextChunk, None]:
    """Closes `chunks` at a stop string, which stops the engine."""
    decoder, seconds = ChoiceDecoder(choice, vocabulary), 0.0
    async with aclosing(chunks):
        async for chunk in chunks:
            start = time.perf_counter()
            text = decoder.decode(chunk)
            seconds += time.perf_counter() - start
            if text.finish_reason:
                break
            yield text
        else:
            return
    metrics.STAGE_TIME.labels("postprocess").observe(seconds)
    yield text


class ChoiceDecoder:
    """What it has released depends only on the tokens so far. So a resumed choice replays them, and goes on."""

    def __init__(self, choice: ChoiceRequest, vocabulary: Vocabulary) -> None:
        self._request, self._options = choice.generation, choice.text
        self._vocabulary = vocabulary
        outline = choice.generation.outline
        kept = outline.special_tokens if outline else ()
        self._detokenizer = Detokenizer(vocabulary, choice.text.skip_special_tokens, choice.text.starts_text, kept)
        hidden = [text for text in kept if choice.text.skip_special_tokens and vocabulary.special_ids_of((text,))]
        self._parser = ReplyParser(outline, choice.generation.constraint is not None, hidden) if outline else None
        self._stops = StopMatcher(choice.text.stop, choice.text.include_stop)
        self._num_tokens = 0
        self._is_content = False  # of the last token
        self._offset = len(choice.text.echo or "")
        for token_id in choice.generation.output_ids:
            self._add(token_id)

    def decode(self, chunk: TokenChunk) -> TextChunk:
        pieces: list[Parts] = []
        logprobs: list[TextLogprob] = []
        if self._num_tokens == 0 and self._options.echo is not None:
            pieces.append(Parts(content=self._options.echo))
            if self._request.sampling.prompt_logprobs is not None:
                logprobs += self._spell_prompt(self._options.echo, chunk.prompt_logprobs)

        count = num_reasoning_tokens = 0
        while count < len(chunk.token_ids) and not self._stops.has_stopped:
            num_reasoning_tokens += bool(self._parser and self._parser.is_thinking)
            offset, self._is_content = self._offset, False
            pieces.append(self._add(chunk.token_ids[count]))
            if chunk.logprobs:
                logprobs.append(replace(self._spell(chunk.logprobs[count], offset), is_content=self._is_content))
            count += 1

        finish_reason = "stop" if self._stops.has_stopped else chunk.finish_reason
        if finish_reason and self._parser and not self._stops.has_stopped:
            pieces.append(self._parser.flush())
            pieces[-1].content = self._stops.add(pieces[-1].content, may_stop=False)
        if finish_reason:
            pieces.append(Parts(content=self._stops.flush()))  # but not the bytes of a character that was cut in two
        return TextChunk(
            text="".join(piece.content for piece in pieces),
            token_ids=chunk.token_ids[:count],
            logprobs=tuple(logprobs),
            num_cached_tokens=chunk.num_cached_tokens,
            finish_reason=finish_reason,
            closed_at=chunk.closed_at,
            reasoning="".join(piece.reasoning for piece in pieces),
            num_reasoning_tokens=num_reasoning_tokens,
            calls=CallDelta.join(delta for piece in pieces for delta in piece.calls),
        )

    def _add(self, token_id: int) -> Parts:
        """Stop strings count only in the content."""
        sampling = self._request.sampling
        self._num_tokens += 1
        if token_id in sampling.stop_token_ids and not self._options.include_stop:
            return Parts()
        piece = self._detokenizer.add(token_id)
        self._offset += len(piece)
        parts = self._parser.add(piece) if self._parser else Parts(content=piece)
        self._is_content = self._parser is None or bool(parts.content) or self._parser.holds_content
        parts.content = self._stops.add(parts.content, may_stop=self._num_tokens > sampling.min_tokens)
        if parts.calls and not self._stops.has_stopped:  # the content is over, and comes before them
            parts.content += self._stops.flush()
        return Parts(content=parts.content) if self._stops.has_stopped else parts

    def _spell(self, entry: TokenLogprob, offset: int) -> TextLogprob:
        spelling = self._vocabulary.token_bytes
        top = tuple((spelling[token_id], logprob) for token_id, logprob in entry.top)
        return TextLogprob(spelling[entry.token_id], entry.logprob, top, offset)

    def _spell_prompt(self, text: str, entries: tuple[TokenLogprob, ...]) -> Iterator[TextLogprob]:
        detokenizer = Detokenizer(self._vocabulary, skip_special_tokens=False, starts_text=False)
        offset = 0
        for token_id, entry in zip(self._request.prompt_ids, (None, *entries), strict=True):
            yield (
                self._spell(entry, offset)
                if entry
                else TextLogprob(self._vocabulary.token_bytes[token_id], None, (), 0)
            )
            # The tokenizer may have added a BOS or a leading space that the client's text does not have.
            piece = detokenizer.add(token_id)
            offset += next(len(part) for part in (piece, piece.removeprefix(" "), "") if text.startswith(part, offset))
