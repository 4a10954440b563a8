"""A request's state in the engine: its tokens and its KV pages."""

import numpy as np
from numpy.typing import NDArray

from endstop.engines.native.adapters import LoadedAdapter
from endstop.protocol.messages import GenerationRequest, PlacedImage, TokenLogprob


class Sequence:
    """A request's tokens, and the pages that hold the keys and values of the first `num_computed_tokens` of them."""

    def __init__(self, request: GenerationRequest) -> None:
        self.request = request
        self.token_ids = [*request.prompt_ids, *request.output_ids]
        self.adapter: LoadedAdapter | None = None
        self.pages: list[int] = []
        self.num_computed_tokens = 0
        self.num_cached_tokens: int | None = None  # the prompt's prefix cache hit, set at the first admission
        self.start_time: float | None = None  # the Unix time of that admission, if the request is traced
        self.prompt_logprobs: list[TokenLogprob] = []
        self.embeddings: dict[int, NDArray[np.float32]] = {}  # the embeddings of image tokens, by position

    def embed(self, placed: PlacedImage, token_id: int, features: NDArray[np.float32]) -> None:
        """Puts an image's `features` at its placeholder tokens, those with `token_id`.

        The placeholders get negative ids made from the image's digest, so the prefix cache tells it from any other
        image.
        """
        ids = [~int.from_bytes(placed.image.digest[start : start + 7]) for start in (0, 7, 14, 21)]
        positions = [position for position in range(placed.start, placed.end) if self.token_ids[position] == token_id]
        for index, (position, row) in enumerate(zip(positions, features, strict=True)):
            self.token_ids[position], self.embeddings[position] = ids[index % len(ids)], row

    @property
    def rests_until(self) -> float:
        """The monotonic time before which it should leave the steps to other sequences."""
        return 0.0

    @property
    def num_output_tokens(self) -> int:
        return len(self.token_ids) - len(self.request.prompt_ids)

    @property
    def num_pending_tokens(self) -> int:
        return len(self.token_ids) - self.num_computed_tokens

    @property
    def num_skippable_tokens(self) -> int:
        """The number of tokens before the first whose logits are needed. Only those may come from the prefix cache."""
        if self.request.sampling.prompt_logprobs is not None and self.num_output_tokens == 0:
            return len(self.prompt_logprobs)
        return len(self.token_ids) - 1
