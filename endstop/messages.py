"""Everything that the stages send to one another.

A request holds its prompt, its original budget and the tokens generated so far, and every stage derives its state
from those alone. So any replica can take up a request that another one began.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby
from typing import Literal, Self

import numpy as np
from numpy.typing import NDArray

from endstop.outline import Outline

Vectors = NDArray[np.float32]  # a row for each input
FinishReason = Literal["stop", "length"]
ConstraintKind = Literal["schema", "regex", "choice", "grammar"]


@dataclass(frozen=True, slots=True)
class SamplingParams:
    """How tokens are chosen and when they end, with every default filled in."""

    max_tokens: int
    seed: int = 0
    is_seed_given: bool = True  # by the client
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0  # 0 or -1 keeps every token
    min_p: float = 0.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    min_tokens: int = 0
    stop_token_ids: frozenset[int] = frozenset()  # the model's end tokens too, unless they are to be ignored
    logprobs: int | None = None  # how many alternatives to report beside each token
    prompt_logprobs: int | None = None


@dataclass(frozen=True, slots=True)
class Constraint:
    """What a reply must be."""

    kind: ConstraintKind
    source: str  # for a schema or a list of choices, its JSON
    is_spaced: bool = False


@dataclass(frozen=True, slots=True)
class Image:
    width: int
    height: int
    pixels: bytes = field(repr=False)  # RGB
    digest: bytes  # SHA-256


@dataclass(frozen=True, slots=True)
class PlacedImage:
    """An image, and the positions in a prompt of the tokens that stand for it."""

    image: Image
    start: int
    end: int
    placeholder_id: int  # the one token that they replaced


@dataclass(frozen=True, slots=True)
class GenerationRequest:
    """One sequence for an engine to continue."""

    request_id: str
    prompt_ids: tuple[int, ...]
    sampling: SamplingParams
    output_ids: tuple[int, ...] = ()  # already delivered; they count against max_tokens
    chunk_interval_s: float = 0.0  # the least time between chunks, the first and the last aside
    constraint: Constraint | None = None
    closes_within_budget: bool = True  # or else a constrained reply is cut off
    images: tuple[PlacedImage, ...] = ()
    cache_salt: str | None = field(default=None, repr=False)  # a prefix is shared only under the same one
    prefix_keys: tuple[int, ...] = ()  # for the router
    outline: Outline | None = None

    @property
    def constraints(self) -> list[Constraint]:
        """The content's and each tool's. A request with none has no guide."""
        tools = self.outline.calls.tools if self.outline and self.outline.calls else ()
        return list(dict.fromkeys(filter(None, (self.constraint, *(tool.arguments for tool in tools)))))


@dataclass(frozen=True, slots=True)
class TokenLogprob:
    """A token's log-probability under the unmodified model, and the likeliest tokens at its position."""

    token_id: int
    logprob: float
    top: tuple[tuple[int, float], ...]


@dataclass(frozen=True, slots=True)
class TokenChunk:
    """What an engine has produced for a request since its previous chunk."""

    token_ids: tuple[int, ...]
    logprobs: tuple[TokenLogprob, ...] = ()
    prompt_logprobs: tuple[TokenLogprob, ...] = ()  # in the first chunk, from the prompt's second token on
    num_cached_tokens: int = 0
    finish_reason: FinishReason | None = None
    closed_at: tuple[str, ...] = ()  # JSON pointers of the values that these tokens cut short or filled in

    @classmethod
    def join(cls, chunks: Sequence[Self]) -> Self:
        return replace(
            chunks[-1],
            closed_at=tuple(pointer for chunk in chunks for pointer in chunk.closed_at),
            token_ids=tuple(token_id for chunk in chunks for token_id in chunk.token_ids),
            logprobs=tuple(entry for chunk in chunks for entry in chunk.logprobs),
            prompt_logprobs=chunks[0].prompt_logprobs,
        )


@dataclass(frozen=True, slots=True)
class TextOptions:
    """How a choice's tokens become text."""

    stop: tuple[str, ...] = ()
    include_stop: bool = False
    skip_special_tokens: bool = True
    echo: str | None = None  # the prompt, if the reply is to begin with it
    starts_text: bool = False  # the reply is a text of its own (chat), and does not run on from the prompt


@dataclass(frozen=True, slots=True)
class ChoiceRequest:
    """One choice of a reply: what preprocess hands to ingress, and ingress to postprocess."""

    model: str
    generation: GenerationRequest
    text: TextOptions

    def resumed(self, output_ids: Sequence[int]) -> Self:
        return replace(self, generation=replace(self.generation, output_ids=tuple(output_ids)))


@dataclass(frozen=True, slots=True)
class TextLogprob:
    """A `TokenLogprob` spelled out. Nothing predicts a prompt's first token, so its logprob is None."""

    token: bytes
    logprob: float | None
    top: tuple[tuple[bytes, float], ...]
    text_offset: int
    is_content: bool = True  # and not thinking, a call, or the end token


@dataclass(frozen=True, slots=True)
class CallDelta:
    """More of a tool call. Only its first has the name."""

    index: int
    name: str | None
    arguments: str

    @classmethod
    def join(cls, deltas: Iterable[Self]) -> tuple[Self, ...]:
        """One for each call."""
        groups = (list(group) for _, group in groupby(deltas, lambda delta: delta.index))
        return tuple(replace(group[0], arguments="".join(delta.arguments for delta in group)) for group in groups)


@dataclass(frozen=True, slots=True)
class TextChunk:
    """Text that is safe to deliver, beside the tokens consumed to get it."""

    text: str
    token_ids: tuple[int, ...]
    logprobs: tuple[TextLogprob, ...] = ()
    num_cached_tokens: int = 0
    finish_reason: FinishReason | None = None
    closed_at: tuple[str, ...] = ()
    reasoning: str = ""
    num_reasoning_tokens: int = 0
    calls: tuple[CallDelta, ...] = ()

    @classmethod
    def join(cls, chunks: Sequence[Self]) -> Self:
        return replace(
            chunks[-1],
            closed_at=tuple(pointer for chunk in chunks for pointer in chunk.closed_at),
            text="".join(chunk.text for chunk in chunks),
            token_ids=tuple(token_id for chunk in chunks for token_id in chunk.token_ids),
            logprobs=tuple(entry for chunk in chunks for entry in chunk.logprobs),
            reasoning="".join(chunk.reasoning for chunk in chunks),
            num_reasoning_tokens=sum(chunk.num_reasoning_tokens for chunk in chunks),
            calls=CallDelta.join(delta for chunk in chunks for delta in chunk.calls),
            num_cached_tokens=chunks[0].num_cached_tokens,
        )


@dataclass(frozen=True, slots=True)
class PoolingInput:
    token_ids: tuple[int, ...]
    type_ids: tuple[int, ...] = ()  # which text of a pair each token is from; empty if all are 0
    images: tuple[PlacedImage, ...] = ()


@dataclass(frozen=True, slots=True)
class PoolingRequest:
    """Inputs for each of which an engine gives one vector: an embedding, or a classifier's logits."""

    request_id: str
    inputs: tuple[PoolingInput, ...]
    cache_salt: str | None = field(default=None, repr=False)


@dataclass(frozen=True, slots=True)
class PoolingJob:
    """What preprocess hands to ingress: the engine's request, and how to read its vectors."""

    model: str
    request: PoolingRequest
    labels: tuple[str, ...] = ()
    activation: str = "identity"
    is_normalised: bool = False
