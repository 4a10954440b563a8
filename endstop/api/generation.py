"""The fields that every generating dialect takes, and their lowering to a `GenerationInput`."""

import dataclasses
import time
from abc import abstractmethod
from collections.abc import Sequence
from typing import Annotated, Any, ClassVar

from pydantic import BeforeValidator, Field

from endstop.api.fields import Body, CacheSalt, ModelName, Priority
from endstop.protocol.constraints import JsonStyle, OnBudget
from endstop.protocol.errors import RequestError
from endstop.protocol.inputs import Conversation, GenerationInput, Prompt
from endstop.protocol.messages import SamplingParams, Share

MAX_CHOICES = 256  # prompts times n
MAX_BIASES = 1 << 18  # over all of a request's choices, each of which carries its own copy
_MAX_DEADLINE_MS = 86_400_000  # a day. A greater number is most likely a time of day, and not a duration.

Penalty = Annotated[float, Field(ge=-2, le=2)]
NO_LIMIT_AS_NONE = BeforeValidator(lambda count: None if count == -1 else count)
TokenBudget = Annotated[Annotated[int, Field(ge=1)] | None, NO_LIMIT_AS_NONE]
Stop = Annotated[str, Field(min_length=1, max_length=1024)]
NumLogprobs = Annotated[int, Field(ge=0, le=20)]

# The fields of other servers, and of our other dialects, that would change a reply. Each has the values that ask for
# nothing. A dialect that declares one of them takes it.
_WOULD_CHANGE_REPLY: dict[str, list[Any]] = {
    **{name: [0] for name in ("mirostat", "mirostat_mode", "dry_multiplier", "xtc_probability", "dynatemp_range")},
    **{name: [0] for name in ("top_a", "no_repeat_ngram_size", "min_new_tokens", "n_probs", "top_logprobs")},
    **{name: [1] for name in ("n", "best_of", "num_beams", "length_penalty", "repeat_penalty", "typical_p", "tfs_z")},
    **{name: [-1] for name in ("max_tokens", "max_completion_tokens", "max_output_tokens", "max_new_tokens")},
    **{name: [-1] for name in ("n_predict", "num_predict", "thinking_token_budget")},
    **{name: [False] for name in ("use_beam_search", "echo", "logprobs", "background", "continue_final_message")},
    **{name: [[]] for name in ("stop", "stop_sequences", "stop_token_ids", "bad_words", "logits_processors")},
    **{name: [[]] for name in ("tools", "functions", "documents", "lora", "messages")},
    **{name: [""] for name in ("suffix", "system", "instructions", "prompt", "guided_whitespace_pattern")},
    **{name: [] for name in ("guided_json", "guided_regex", "guided_choice", "guided_grammar", "structured_outputs")},
    **{name: [] for name in ("json_schema", "regex", "ebnf", "grammar", "structural_tag", "format", "audio")},
    **{name: [] for name in ("allowed_token_ids", "prompt_logprobs", "prompt_embeds", "truncate_prompt_tokens")},
    **{name: [] for name in ("chat_template", "lora_path", "previous_response_id", "conversation")},
    **{name: ["none", "auto"] for name in ("tool_choice", "function_call")},
    "mm_processor_kwargs": [{}],
    "modalities": [["text"]],
    "response_format": [{"type": "text"}],
    "text": [{}, {"format": {"type": "text"}}],
    "output_config": [{}],
    "output_format": [],
    "top_n_sigma": [-1, 0],
}

# Dialects spell the budget and the logprobs in ways of their own, and pass those to `_generation_input`.
_SAMPLING_NAMES = {field.name for field in dataclasses.fields(SamplingParams)} - {"max_tokens", "logprobs"}


class GenerationFields(Body):
    """The base of each generating dialect's body. docs/api.md describes the fields.

    A field that has the name of one in `SamplingParams` is passed on to it, if the client set it.
    """

    unsupported: ClassVar = _WOULD_CHANGE_REPLY

    model: ModelName = None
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
    min_tokens: Annotated[int, Field(ge=0)] = 0
    ignore_eos: bool = False
    json_style: JsonStyle | None = Field(None, description="Flexible is the model's own whitespace.")
    show_schema: bool | None = Field(None, description="Whether a chat's schema is put in its prompt.")
    on_budget: OnBudget | None = None
    deadline_ms: Annotated[float, Field(gt=0, le=_MAX_DEADLINE_MS)] | None = None
    cache_salt: CacheSalt | None = None
    priority: Priority = 0
    stream: bool = False

    @abstractmethod
    def lower(self) -> GenerationInput:
        """Returns the request in neutral terms, or raises `RequestError` for fields that contradict each other."""

    def _generation_input(
        self, source: Conversation | Sequence[Prompt], num_logprobs: int | None, **others: Any
    ) -> GenerationInput:
        """Lowers the shared fields. `others` are the fields of `GenerationInput` that the dialect fills in itself."""
        sampling = {name: getattr(self, name) for name in self.model_fields_set & _SAMPLING_NAMES}
        given = GenerationInput(
            model=self.model,
            source=source,
            sampling=sampling | {"logprobs": num_logprobs},
            json_style=self.json_style,
            show_schema=self.show_schema,
            on_budget=self.on_budget,
            deadline=self.deadline_ms and time.time() + self.deadline_ms / 1000,
            stream=self.stream,
            cache_salt=self.cache_salt,
            share=Share(priority=self.priority),
            **others,
        )
        if given.num_choices > MAX_CHOICES:
            message = f"The prompts times n make {given.num_choices} choices, but the limit is {MAX_CHOICES}."
            raise RequestError(message, "prompt")
        if len(self.logit_bias) * given.num_choices > MAX_BIASES:
            message = (
                f"logit_bias has {len(self.logit_bias)} entries for each of {given.num_choices} choices, "
                f"but the limit is {MAX_BIASES} in all."
            )
            raise RequestError(message, "logit_bias")
        return given
