"""The requests that preprocess makes for an engine, and the chunks of output that come back.

A request holds its prompt, its original budget and the tokens generated so far, and every stage derives its state
from those alone. So any replica can take up a request that another one began.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby
from typing import Any, Literal, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from endstop.protocol.constraints import Constraint, Tool
from endstop.protocol.reply_format import ReplyFormat

Vectors = NDArray[np.float32]  # a row for each input
FinishReason = Literal["stop", "length"]
FormatSource = Literal["template", "config", "fallback"]
ReplyPart = Literal["reasoning", "content", "arguments"]

DEFAULT_TENANT = "default"


class Share(NamedTuple):
    """What decides a request's place in a queue."""

    tenant: str = DEFAULT_TENANT
    weight: float = 1.0
    priority: int = 0  # within the tenant, the lowest goes first
    group: str = ""  # the same for all choices or inputs of one HTTP request


@dataclass(frozen=True, slots=True)
class SamplingParams:
    """How tokens are chosen and when they end, with every default filled in.

    A field of the same name in `api/generation.py` arrives here by itself. `sampler.py` and `device_sampler.py` in
    `engines/native` apply it, and `engines/vllm/engine.py` passes it to vLLM. `SAMPLING_FIELDS` in
    `models/architecture.py` lists those for which a model may set its own default.
    """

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
    ignore_eos: bool = False  # a guided reply then goes on for as long as its constraint allows
    stop_token_ids: frozenset[int] = frozenset()  # every token that ends the reply, the model's own among them
    logprobs: int | None = None  # how many alternatives to report beside each token
    prompt_logprobs: int | None = None


@dataclass(frozen=True, slots=True)
class Image:
    """A decoded picture."""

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


class Adapter(NamedTuple):
    """A LoRA adapter that has been checked against its base, and where a replica finds it."""

    name: str
    id: str  # a folder, or a repository on the hub
    commit: str | None
    digest: str  # of its files
    rank: int
    scale: float


@dataclass(frozen=True, slots=True)
class Handover:
    """A prefill replica's word that a prompt's pages are ready."""

    num_cached_tokens: int  # that it did not have to compute
    transfer: Mapping[str, Any] | None = (
        None  # where vLLM's connector finds them. The native engine's are in the store.
    )


@dataclass(frozen=True, slots=True)
class GenerationRequest:
    """One sequence for an engine to continue."""

    request_id: str
    prompt_ids: tuple[int, ...]
    sampling: SamplingParams
    output_ids: tuple[int, ...] = ()  # already delivered; they count against max_tokens
    least_budget: int | None = None  # a replica with less room may lower max_tokens this far
    chunk_interval_s: float = 0.0  # the least time between chunks, the first and the last aside
    constraint: Constraint | None = None
    closes_within_budget: bool = True  # or else a constrained reply is cut off
    prefill: str = ""  # the beginning of the constrained document, with which the prompt ends
    source_texts: tuple[str, ...] = field(default=(), repr=False)  # the client's own text, if the guide needs it
    deadline: float | None = None  # as in `GenerationInput`
    images: tuple[PlacedImage, ...] = ()
    cache_salt: str | None = field(default=None, repr=False)  # a prefix is shared only under the same one
    prefix_keys: tuple[int, ...] = ()  # for the router
    model_key: str = ""  # of the `ModelConfig` that it was prepared under
    share: Share = field(default=Share())
    traceparent: str = ""
    adapter: Adapter | None = None  # `cache_salt` must then be one that only this adapter has
    reply_format: ReplyFormat | None = None  # None if the reply is all content
    field_names: Mapping[str, str] = field(default_factory=dict)  # as in `GenerationInput`
    prediction_ids: tuple[int, ...] = field(default=(), repr=False)  # for drafts; they never change the reply
    handover: Handover | None = None

    @property
    def tools(self) -> tuple[Tool, ...]:
        return self.reply_format.calls.tools if self.reply_format and self.reply_format.calls else ()

    @property
    def constraints(self) -> list[Constraint]:
        """The constraints on the content and on each tool's arguments. A request that has any is "guided"."""
        return list(dict.fromkeys(filter(None, (self.constraint, *(tool.arguments for tool in self.tools)))))


@dataclass(frozen=True, slots=True)
class TokenLogprob:
    """A token's log-probability under the unmodified model, and the likeliest tokens at its position."""

    token_id: int
    logprob: float
    top: tuple[tuple[int, float], ...]


class Segment(NamedTuple):
    """Bytes that the guide has found to belong to one part of a reply. Markers and other syntax are in no segment.

    Bytes that might begin a marker are held until a later token settles them, so `data` is not always one token's.
    """

    position: int  # in the reply, of the token that settled it. What the end of the reply settles may be one past it.
    part: ReplyPart
    data: bytes
    tool: str | None = None  # the function's name, in the first segment of a call
    ends_call: bool = False


