"""The bodies that the routes accept. docs/api.md describes each field."""

from typing import Annotated, Any, ClassVar, Self

from pydantic import BeforeValidator, Field, model_validator

from endstop.api.constraints import ConstraintFields
from endstop.api.conversation import Conversation
from endstop.api.fields import Addressed, Body, CacheSalt, Items
from endstop.errors import RequestError
from endstop.validation import one_message

MAX_CHOICES = 256  # prompts times n
MAX_LOGPROBS = 20
MAX_BIASES = 1 << 18  # over all of a request's choices, each of which carries its own copy

Stop = Annotated[str, Field(min_length=1, max_length=1024)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
TokenBudget = Annotated[int, Field(ge=1)]


def _as_stops(stop: Any) -> Any:
    return ([stop] if stop else []) if isinstance(stop, str) else stop


class StreamOptions(Body):
    ignored = frozenset({"include_obfuscation"})

    include_usage: bool = False
    continuous_usage_stats: bool = False


class GenerationBody(Addressed, ConstraintFields):
    """What chat and completions share. A sampling field that is left out takes the model's own default."""

    ignored = frozenset(
        {"user", "metadata", "service_tier", "safety_identifier", "prompt_cache_key", "prompt_cache_retention"}
        | {"prediction", "parallel_tool_calls", "guided_decoding_backend"}
    )
    unsupported: ClassVar = {
        "function_call": ["none", "auto"],
        "functions": [[]],
        "guided_whitespace_pattern": [""],
        "modalities": [["text"]],
        "store": [False],
        "suffix": [""],
        "tool_choice": ["none", "auto"],
        "tools": [[]],
        "use_beam_search": [False],
    }

    max_tokens: TokenBudget | None = None
    max_completion_tokens: TokenBudget | None = Field(None, description="Takes precedence over max_tokens.")
    min_tokens: Annotated[int, Field(ge=0)] = 0
    temperature: Annotated[float, Field(ge=0, le=2)] | None = None
    top_p: Annotated[float, Field(ge=0, le=1)] | None = None
    top_k: Annotated[int, Field(ge=-1)] | None = None
    min_p: Annotated[float, Field(ge=0, le=1)] | None = None
    presence_penalty: Penalty = 0
    frequency_penalty: Penalty = 0
    repetition_penalty: Annotated[float, Field(gt=0)] | None = None
    logit_bias: Annotated[
        dict[Annotated[int, Field(strict=False)], Annotated[float, Field(ge=-100, le=100)]], Field(fail_fast=True)
    ] = {}
    seed: Annotated[int, Field(ge=-(2**63), lt=2**64)] | None = None
    n: Annotated[int, Field(ge=1, le=MAX_CHOICES)] = 1
    best_of: int | None = Field(None, description="Only 1 or n, which ask for nothing.")
    stop: Annotated[
        Items[Stop], Field(max_length=256), BeforeValidator(_as_stops, json_schema_input_type=Stop | list[Stop])
    ] = []
    stop_token_ids: Annotated[Items[int], Field(max_length=256)] = []
    ignore_eos: bool = False
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    return_token_ids: bool = False
    cache_salt: CacheSalt | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()

    @model_validator(mode="after")
    def _check_choices(self) -> Self:
        if self.best_of not in (None, 1, self.n):
            message = f"best_of is {self.best_of}, but any value other than n is not supported. Remove it."
            raise RequestError(message, "best_of", "unsupported_parameter")
        if self.num_choices > MAX_CHOICES:
            message = f"The prompts times n make {self.num_choices} choices, but the limit is {MAX_CHOICES}."
            raise RequestError(message, "prompt")
        if len(self.logit_bias) * self.num_choices > MAX_BIASES:
            message = (
                f"logit_bias has {len(self.logit_bias)} entries for each of {self.num_choices} choices, "
                f"but the limit is {MAX_BIASES} in all."
            )
            raise RequestError(message, "logit_bias")
        return self

    @property
    def num_choices(self) -> int:
        return self.n

    @property
    def token_budget(self) -> int | None:
        return self.max_completion_tokens or self.max_tokens

    @property
    def budget_param(self) -> str:
        """The name by which this request knows its budget."""
        return "max_completion_tokens" if self.max_completion_tokens else "max_tokens"


class ChatRequest(GenerationBody, Conversation):
    ignored = GenerationBody.ignored - {"parallel_tool_calls"}
    unsupported: ClassVar = {
        name: values for name, values in GenerationBody.unsupported.items() if not name.startswith("tool")
    }

    logprobs: bool = False
    top_logprobs: Annotated[int, Field(ge=0, le=MAX_LOGPROBS)] = 0

    @model_validator(mode="after")
    def _check_logprobs(self) -> Self:
        if self.top_logprobs and not self.logprobs:
            raise RequestError(f"top_logprobs is {self.top_logprobs}, which needs logprobs to be true.", "top_logprobs")
        return self

    @model_validator(mode="after")
    def _check_constraint(self) -> Self:
        if self.constraint and self.constraint.kind != "schema" and self.callable_tools:
            message = f"{self.constraint_param} cannot be used with tools, since its text could be taken for a call."
            raise RequestError(message, self.constraint_param, "invalid_constraint")
        return self

    @property
    def num_logprobs(self) -> int | None:
        return self.top_logprobs if self.logprobs else None


class CompletionRequest(GenerationBody):
    prompt: Annotated[
        str | Items[int] | Items[str] | Items[Items[int]],
        one_message("must be a string, a list of token ids, or a list of either"),
    ]
    max_tokens: Annotated[int, Field(ge=0)] | None = Field(None, description="0 is for scoring a prompt, with echo.")
    logprobs: Annotated[int, Field(ge=0, le=MAX_LOGPROBS)] | None = None
    echo: bool = False
    add_special_tokens: bool = True

    @model_validator(mode="after")
    def _check_budget(self) -> Self:
        if self.token_budget == 0 and not self.echo:
            raise RequestError("max_tokens is 0, which needs echo to be true.", "max_tokens")
        return self

    @property
    def num_choices(self) -> int:
        return len(self.prompts) * self.n

    @property
    def prompts(self) -> list[str | list[int]]:
        is_batch = isinstance(self.prompt, list) and self.prompt and not isinstance(self.prompt[0], int)
        return self.prompt if is_batch else [self.prompt]  # type: ignore[return-value, list-item]

    @property
    def num_logprobs(self) -> int | None:
        return self.logprobs


class TokenizeRequest(Addressed):
    prompt: str
    add_special_tokens: bool = True


class DetokenizeRequest(Addressed):
    tokens: Items[int]
    skip_special_tokens: bool = False
