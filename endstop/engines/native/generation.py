"""Turns a sequence's logits into its output."""

from endstop.engines.native.batch import Floats
from endstop.engines.native.sampler import Sampler, token_logprob
from endstop.engines.native.sequence import Sequence
from endstop.messages import FinishReason, GenerationRequest, TokenChunk


class Generation(Sequence):
    """A sequence that extends itself."""

    def __init__(self, request: GenerationRequest, vocabulary_size: int) -> None:
        super().__init__(request)
        self._vocabulary_size = vocabulary_size
        self._sampler = Sampler(request.sampling, request.prompt_ids, vocabulary_size)
        for token_id in request.output_ids:
            self._sampler.record(token_id)

    def advance(self, positions: range, logits: Floats) -> TokenChunk | None:
        """Takes in the logits of those positions. Gives a chunk unless the prompt has further to go."""
        sampling = self.request.sampling
        # A model's output layer is often wider than its vocabulary, and the surplus ids have no text.
        for position, row in zip(positions, logits[:, : self._vocabulary_size], strict=True):
            if position + 1 < len(self.token_ids):
                self.prompt_logprobs.append(
                    token_logprob(row, self.token_ids[position + 1], sampling.prompt_logprobs or 0)
                )
            else:
                return self._extend(row)
        return None

    def _extend(self, logits: Floats) -> TokenChunk:
        sampling, is_first = self.request.sampling, self.num_output_tokens == 0
        token_ids = () if self._finish_reason() else (self._sampler.choose(self._sampler.adjust(logits)),)
        for token_id in token_ids:
            self.token_ids.append(token_id)
            self._sampler.record(token_id)
        num_top = sampling.logprobs
        return TokenChunk(
            token_ids=token_ids,
            logprobs=() if num_top is None else tuple(token_logprob(logits, index, num_top) for index in token_ids),
            prompt_logprobs=tuple(self.prompt_logprobs) if is_first else (),
            num_cached_tokens=self.num_cached_tokens or 0,
            finish_reason=self._finish_reason(),
        )

    def _finish_reason(self) -> FinishReason | None:
        if self.num_output_tokens and self.token_ids[-1] in self.request.sampling.stop_token_ids:
            return "stop"
        return "length" if self.num_output_tokens >= self.request.sampling.max_tokens else None
