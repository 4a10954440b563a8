"""The fields that chat and completions both take."""

from collections.abc import Sequence
from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from endstop.api.choices.constraints import ConstraintFields
from endstop.api.choices.prediction import Prediction
from endstop.api.fields import Body, Items
from endstop.api.generation import MAX_CHOICES, Stop, TokenBudget
from endstop.protocol.errors import RequestError
from endstop.protocol.inputs import Conversation, GenerationInput, Prompt
from endstop.protocol.messages import TextOptions


def _as_stops(stop: Any) -> Any:
    if isinstance(stop, str):
        return [stop] if stop else []
    return stop


class StreamOptions(Body):
    ignored = frozenset({"include_obfuscation"})

    include_usage: bool = False
    continuous_usage_stats: bool = False


class ChoicesRequest(ConstraintFields):
    """The base of the chat and completions bodies."""

    ignored = frozenset(
        {"user", "metadata", "service_tier", "safety_identifier", "prompt_cache_key", "prompt_cache_retention"}
        | {"parallel_tool_calls", "guided_decoding_backend"}
    )

    max_tokens: TokenBudget = None
    max_completion_tokens: TokenBudget = Field(None, description="Takes precedence over max_tokens.")
    n: Annotated[int, Field(ge=1, le=MAX_CHOICES)] = 1
    best_of: int | None = Field(None, description="Only 1 or n, which ask for nothing.")
    stop: Annotated[
        Items[Stop], Field(max_length=256), BeforeValidator(_as_stops, json_schema_input_type=Stop | list[Stop])
    ] = []
    stop_token_ids: Annotated[Items[int], Field(max_length=256)] = []
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    return_token_ids: bool = False
    stream_options: StreamOptions = StreamOptions()
    prediction: Prediction | None = Field(None, description="Speeds up a reply that repeats it, and never changes one.")

    @classmethod
    def _respelt(cls, data: dict[str, Any]) -> dict[str, Any]:
        """Only /v1/responses stores anything, so `store: true` is noted as ignored, and `false` has been obeyed."""
        data = super()._respelt(data)
        return data | {"store": None} if data.get("store") is False else data

    def _choices_input(
        self, source: Conversation | Sequence[Prompt], num_logprobs: int | None, **others: Any
    ) -> GenerationInput:
        """Like `_generation_input`, with this class's fields lowered too."""
        if self.best_of not in (None, 1, self.n):
            message = f"best_of is {self.best_of}, but any value other than n is not supported. Remove it."
            raise RequestError(message, "best_of", "unsupported_parameter")
        constraint, constraint_param = self._lower_constraint()
        is_chat = isinstance(source, Conversation)
        starts_text = isinstance(source, Conversation) and not source.continue_final_message
        text = TextOptions(
            tuple(self.stop), self.include_stop_str_in_output, self.skip_special_tokens, starts_text=starts_text
        )
        return self._generation_input(
            source,
            num_logprobs,
            n=self.n,
            max_tokens=self.max_completion_tokens or self.max_tokens,
            constraint=constraint,
            text=text,
            prediction=self.prediction.lower() if self.prediction else None,
            field_names={
                "prompt": "messages" if is_chat else "prompt",
                "max_tokens": "max_completion_tokens" if self.max_completion_tokens else "max_tokens",
                "constraint": constraint_param,
            },
            **others,
        )
