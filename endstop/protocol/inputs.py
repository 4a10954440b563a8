"""The neutral inputs. Each API dialect lowers its request body to one of these, and the stages read nothing else."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from endstop.protocol.constraints import Constraint, JsonStyle, OnBudget, Tool
from endstop.protocol.messages import Share, TextOptions

Task = Literal["generate", "embed", "classify", "rerank"]
Prompt = str | list[int]  # text, or token ids
AllowedModels = Collection[str] | None  # the names that a tenant may use. None is all of them.

# A message as transformers' chat templates take it: `role`, `content`, and where they apply `name`,
# `reasoning_content`, `tool_calls` and `tool_call_id`. Its content is always a list of parts, each either
# {"type": "text", "text": ...} or {"type": "image"}.
ChatMessage = dict[str, Any]


@dataclass(frozen=True, slots=True, kw_only=True)
class Conversation:
    """Messages, and everything else that a chat template needs to turn them into a prompt."""

    messages: Sequence[ChatMessage]
    image_urls: Mapping[str, str] = field(default_factory=dict)  # in order, by the client's field that held each
    tool_definitions: Sequence[dict[str, Any]] = ()  # shown to the model, as chat templates take them
    tools: tuple[Tool, ...] = ()  # those that the model may call
    requires_call: bool = False
    allows_parallel_calls: bool = True
    withholds_cut_call: bool = False  # a call that outruns the budget is not closed; preprocess sets this
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    template_variables: Mapping[str, Any] = field(default_factory=dict)
    param: str = "messages"  # the client's field that held the messages, for errors

    @property
    def texts(self) -> tuple[str, ...]:
        """The text of the messages, less a prefill, which is part of the reply."""
        messages = self.messages[:-1] if self.continue_final_message else self.messages
        return tuple(part["text"] for message in messages for part in message["content"] if "text" in part)


@dataclass(frozen=True, slots=True, kw_only=True)
class GenerationInput:
    """A request for text: one conversation or several raw prompts, each to be continued `n` times."""

    model: str | None  # None is the only model that generates
    source: Conversation | Sequence[Prompt]
    add_special_tokens: bool = False
    n: int = 1
    max_tokens: int | None = None  # it is lowered to what the context leaves, and None is all of that
    sampling: Mapping[str, Any] = field(default_factory=dict)  # the fields of `SamplingParams` that the client set
    constraint: Constraint | None = None
    # For these three, None is the model's default. Preprocess puts the constraint and the tools in that style.
    json_style: JsonStyle | None = None
    show_schema: bool | None = None
    on_budget: OnBudget | None = None
    deadline: float | None = None  # the Unix time by which the reply is to end
    text: TextOptions = field(default_factory=TextOptions)
    prediction: str | None = field(default=None, repr=False)  # text that the reply is expected to resemble
    echo: bool = False
    stream: bool = False
    cache_salt: str | None = field(default=None, repr=False)
    share: Share = field(default=Share())
    allowed_models: AllowedModels = None
    traceparent: str = ""
    # For errors: the client's name for "prompt", "max_tokens" and "constraint", wherever it has another.
    field_names: Mapping[str, str] = field(default_factory=dict)

    @property
    def num_choices(self) -> int:
        return self.n if isinstance(self.source, Conversation) else self.n * len(self.source)

    @property
    def shows_schema(self) -> bool:
        """Whether the model is to be shown a schema for the reply's content."""
        has_schema = self.constraint is not None and self.constraint.kind == "schema"
        is_chat = isinstance(self.source, Conversation) and not self.source.requires_call
        return bool(self.show_schema) and has_schema and is_chat

    def field_name(self, name: str) -> str:
        return self.field_names.get(name, name)


class TextPair(NamedTuple):
    """Two texts that a cross-encoder scores together."""

    first: str
    second: str


class PoolingItem(NamedTuple):
    """One thing to embed, classify or score."""

    param: str  # the client's field that held it, or the second text of a pair
    value: Prompt | TextPair | Conversation
    first_param: str = ""  # the field that held the first text of a pair


@dataclass(frozen=True, slots=True, kw_only=True)
class PoolingInput:
    """A request for one vector for each item. The items are all of one kind, and a conversation comes alone."""

    model: str | None
    task: Task
    items: Sequence[PoolingItem]
    add_special_tokens: bool | None = None  # None is on for text, and off for a conversation
    truncates: bool | None = None  # whether an input past the model's limit is cut; None is the model's default
    truncate_prompt_tokens: int | None = None  # -1 is the model's limit
    truncation_side: Literal["left", "right"] | None = None  # None is the tokenizer's own
    max_first_tokens: int | None = None  # of a pair's first text
    max_second_tokens: int | None = None
    prompt_names: Sequence[str] = ()  # the first that the checkpoint has a prompt for replaces its default prompt
    needs_prompt: bool = False  # it is an error if it has none of them
    dimensions: int | None = None
    cache_salt: str | None = field(default=None, repr=False)
    share: Share = field(default=Share())
    allowed_models: AllowedModels = None
    traceparent: str = ""
