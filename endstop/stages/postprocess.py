"""The postprocess stage: it turns one choice's tokens into the text that the client gets."""

import codecs
import time
from collections import defaultdict
from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing
from dataclasses import replace

from endstop import metrics
from endstop.engines.prediction import PredictionCursor
from endstop.guidance.vocabulary import Vocabulary
from endstop.models.tokenizers.detokenizer import Detokenizer
from endstop.protocol.messages import (
    CallDelta,
    ChoiceRequest,
    ReplyPart,
    Segment,
    TextChunk,
    TextLogprob,
    TokenChunk,
    TokenLogprob,
)
from endstop.stages.stops import StopMatcher

_new_utf8_decoder = codecs.getincrementaldecoder("utf-8")


async def postprocess(
    choice: ChoiceRequest, vocabulary: Vocabulary, chunks: AsyncGenerator[TokenChunk, None]
) -> AsyncGenerator[TextChunk, None]:
    """Yields the text of each chunk. At a stop string it closes `chunks`, which stops the engine."""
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
    """Decodes one choice's chunks, and applies its stop strings.

    It parses nothing. If the reply has thinking or calls, the guide's segments say which part each byte is in.
    What it has released depends only on the tokens so far, so a resumed choice replays them and goes on.
    """

    def __init__(self, choice: ChoiceRequest, vocabulary: Vocabulary) -> None:
        self._request, self._options = choice.generation, choice.text
        self._vocabulary = vocabulary
        self._stops = StopMatcher(choice.text.stop, choice.text.include_stop)
        self._utf8: dict[ReplyPart, codecs.IncrementalDecoder] = defaultdict(lambda: _new_utf8_decoder("replace"))
        self._drops_space = choice.text.starts_text and vocabulary.drops_leading_space
        self._is_first_chunk = True
        self._num_tokens = self._num_calls = 0
        self._offset = len(choice.text.echo or "")
        self._prediction = PredictionCursor(self._request.prediction_ids) if self._request.prediction_ids else None
        if self._prediction:
            self._prediction.advance(self._request.output_ids)
        # The text since the last chunk.
        self._content = self._reasoning = ""
        self._calls: list[CallDelta] = []
        self._held_call: list[CallDelta] = []

    def decode(self, chunk: TokenChunk) -> TextChunk:
        segments: dict[int, list[Segment]] = defaultdict(list)
        for segment in chunk.segments:
            segments[segment.position].append(segment)
        logprobs = self._begin(chunk, segments) if self._is_first_chunk else []

        count, num_reasoning_tokens = self._add_plain_tokens(chunk), 0
        while count < len(chunk.token_ids) and not self._stops.has_stopped:
            offset = self._offset
            parts = self._add_token(chunk.token_ids[count], segments[self._num_tokens])
            num_reasoning_tokens += "reasoning" in parts
            if chunk.logprobs:
                logprobs.append(replace(self._spell(chunk.logprobs[count], offset), is_content="content" in parts))
            count += 1
        self._add_segments(segments[self._num_tokens])  # text that the guide had held back when the budget ended
        if self._prediction:
            self._prediction.advance(chunk.token_ids[:count])

        finish_reason = "stop" if self._stops.has_stopped else chunk.finish_reason
        if finish_reason:
            self._content += self._stops.flush()  # but not the bytes of a character that was cut in two
        text = TextChunk(
            text=self._content,
            token_ids=chunk.token_ids[:count],
            logprobs=tuple(logprobs),
            num_cached_tokens=chunk.num_cached_tokens,
            finish_reason=finish_reason,
            closed_at=chunk.closed_at,
            reasoning=self._reasoning,
            num_reasoning_tokens=num_reasoning_tokens,
            calls=CallDelta.join(self._calls),
            stop_string=self._stops.stop_string,
            num_accepted_prediction_tokens=self._prediction.num_accepted_tokens if self._prediction else 0,
        )
        self._content, self._reasoning, self._calls = "", "", []
        return text

    def _begin(self, chunk: TokenChunk, segments: dict[int, list[Segment]]) -> list[TextLogprob]:
        """Replays the tokens that were delivered before a resume, or else echoes the prompt. Returns its logprobs."""
        self._is_first_chunk = False
        for position, token_id in enumerate(self._request.output_ids):
            self._add_token(token_id, segments[position])
        self._content, self._reasoning, self._calls = "", "", []
        if self._request.output_ids or self._options.echo is None:
            return []
        self._content = self._options.echo
        if self._request.sampling.prompt_logprobs is None:
            return []
        return list(self._spell_prompt(self._options.echo, chunk.prompt_logprobs))

    def _add_plain_tokens(self, chunk: TokenChunk) -> int:
        """Takes in all of a chunk's tokens at once if none needs a look of its own. Returns how many it took."""
        token_ids, request, vocabulary = chunk.token_ids, self._request, self._vocabulary
        if request.reply_format or self._options.stop or chunk.logprobs or self._drops_space:
            return 0
        if not (request.sampling.stop_token_ids.isdisjoint(token_ids) and vocabulary.special_ids.isdisjoint(token_ids)):
            return 0
        self._content += self._utf8["content"].decode(b"".join([vocabulary.token_bytes[each] for each in token_ids]))
        self._num_tokens += len(token_ids)
        return len(token_ids)

    def _add_token(self, token_id: int, segments: list[Segment]) -> set[ReplyPart]:
        """Takes in a token and its segments. Returns the parts of the reply that the token counts towards."""
        position, parts = self._num_tokens, {segment.part for segment in segments}
        self._num_tokens += 1
        self._add_segments(segments)
        is_stop_token = token_id in self._request.sampling.stop_token_ids
        if self._request.reply_format and not is_stop_token:
            return parts
        if is_stop_token and (self._num_calls or not self._options.include_stop):
            return parts - {"content"}
        # No segment has this token's own bytes: the reply is all content, or the token is the one that ends it.
        part: ReplyPart = "reasoning" if "reasoning" in parts else "content"
        if not (self._options.skip_special_tokens and token_id in self._vocabulary.special_ids):
            self._add_segments([Segment(position, part, self._vocabulary.token_bytes[token_id])])
        return {part}

    def _add_segments(self, segments: list[Segment]) -> None:
        for _, part, data, tool, ends_call in segments:
            if self._stops.has_stopped:
                return
            if self._drops_space and (data or part != "content"):
                data, self._drops_space = data.removeprefix(b" "), False
            text = self._utf8[part].decode(data)
            self._offset += len(text)
            if part == "reasoning":
                self._reasoning += text
            elif part == "content":  # stop strings count only here
                self._content += self._stops.add(text, may_stop=self._num_tokens > self._request.sampling.min_tokens)
            else:
                self._content += self._stops.flush()  # the content is over, and comes before the calls
                self._num_calls += tool is not None
                self._held_call.append(CallDelta(self._num_calls - 1, tool, text, ends_call))
                if ends_call or not self._options.holds_calls:
                    self._calls += self._held_call
                    self._held_call = []

    def _spell(self, entry: TokenLogprob, offset: int) -> TextLogprob:
        spelling = self._vocabulary.token_bytes
        top = tuple((spelling[token_id], logprob) for token_id, logprob in entry.top)
        return TextLogprob(spelling[entry.token_id], entry.logprob, top, offset)

    def _spell_prompt(self, text: str, entries: tuple[TokenLogprob, ...]) -> Iterator[TextLogprob]:
        detokenizer = Detokenizer(self._vocabulary, skip_special_tokens=False, starts_text=False)
        offset = 0
        for token_id, entry in zip(self._request.prompt_ids, (None, *entries), strict=True):
            if entry:
                yield self._spell(entry, offset)
            else:
                yield TextLogprob(self._vocabulary.token_bytes[token_id], None, (), 0)
            # The tokenizer may have added a BOS or a leading space that the client's text does not have.
            piece = detokenizer.add(token_id)
            offset += next(len(part) for part in (piece, piece.removeprefix(" "), "") if text.startswith(part, offset))
