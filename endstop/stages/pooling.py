"""One pooling model's way from a request body to the inputs that an engine can run."""

from collections.abc import Sequence

from endstop.api.conversation import Conversation
from endstop.api.pooling_requests import EmbeddingRequest, Input, Pair, PoolingBody, RerankRequest
from endstop.engines.limits import check_token_ids
from endstop.errors import RequestError
from endstop.messages import Image, PoolingInput, PoolingJob, PoolingRequest
from endstop.models.architecture import Architecture
from endstop.stages.prompts import PromptBuilder
from endstop.text.batches import BatchEncoder, Tokens

_CHARACTERS_PER_TOKEN = 128  # no vocabulary's average comes near, and tokenising megabytes would take seconds
_FOREIGN_IDS = " They may be another tokenizer's: send text (in LangChain, set check_embedding_ctx_length=False)."


class PoolingBuilder:
    """Its methods tokenise, so they belong off the event loop."""

    def __init__(
        self, name: str, architecture: Architecture, vocabulary_size: int, encoder: BatchEncoder, prompts: PromptBuilder
    ) -> None:
        self._name = name
        self._embedder, self._classifier = architecture.embedder, architecture.classifier
        self._vocabulary_size = vocabulary_size
        self._encoder = encoder
        self._prompts = prompts

    def job(
        self, body: PoolingBody, inputs: list[Input], images: Sequence[Image], request_id: str, max_length: int
    ) -> PoolingJob:
        """`images` are those of the first input, for only a lone input may have any."""
        if isinstance(body, EmbeddingRequest) and self._embedder and (body.dimensions or 0) > self._embedder.dimensions:
            message = f"dimensions is {body.dimensions}, but this model's embeddings have {self._embedder.dimensions}."
            raise RequestError(message, "dimensions")
        if isinstance(inputs[0].value, str | Pair):
            encoded = self._encode_texts(body, inputs, max_length)
        else:
            encoded = [self._encode_other(each, images, _cut_length(body, 1, max_length)) for each in inputs]
        for (param, *_), each in zip(inputs, encoded, strict=True):
            if not each.token_ids:
                raise RequestError(f"{param} has no tokens.", param)
            if len(each.token_ids) > max_length:
                raise _too_long(param, f"{len(each.token_ids)} tokens", max_length, can_cut=not images)
            check_token_ids(each.token_ids, self._vocabulary_size, param, _FOREIGN_IDS)

        request = PoolingRequest(request_id, tuple(encoded), body.cache_salt)
        if self._classifier:
            return PoolingJob(self._name, request, self._classifier.labels, self._classifier.activation)
        return PoolingJob(self._name, request, is_normalised=bool(self._embedder and self._embedder.is_normalised))

    def _encode_texts(self, body: PoolingBody, inputs: list[Input], max_length: int) -> list[PoolingInput]:
        texts = [list(each.value) if isinstance(each.value, Pair) else [str(each.value)] for each in inputs]
        adds_special = body.add_special_tokens is not False
        num_special = self._encoder.num_special_tokens(len(texts[0])) * adds_special
        cut = _cut_length(body, num_special + len(texts[0]), max_length)
        max_characters = max_length * _CHARACTERS_PER_TOKEN
        prepared = {text: self._prepared(text, max_characters) for text in {text for each in texts for text in each}}
        tokens = self._encoder.tokenize(prepared.values(), max_length)

        encoded = []
        for given, each in zip(inputs, texts, strict=True):
            parts = [tokens[prepared[text]] for text in each]
            if isinstance(body, RerankRequest) and (most := body.max_tokens_per_doc):
                parts[1] = Tokens(self._encoder.shorten(parts[1].ids, most), min(parts[1].length, most))
            length, longest = num_special + sum(part.length for part in parts), max(map(len, each))
            if cut is None and (length > max_length or longest > max_characters):
                param = given.first_param if len(each) == 2 and parts[0].length > parts[1].length else given.param
                size = f"{longest} characters" if longest > max_characters else f"{length} tokens"
                raise _too_long(param, size + " with its pair" * (len(each) == 2), max_length)
            encoded.append(self._encoder.join(parts, (cut or max_length) - num_special, adds_special))
        return encoded

    def _prepared(self, text: str, max_characters: int) -> str:
        text = str(self._encoder.shorten(text, max_characters))
        text = self._embedder.prefix + text if self._embedder else text
        return text.lower() if self._embedder and self._embedder.lowers_case else text

    def _encode_other(self, given: Input, images: Sequence[Image], cut: int | None) -> PoolingInput:
        if not isinstance(given.value, Conversation):
            return PoolingInput(tuple(map(int, given.value[:cut])))
        token_ids, placed = self._prompts.conversation(given.value, images, given.param)
        if cut and placed and placed[-1].end > cut:
            raise _too_long(given.param, f"images up to token {placed[-1].end}", cut, can_cut=False)
        return PoolingInput(token_ids[:cut], images=placed)


def _cut_length(body: PoolingBody, least: int, max_length: int) -> int | None:
    if (length := body.truncate_prompt_tokens) is None:
        return max_length if isinstance(body, RerankRequest) and body.max_tokens_per_doc else None
    if length != -1 and not least <= length <= max_length:
        message = f"truncate_prompt_tokens is {length}, but must be from {least} to {max_length}, or -1 for the most."
        raise RequestError(message, "truncate_prompt_tokens")
    return max_length if length == -1 else length


def _too_long(param: str, size: str, max_length: int, can_cut: bool = True) -> RequestError:
    remedy = "Shorten it, or set truncate_prompt_tokens to -1." if can_cut else "Send fewer images, or less text."
    message = f"{param} has {size}, but the limit for this model is {max_length} tokens. {remedy}"
    return RequestError(message, param, "context_length_exceeded")
