"""Turns a neutral input into the requests that an engine can run: one for each choice of the reply."""

import json
import secrets
from collections.abc import Sequence
from dataclasses import replace

from endstop.config.model import ModelConfig
from endstop.engines.limits import check_length, check_token_ids
from endstop.formats.chat import ChatFormat
from endstop.guidance import run_on
from endstop.models.images.placement import ImagePlacer
from endstop.models.images.processor import find_processor
from endstop.models.recipes import ModelInfo
from endstop.models.tokenizers.detokenizer import detokenize
from endstop.models.tokenizers.encoder import PromptEncoder
from endstop.protocol.errors import RequestError
from endstop.protocol.inputs import Conversation, GenerationInput, Prompt
from endstop.protocol.messages import (
    ChoiceRequest,
    FormatDescription,
    GenerationRequest,
    Image,
    PlacedImage,
    SamplingParams,
    TextOptions,
)
from endstop.protocol.reply_format import ReplyFormat
from endstop.stages.prefix_keys import prefix_keys

TokenIds = tuple[int, ...]

_TRIAL_CHARACTERS = 8  # for each token of the longest request
_TRIAL_MARGIN = 64  # tokens, for those that the cut itself makes
_STREAM_INTERVAL_S = 0.05
_QUIET_INTERVAL_S = 1.0  # nobody is watching, so chunks only limit what a lost replica costs


