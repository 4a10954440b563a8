"""One model's way from a request body to the choices that an engine can run."""

import secrets
from collections.abc import Sequence
from dataclasses import replace

from endstop.api.conversation import Conversation
from endstop.api.requests import ChatRequest, CompletionRequest, TokenizeRequest
from endstop.engines.limits import check_length, check_token_ids
from endstop.errors import RequestError
from endstop.images.placement import ImagePlacer
from endstop.messages import ChoiceRequest, GenerationRequest, Image, PlacedImage, SamplingParams, TextOptions
from endstop.models.architecture import SAMPLING_FIELDS, Architecture
from endstop.prefixes import prefix_keys
from endstop.stages.chat import ChatFormat
from endstop.text.detokenizer import detokenize
from endstop.text.encoder import PromptEncoder
from endstop.text.vocabulary import Vocabulary

_TRIAL_CHARACTERS = 8  # for each token of the longest request
_TRIAL_MARGIN = 64  # tokens, for those that the cut itself makes
_STREAM_INTERVAL_S = 0.05
_QUIET_INTERVAL_S = 1.0  # nobody is watching, so chunks only limit what a lost replica costs


class PromptBuilder:
    """Its methods tokenise, so they belong off the event loop."""

    def __init__(
        self,
        name: str,
        architecture: Architecture,
        vocabulary: Vocabulary,
        encoder: PromptEncoder,
        placer: ImagePlacer | None = None,
        caches_prefixes: bool = True,
        chat: ChatFormat | None = None,
    ) -> None:
        self.takes_images = placer is not None
        self.has_chat_template = bool(encoder.source)
        self._placer = placer
        self._caches_prefixes = caches_prefixes
        self._chat = chat or ChatFormat(encoder, self.takes_images)
        self._name = name
        self._sampling_defaults = architecture.sampling_defaults
        self._context_length = architecture.context_length
        self._vocabulary = vocabulary
        self._encoder = encoder
        self._longest_token = max(map(len, vocabulary.token_bytes))

    def tokenize(self, body: TokenizeRequest | Conversation, images: Sequence[Image] = ()) -> list[int]:
        if isinstance(body, Conversation):
            return list(self.conversation(body, images, "messages")[0])
        self._check_characters(body.prompt, self._context_length, "prompt")
        return self._encoder.encode(body.prompt, body.add_special_tokens)

    def conversation(
        self, body: Conversation, images: Sequence[Image], param: str
    ) -> tuple[tuple[int, ...], tuple[PlacedImage, ...]]:
        return self._encode_chat(self._chat.render(body), body, images, param)

    def detokenize(self, token_ids: list[int], skip_special_tokens: bool) -> str:
        check_token_ids(token_ids, self._vocabulary.size, "tokens")
        return detokenize(self._vocabulary, token_ids, skip_special_tokens)

    def choices(
        self, body: ChatRequest | CompletionRequest, request_id: str, max_length: int, images: Sequence[Image] = ()
    ) -> list[ChoiceRequest]:
        """In the reply's order: each prompt's `n` choices together."""
        is_chat = isinstance(body, ChatRequest)
        echo = isinstance(body, CompletionRequest) and body.echo
        prompts: list[str | list[int]]
        outline, placed = None, tuple[PlacedImage, ...]()
        if isinstance(body, ChatRequest):
            rendered, outline = self._chat.prompt(body)
            self._check_beginning(rendered, max_length, "messages")
            chat_ids, placed = self._encode_chat(rendered, body, images, "messages")
            prompts = [list(chat_ids)]
        else:
            prompts = body.prompts
        calls = outline.calls if outline else None
        constraint = None if calls and calls.is_required else body.constraint  # there will be no content
        sampling = self._sampling(body, echo)
        starts_text = isinstance(body, ChatRequest) and not body.continue_final_message
        text = TextOptions(
            tuple(body.stop), body.include_stop_str_in_output, body.skip_special_tokens, starts_text=starts_text
        )
        if constraint:  # the text must be the very bytes that the guide saw, and all of them
            text = TextOptions()
        elif calls:
            text = replace(text, skip_special_tokens=True)
        interval_s = _STREAM_INTERVAL_S if body.stream or text.stop else _QUIET_INTERVAL_S

        params = [
            "messages" if is_chat else f"prompt[{at}]" if len(prompts) > 1 else "prompt" for at in range(len(prompts))
        ]
        encoded: dict[int, tuple[int, ...]] = {}
        for at in sorted(range(len(prompts)), key=lambda at: -len(prompts[at])):  # so that a refusal comes soon
            encoded[at] = self._prompt_ids(prompts[at], body.add_special_tokens, max_length, params[at])
            check_length(len(encoded[at]), body.token_budget, max_length, params[at], body.budget_param)

        choices: list[ChoiceRequest] = []
        for position, prompt in enumerate(prompts):
            prompt_ids = encoded[position]
            max_tokens = max_length - len(prompt_ids) if body.token_budget is None else body.token_budget
            if body.min_tokens > max_tokens:
                message = f"min_tokens is {body.min_tokens}, but the reply can have at most {max_tokens} tokens."
                raise RequestError(message, "min_tokens")
            if echo:
                text = replace(text, echo=prompt if isinstance(prompt, str) else detokenize(self._vocabulary, prompt))
            keys = prefix_keys(prompt_ids, placed, body.cache_salt) if self._caches_prefixes else ()
            for draw in range(body.n):
                # Every request has a seed, so that it goes on the same way on another replica.
                seed = secrets.randbits(63) if body.seed is None else body.seed + draw
                drawn = replace(sampling, max_tokens=max_tokens, seed=seed)
                if constraint or calls:  # only the end of the document ends the reply, and ignore_eos puts that off
                    min_tokens = max_tokens if body.ignore_eos else body.min_tokens
                    drawn = replace(drawn, stop_token_ids=self._vocabulary.end_ids, min_tokens=min_tokens)
                generation = GenerationRequest(
                    f"{request_id}-{len(choices)}",
                    prompt_ids,
                    drawn,
                    chunk_interval_s=interval_s,
                    constraint=constraint,
                    closes_within_budget=body.on_budget == "close",
                    images=placed,
                    cache_salt=body.cache_salt,
                    prefix_keys=keys,
                    outline=outline,
                )
                choices.append(ChoiceRequest(self._name, generation, text))
        return choices

    def _encode_chat(
        self, text: str, body: Conversation, images: Sequence[Image], param: str
    ) -> tuple[tuple[int, ...], tuple[PlacedImage, ...]]:
        self._check_characters(text, self._context_length, param)
        token_ids = self._encoder.encode(text, body.add_special_tokens)
        return self._placer.place(token_ids, images, param) if self._placer and images else (tuple(token_ids), ())

    def _prompt_ids(
        self, prompt: str | list[int], add_special_tokens: bool, max_length: int, param: str
    ) -> tuple[int, ...]:
        if isinstance(prompt, str):
            self._check_characters(prompt, max_length, param)
            self._check_beginning(prompt, max_length, param)
            prompt = self._encoder.encode(prompt, add_special_tokens)
        if not prompt:
            raise RequestError(f"{param} is empty, but the model needs a token to continue from.", param)
        check_token_ids(prompt, self._vocabulary.size, param)
        return tuple(prompt)

    def _check_characters(self, text: str, max_length: int, param: str) -> None:
        """Learning by how much such a text is too long would take seconds and a gigabyte."""
        if len(text) > max_length * self._longest_token:
            message = f"{param} has {len(text)} characters, far past the {max_length} tokens that this model takes."
            raise RequestError(message, param, "context_length_exceeded")

    def _check_beginning(self, text: str, max_length: int, param: str) -> None:
        """A text that is probably far too long is refused for its beginning, and the rest is never tokenised."""
        beginning = text[: _TRIAL_CHARACTERS * max_length + _TRIAL_MARGIN]
        if (
            len(text) > 2 * len(beginning)
            and (count := len(self._encoder.encode(beginning, False))) > max_length + _TRIAL_MARGIN
        ):
            message = f"{param} is far past the {max_length} tokens that this model takes: its start alone has {count}."
            raise RequestError(message, param, "context_length_exceeded")

    def _sampling(self, body: ChatRequest | CompletionRequest, echo: bool) -> SamplingParams:
        """All but `max_tokens` and `seed`, which differ between choices."""
        check_token_ids(body.logit_bias, self._vocabulary.size, "logit_bias")
        check_token_ids(body.stop_token_ids, self._vocabulary.size, "stop_token_ids")
        given = {name: value for name in SAMPLING_FIELDS if (value := getattr(body, name)) is not None}
        return SamplingParams(
            max_tokens=0,
            **self._sampling_defaults | given,
            is_seed_given=body.seed is not None,
            presence_penalty=body.presence_penalty,
            frequency_penalty=body.frequency_penalty,
            logit_bias=body.logit_bias,
            min_tokens=body.min_tokens,
            stop_token_ids=frozenset(body.stop_token_ids).union(() if body.ignore_eos else self._vocabulary.end_ids),
            logprobs=body.num_logprobs,
            prompt_logprobs=body.num_logprobs if echo else None,
        )
