"""The body that /v1/completions takes."""

from typing import Annotated, Any

from pydantic import Field

from endstop.api.choices.request import ChoicesRequest
from endstop.api.fields import Items
from endstop.api.generation import NO_LIMIT_AS_NONE, NumLogprobs
from endstop.protocol.errors import RequestError
from endstop.protocol.inputs import GenerationInput
from endstop.protocol.validation import one_message


class CompletionRequest(ChoicesRequest):
    prompt: Annotated[
        str | Items[int] | Items[str] | Items[Items[int]],
        one_message("must be a string, a list of token ids, or a list of either"),
    ]
    max_tokens: Annotated[Annotated[int, Field(ge=0)] | None, NO_LIMIT_AS_NONE] = Field(
        None, description="0 is for scoring a prompt, with echo."
    )
    logprobs: NumLogprobs | None = None
    echo: bool = False
    add_special_tokens: bool = True

    def lower(self) -> GenerationInput:
        is_batch = isinstance(self.prompt, list) and self.prompt and not isinstance(self.prompt[0], int)
        prompts: Any = self.prompt if is_batch else [self.prompt]
        given = self._choices_input(prompts, self.logprobs, echo=self.echo, add_special_tokens=self.add_special_tokens)
        if given.max_tokens == 0 and not self.echo:
            raise RequestError("max_tokens is 0, which needs echo to be true.", "max_tokens")
        return given