class PromptBuilder:
    """Holds one model's tokenizer and chat template. Making it and calling it both belong off the event loop."""

    def __init__(self, config: ModelConfig, model: ModelInfo) -> None:
        processor = find_processor(config, model)
        self._encoder = PromptEncoder(
            model.checkpoint.metadata_folder(),
            config.chat_template,
            processor and processor.chat_template,
            config.trust_remote_code,
        )
        self.takes_images = processor is not None
        self.has_chat_template = bool(self._encoder.source)
        self._config, self._model_key = config, config.model_key
        self._checkpoint = config.id, config.revision, config.trust_remote_code
        self._architecture, self._vocabulary = model.architecture, model.vocabulary
        self._placer = ImagePlacer(processor) if processor else None
        end_tokens = [model.vocabulary.token_bytes[each].decode(errors="replace") for each in model.vocabulary.end_ids]
        self._chat = ChatFormat(self._encoder, self.takes_images, end_tokens, config.tool_format, config.reasoning)
        self._longest_token = max(map(len, model.vocabulary.token_bytes))

    def encode(
        self, source: str | Conversation, add_special_tokens: bool, images: Sequence[Image] = ()
    ) -> tuple[TokenIds, tuple[PlacedImage, ...]]:
        """Returns the tokens of a text or a conversation, and the places of its images among them."""
        if isinstance(source, Conversation):
            return self._encode(self._chat.render(source), add_special_tokens, images, source.param)
        return self._encode(source, add_special_tokens, (), "prompt")

    def count_tokens(self, given: GenerationInput, images: Sequence[Image]) -> int:
        """Returns the length of a conversation's prompt. `given` has been through `with_defaults`."""
        assert isinstance(given.source, Conversation)
        rendered, _ = self._chat.prompt(self._with_schema(given, given.source))
        return len(self._encode(rendered, given.add_special_tokens, images, given.source.param)[0])

    def describe_formats(self) -> FormatDescription | None:
        return self._chat.format.describe() if self.has_chat_template else None

    def detokenize(self, token_ids: list[int], skip_special_tokens: bool) -> str:
        check_token_ids(token_ids, self._vocabulary.size, "tokens")
        return detokenize(self._vocabulary, token_ids, skip_special_tokens)

    def with_defaults(self, given: GenerationInput) -> GenerationInput:
        """Fills in what the client has left to the model's config."""
        config, source, style = self._config, given.source, given.json_style or self._config.json_style
        if isinstance(source, Conversation):
            tools = tuple(replace(tool, arguments=tool.arguments.in_style(style)) for tool in source.tools)
            # Agents run whatever call they get, and never read `closed_at`.
            withholds = given.on_budget is None and not source.requires_call
            source = replace(source, tools=tools, withholds_cut_call=withholds)
        return replace(
            given,
            source=source,
            constraint=given.constraint and given.constraint.in_style(style),
            show_schema=config.show_schema if given.show_schema is None else given.show_schema,
            on_budget=given.on_budget or config.on_budget,
        )

    def choices(
        self, given: GenerationInput, request_id: str, max_length: int, images: Sequence[Image] = ()
    ) -> list[ChoiceRequest]:
        """Returns the requests in the reply's order, with each prompt's `n` choices together.

        `given` has been through `with_defaults`.
        """
        prompts: Sequence[Prompt]
        reply_format, placed, prefill = None, tuple[PlacedImage, ...](), ""
        if isinstance(given.source, Conversation):
            conversation = self._with_schema(given, given.source)
            rendered, reply_format = self._chat.prompt(conversation)
            if given.constraint and not conversation.requires_call and (prefill := self._chat.prefill(conversation)):
                reply_format = None  # the document has begun, so neither thinking nor a call can come
            self._check_beginning(rendered, max_length, given.source.param)
            token_ids, placed = self._encode(rendered, given.add_special_tokens, images, given.source.param)
            prompts = [list(token_ids)]
        else:
            prompts = given.source
        shared, text = self._shared_by_choices(given, reply_format)
        prediction_ids = self._encode_prediction(given.prediction, max_length) if given.prediction else ()

        choices: list[ChoiceRequest] = []
        for prompt, prompt_ids in zip(prompts, self._encode_prompts(prompts, given, max_length), strict=True):
            room = max_length - len(prompt_ids)
            max_tokens = room if given.max_tokens is None else min(given.max_tokens, room)
            if (min_tokens := shared.sampling.min_tokens) > max_tokens:
                message = f"min_tokens is {min_tokens}, but the reply can have at most {max_tokens} tokens."
                raise RequestError(message, "min_tokens")
            if given.echo:
                text = replace(text, echo=prompt if isinstance(prompt, str) else detokenize(self._vocabulary, prompt))
            keys = prefix_keys(prompt_ids, placed, given.cache_salt) if self._config.prefix_cache else ()
            needs_text = any(max_tokens >= run_on.MIN_BUDGET or each.may_quote for each in shared.constraints)
            source_texts = self._texts_of(given, prompt) if needs_text else ()
            for draw in range(given.n):
                # Every request has a seed, so that it goes on the same way on another replica.
                seed = shared.sampling.seed + draw if shared.sampling.is_seed_given else secrets.randbits(63)
                generation = replace(
                    shared,
                    request_id=f"{request_id}-{len(choices)}",
                    prompt_ids=prompt_ids,
                    sampling=replace(shared.sampling, max_tokens=max_tokens, seed=seed),
                    images=placed,
                    prefix_keys=keys,
                    model_key=self._model_key,
                    prefill=prefill,
                    source_texts=source_texts,
                    prediction_ids=prediction_ids,
                )
                choices.append(ChoiceRequest(self._config.name, generation, text, self._checkpoint))
        return choices

    def _with_schema(self, given: GenerationInput, conversation: Conversation) -> Conversation:
        if not (given.shows_schema and given.constraint):
            return conversation
        return self._chat.schemas.with_schema(conversation, json.loads(given.constraint.source))

    def _texts_of(self, given: GenerationInput, prompt: Prompt) -> tuple[str, ...]:
        """Returns what the client itself wrote, without the chat template's text."""
        if isinstance(given.source, Conversation):
            return given.source.texts
        return (prompt if isinstance(prompt, str) else detokenize(self._vocabulary, prompt),)

    def _shared_by_choices(
        self, given: GenerationInput, reply_format: ReplyFormat | None
    ) -> tuple[GenerationRequest, TextOptions]:
        """Returns a request that lacks only its prompt, budget and seed, and how its tokens are to become text."""
        calls = reply_format.calls if reply_format else None
        constraint = None if calls and calls.is_required else given.constraint  # there will be no content
        text = given.text
        if constraint:  # the text must be the very bytes that the guide saw, and all of them
            text = TextOptions()
        elif calls:
            text = replace(text, skip_special_tokens=True)
        if calls and calls.may_be_cut and not given.stream:
            text = replace(text, holds_calls=True)
        request = GenerationRequest(
            request_id="",
            prompt_ids=(),
            sampling=self._sampling(given, is_guided=bool(constraint or calls)),
            chunk_interval_s=_STREAM_INTERVAL_S if given.stream or text.stop else _QUIET_INTERVAL_S,
            constraint=constraint,
            closes_within_budget=given.on_budget == "close",
            deadline=given.deadline,
            cache_salt=given.cache_salt,
            share=given.share,
            traceparent=given.traceparent,
            reply_format=reply_format and replace(reply_format, skips_special_tokens=text.skip_special_tokens),
            field_names=given.field_names,
        )
        return request, text

    def _sampling(self, given: GenerationInput, is_guided: bool) -> SamplingParams:
        """Returns the client's settings over the model's defaults, with every token that may end the reply."""
        settings = {**self._architecture.sampling_defaults, **given.sampling}
        params = SamplingParams(max_tokens=0, is_seed_given="seed" in settings, **settings)
        check_token_ids(params.logit_bias, self._vocabulary.size, "logit_bias")
        check_token_ids(params.stop_token_ids, self._vocabulary.size, "stop_token_ids")
        if is_guided:  # only the end of its document ends the reply
            stop_token_ids = self._vocabulary.end_ids
        else:
            stop_token_ids = frozenset(params.stop_token_ids).union(
                () if params.ignore_eos else self._vocabulary.end_ids
            )
        return replace(params, stop_token_ids=stop_token_ids, prompt_logprobs=params.logprobs if given.echo else None)

    def _encode_prompts(self, prompts: Sequence[Prompt], given: GenerationInput, max_length: int) -> list[TokenIds]:
        """Tokenises and checks each prompt. The longest goes first, so that a refusal comes soon."""
        encoded: dict[int, TokenIds] = {}
        for index in sorted(range(len(prompts)), key=lambda index: -len(prompts[index])):
            prompt, param = prompts[index], given.field_name("prompt")
            if len(prompts) > 1:
                param = f"{param}[{index}]"
            if isinstance(prompt, str):
                self._check_characters(prompt, max_length, param)
                self._check_beginning(prompt, max_length, param)
                prompt = self._encoder.encode(prompt, given.add_special_tokens)
            if not prompt:
                raise RequestError(f"{param} is empty, but the model needs a token to continue from.", param)
            check_token_ids(prompt, self._vocabulary.size, param)
            least_tokens = 0 if given.max_tokens == 0 else 1
            check_length(len(prompt), least_tokens, max_length, param, given.field_name("max_tokens"))
            encoded[index] = tuple(prompt)
        return [encoded[index] for index in range(len(prompts))]

    def _encode_prediction(self, prediction: str, max_length: int) -> TokenIds:
        """Tokenises a prediction as ordinary text. It is only a hint, so one that no reply could hold is cut."""
        text = self._encoder.control_tokens.escape(prediction[: _TRIAL_CHARACTERS * max_length])
        token_ids = self._encoder.encode(text, add_special_tokens=False)[:max_length]
        # A tokenizer may have added tokens that the model lacks.
        return tuple(token_id for token_id in token_ids if token_id < self._vocabulary.size)

    def _encode(
        self, text: str, add_special_tokens: bool, images: Sequence[Image], param: str
    ) -> tuple[TokenIds, tuple[PlacedImage, ...]]:
        self._check_characters(text, self._architecture.long_context_length or self._architecture.context_length, param)
        token_ids = self._encoder.encode(text, add_special_tokens)
        return self._placer.place(token_ids, images, param) if self._placer and images else (tuple(token_ids), ())

    def _check_characters(self, text: str, max_length: int, param: str) -> None:
        """Refuses a text that no tokens could fit. Tokenising it to learn more would take seconds and a gigabyte."""
        if len(text) > max_length * self._longest_token:
            message = f"{param} has {len(text)} characters, far past the {max_length} tokens that this model takes."
            raise RequestError(message, param, "context_length_exceeded")

    def _check_beginning(self, text: str, max_length: int, param: str) -> None:
        """Refuses a long text if its beginning alone is too long, so that the rest is never tokenised."""
        beginning = text[: _TRIAL_CHARACTERS * max_length + _TRIAL_MARGIN]
        if (
            len(text) > 2 * len(beginning)
            and (count := len(self._encoder.encode(beginning, False))) > max_length + _TRIAL_MARGIN
        ):
            message = f"{param} is far past the {max_length} tokens that this model takes: its start alone has {count}."
            raise RequestError(message, param, "context_length_exceeded")
