"""A request's place in the engine."""

from endstop.messages import GenerationRequest, TokenLogprob


class Sequence:
    """Tokens, and the pages that hold the keys and values of the first `num_computed_tokens` of them."""

    def __init__(self, request: GenerationRequest) -> None:
        self.request = request
        self.token_ids = [*request.prompt_ids, *request.output_ids]
        self.pages: list[int] = []
        self.num_computed_tokens = 0
        self.num_cached_tokens: int | None = None  # of the prompt, found when the sequence is first admitted
        self.prompt_logprobs: list[TokenLogprob] = []

    @property
    def num_output_tokens(self) -> int:
        return len(self.token_ids) - len(self.request.prompt_ids)

    @property
    def num_pending_tokens(self) -> int:
        return len(self.token_ids) - self.num_computed_tokens

    @property
    def num_skippable_tokens(self) -> int:
        """How many tokens come before the first one whose logits are needed. Only those may come from a cache."""
        if self.request.sampling.prompt_logprobs is not None and self.num_output_tokens == 0:
            return len(self.prompt_logprobs)
        return len(self.token_ids) - 1
