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
        self.page_keys: list[bytes] = []  # by which a store knows its first pages
        self.num_stored_tokens = 0  # as many as it is worth asking a store for
        self.num_cached_tokens: int | None = None  # of the prompt: those that its first step did not have to compute
        self.start_time: float | None = None  # the Unix time at which it was first admitted, if the request is traced
        self.prompt_logprobs: list[TokenLogprob] = []
        self.embeddings: dict[int, NDArray[np.float32]] = {}  # the embeddings of image tokens, by position

    def mark_image(self, placed: PlacedImage, token_id: int) -> list[int]:
        """Returns the positions of an image's placeholder tokens, those with `token_id`.

        They get negative ids made from the image's digest, so the prefix cache tells it from any other image.
        """
        ids = [~int.from_bytes(placed.image.digest[start : start + 7]) for start in (0, 7, 14, 21)]
        positions = [position for position in range(placed.start, placed.end) if self.token_ids[position] == token_id]
        for index, position in enumerate(positions):
            self.token_ids[position] = ids[index % len(ids)]
        return positions

    def embed(self, placed: PlacedImage, token_id: int, features: NDArray[np.float32]) -> None:
        """Marks an image, and puts its `features` at its placeholder tokens."""
        self.embeddings.update(zip(self.mark_image(placed, token_id), features, strict=True))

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
