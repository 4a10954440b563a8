"""A request's place in the engine."""

import numpy as np
from numpy.typing import NDArray

from endstop.protocol.messages import GenerationRequest, PlacedImage, TokenLogprob


class Sequence:
    """Tokens, and the pages that hold the keys and values of the first `num_computed_tokens` of them."""

    def __init__(self, request: GenerationRequest) -> None:
        self.request = request
        self.token_ids = [*request.prompt_ids, *request.output_ids]
        self.pages: list[int] = []
        self.num_computed_tokens = 0
        self.num_cached_tokens: int | None = None  # of the prompt, found when the sequence is first admitted
        self.prompt_logprobs: list[TokenLogprob] = []
        self.embeddings: dict[int, NDArray[np.float32]] = {}  # by position, where an image's stand in for a token's

    def embed(self, placed: PlacedImage, token_id: int, features: NDArray[np.float32]) -> None:
        """The image's tokens get negative ids from its digest, by which a prefix cache tells it from any other."""
        ids = [~int.from_bytes(placed.image.digest[start : start + 7]) for start in (0, 7, 14, 21)]
        positions = [position for position in range(placed.start, placed.end) if self.token_ids[position] == token_id]
        for index, (position, row) in enumerate(zip(positions, features, strict=True)):
            self.token_ids[position], self.embeddings[position] = ids[index % len(ids)], row

    def draft(self, limit: int, least_chance: float) -> tuple[int, ...]:
        """Tokens that may come next, with at least that chance that all of them do."""
        return ()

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
