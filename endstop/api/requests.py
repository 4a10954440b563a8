"""The bodies that the routes accept. docs/api.md describes each field."""

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from endstop.errors import RequestError
from endstop.validation import one_message

MAX_CHOICES = 256  # prompts times n
MAX_LOGPROBS = 20

Stop = Annotated[str, Field(min_length=1, max_length=1024)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
TokenBudget = Annotated[int, Field(ge=1)]


class _Body(BaseModel):
    """Null means absent. Any field that is neither declared nor listed here is refused: it may matter."""

    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)

    ignored: ClassVar[frozenset[str]] = frozenset()  # cannot change the result
    unsupported: ClassVar[dict[str, list[Any]]] = {}  # with the values that ask for nothing

    @model_validator(mode="before")
    @classmethod
    def _drop_absent(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        return {
            name: value
            for name, value in data.items()
            if value is not None and name not in cls.ignored and value not in cls.unsupported.get(name, ())
        }


class TextPart(_Body):
    ignored = frozenset({"cache_control"})

    type: Literal["text"]
    text: str


def _as_parts(content: Any) -> Any:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


class Message(_Body):
    ignored = frozenset({"annotations", "parsed"})  # a reply's message may be sent back as it came
    unsupported: ClassVar = {"tool_calls": [[]]}

    role: Literal["system", "developer", "user", "assistant"]
    content: Annotated[list[TextPart], BeforeValidator(_as_parts, json_schema_input_type=str | list[TextPart])]
    name: str | None = None

    def for_template(self) -> dict[str, Any]:
        message = {"role": self.role, "content": "\n".join(part.text for part in self.content)}
        return message | {"name": self.name} if self.name else message


class _Addressed(_Body):
    model: str | None = Field(None, description="May be left out when the server has one model.")


class Conversation(_Addressed):
    """The fields that turn messages into a prompt."""

    messages: Annotated[list[Message], Field(min_length=1)]
    add_generation_prompt: bool | None = Field(None, description="On, unless continue_final_message is.")
    continue_final_message: bool = False
    add_special_tokens: bool = False
    chat_template_kwargs: dict[str, Any] = {}


class StreamOptions(_Body):
    ignored = frozenset({"include_obfuscation"})

    include_usage: bool = False
    continuous_usage_stats: bool = False


class GenerationBody(_Addressed):
    """What chat and completions share. A sampling field that is left out takes the model's own default."""

    ignored = frozenset(
        {"user", "metadata", "service_tier", "safety_identifier", "prompt_cache_key", "prompt_cache_retention"}
        | {"prediction", "parallel_tool_calls"}
    )
    unsupported: ClassVar = {
        "best_of": [1],
        "function_call": ["none", "auto"],
        "functions": [[]],
        "modalities": [["text"]],
        "response_format": [{"type": "text"}],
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
    logit_bias: dict[Annotated[int, Field(strict=False)], Annotated[float, Field(ge=-100, le=100)]] = {}
    seed: Annotated[int, Field(ge=-(2**63), lt=2**64)] | None = None
    n: Annotated[int, Field(ge=1, le=MAX_CHOICES)] = 1
    stop: Annotated[
        list[Stop],
        Field(max_length=256),
        BeforeValidator(
            lambda stop: [stop] if isinstance(stop, str) else stop, json_schema_input_type=Stop | list[Stop]
        ),
    ] = []
    stop_token_ids: Annotated[list[int], Field(max_length=256)] = []
    ignore_eos: bool = False
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    return_token_ids: bool = False
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()

    @property
    def token_budget(self) -> int | None:
        return self.max_completion_tokens or self.max_tokens


class ChatRequest(GenerationBody, Conversation):
    logprobs: bool = False
    top_logprobs: Annotated[int, Field(ge=0, le=MAX_LOGPROBS)] = 0

    @model_validator(mode="after")
    def _check_logprobs(self) -> Self:
        if self.top_logprobs and not self.logprobs:
            raise RequestError(f"top_logprobs is {self.top_logprobs}, which needs logprobs to be true.", "top_logprobs")
        return self

    @property
    def num_logprobs(self) -> int | None:
        return self.top_logprobs if self.logprobs else None


class CompletionRequest(GenerationBody):
    prompt: Annotated[
        str | list[int] | list[str] | list[list[int]],
        one_message("must be a string, a list of token ids, or a list of either"),
    ]
    max_tokens: Annotated[int, Field(ge=0)] | None = Field(None, description="0 is for scoring a prompt, with echo.")
    logprobs: Annotated[int, Field(ge=0, le=MAX_LOGPROBS)] | None = None
    echo: bool = False
    add_special_tokens: bool = True

    @model_validator(mode="after")
    def _check_size(self) -> Self:
        if (count := len(self.prompts) * self.n) > MAX_CHOICES:
            raise RequestError(f"The prompts times n make {count} choices, but the limit is {MAX_CHOICES}.", "prompt")
        if self.token_budget == 0 and not self.echo:
            raise RequestError("max_tokens is 0, which needs echo to be true.", "max_tokens")
        return self

    @property
    def prompts(self) -> list[str | list[int]]:
        is_batch = isinstance(self.prompt, list) and self.prompt and not isinstance(self.prompt[0], int)
        return self.prompt if is_batch else [self.prompt]  # type: ignore[return-value, list-item]

    @property
    def num_logprobs(self) -> int | None:
        return self.logprobs


class TokenizeRequest(_Addressed):
    prompt: str
    add_special_tokens: bool = True


class DetokenizeRequest(_Addressed):
    tokens: list[int]
    skip_special_tokens: bool = False