class _Chunk:
    __slots__: tuple[str, ...] = ()

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        """Pickles several times faster than a dataclass's own way, which counts for the most frequent message."""
        return type(self), tuple([getattr(self, name) for name in self.__slots__])


@dataclass(frozen=True, slots=True)
class TokenChunk(_Chunk):
    """What an engine has produced for a request since its previous chunk."""

    token_ids: tuple[int, ...]
    logprobs: tuple[TokenLogprob, ...] = ()
    prompt_logprobs: tuple[TokenLogprob, ...] = ()  # in the first chunk, from the prompt's second token on
    num_cached_tokens: int = 0
    finish_reason: FinishReason | None = None
    closed_at: tuple[str, ...] = ()  # JSON pointers of the values that these tokens cut short or filled in
    # For a request with a `reply_format`. After a resume, the first chunk has the earlier tokens' segments too.
    segments: tuple[Segment, ...] = ()
    has_fallen_back: bool = False  # see `Guide.fallback`
    start_time: float | None = None  # in a traced request's first chunk: the Unix time at which it left the queue

    @classmethod
    def join(cls, chunks: Sequence[Self]) -> Self:
        if len(chunks) == 1:
            return chunks[0]
        return replace(
            chunks[-1],
            closed_at=tuple(pointer for chunk in chunks for pointer in chunk.closed_at),
            segments=tuple(segment for chunk in chunks for segment in chunk.segments),
            token_ids=tuple(token_id for chunk in chunks for token_id in chunk.token_ids),
            logprobs=tuple(entry for chunk in chunks for entry in chunk.logprobs),
            prompt_logprobs=chunks[0].prompt_logprobs,
            start_time=chunks[0].start_time,
        )


@dataclass(frozen=True, slots=True)
class TextOptions:
    """How a choice's tokens become text."""

    stop: tuple[str, ...] = ()
    include_stop: bool = False
    skip_special_tokens: bool = True
    echo: str | None = None  # the prompt, if the reply is to begin with it
    starts_text: bool = False  # the reply is a text of its own (chat), and does not run on from the prompt
    holds_calls: bool = False  # each is released only once it is whole, so one that is cut off is never seen


@dataclass(frozen=True, slots=True)
class ChoiceRequest:
    """One choice of a reply: what preprocess hands to ingress, and ingress to postprocess."""

    model: str
    generation: GenerationRequest
    text: TextOptions
    checkpoint: tuple[str, str | None, bool]  # the id, revision and trust of the one whose vocabulary it is in

    @property
    def served_name(self) -> str:
        """The name by which the client asked: an adapter's, or else the model's."""
        return self.generation.adapter.name if self.generation.adapter else self.model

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
    """A piece of a tool call. Only a call's first piece has the name."""

    index: int
    name: str | None
    arguments: str
    is_last: bool = False  # the call is now whole

    @classmethod
    def join(cls, deltas: Iterable[Self]) -> tuple[Self, ...]:
        """Joins consecutive pieces, which leaves one for each call."""
        groups = (list(group) for _, group in groupby(deltas, lambda delta: delta.index))
        return tuple(
            cls(group[0].index, group[0].name, "".join(delta.arguments for delta in group), group[-1].is_last)
            for group in groups
        )


@dataclass(frozen=True, slots=True)
class TextChunk(_Chunk):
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
    stop_string: str | None = None  # the one that ended the reply
    num_accepted_prediction_tokens: int = 0  # in the whole reply so far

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
class EncodedInput:
    """One tokenised input for a pooling model."""

    token_ids: tuple[int, ...]
    type_ids: tuple[int, ...] = ()  # which text of a pair each token is from; empty if all are 0
    images: tuple[PlacedImage, ...] = ()


@dataclass(frozen=True, slots=True)
class PoolingRequest:
    """Inputs for each of which an engine gives one vector: an embedding, or a classifier's logits."""

    request_id: str
    inputs: tuple[EncodedInput, ...]
    cache_salt: str | None = field(default=None, repr=False)
    share: Share = field(default=Share())
    traceparent: str = ""
    model_key: str = ""  # of the `ModelConfig` that it was prepared under


@dataclass(frozen=True, slots=True)
class PoolingJob:
    """What preprocess hands to ingress: the engine's request, and how to read its vectors."""

    model: str
    request: PoolingRequest
    labels: tuple[str, ...] = ()
    activation: str = "identity"
    is_normalised: bool = False
    truncated: tuple[int, ...] = ()  # the indices of the inputs that were cut


class FormatDescription(NamedTuple):
    """How a chat model writes calls and thinking, in a few words."""

    tool_format: str
    tool_format_source: FormatSource
    thinking_tags: tuple[str, str] | None


@dataclass(frozen=True, slots=True)
class ModelDescription:
    """What clients are told of a served model."""

    name: str
    checkpoint_id: str
    task: str
    max_length: int
    created: int  # Unix time
    formats: FormatDescription | None = None
    parent: str | None = None  # an adapter's model
