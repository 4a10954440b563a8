"""Turns a neutral pooling input into the tokenised inputs that an engine can run."""

from collections.abc import Sequence
from dataclasses import replace

from endstop.config.model import ModelConfig
from endstop.engines.limits import check_token_ids
from endstop.models.recipes import ModelInfo
from endstop.models.tokenizers.batches import BatchEncoder, Tokens
from endstop.protocol.errors import RequestError
from endstop.protocol.inputs import Conversation, PoolingInput, PoolingItem, TextPair
from endstop.protocol.messages import EncodedInput, Image, PoolingJob, PoolingRequest
from endstop.protocol.validation import quote
from endstop.stages.prompts import PromptBuilder

_CHARACTERS_PER_TOKEN = 128  # no vocabulary's average comes near, and tokenising megabytes would take seconds
_FOREIGN_IDS = " They may be another tokenizer's: send text (in LangChain, set check_embedding_ctx_length=False)."


class PoolingBuilder:
    """Tokenises and truncates for one pooling model. Making it and calling it both belong off the event loop."""

    def __init__(self, config: ModelConfig, model: ModelInfo, prompts: PromptBuilder) -> None:
        self._name, self._model_key, self._truncates = config.name, config.model_key, config.truncate_inputs
        self._embedder, self._classifier = model.architecture.embedder, model.architecture.classifier
        self._vocabulary_size = model.vocabulary.size
        self._encoder = BatchEncoder(model.checkpoint.metadata_folder(), config.trust_remote_code)
        self._prompts = prompts

    def job(self, given: PoolingInput, images: Sequence[Image], request_id: str, max_length: int) -> PoolingJob:
        """Returns the engine's request, and how to read its vectors. `images` are those of a lone conversation."""
        if self._embedder and (given.dimensions or 0) > self._embedder.dimensions:
            message = f"dimensions is {given.dimensions}, but this model's embeddings have {self._embedder.dimensions}."
            raise RequestError(message, "dimensions")
        if given.truncates is None:
            has_limit = given.max_first_tokens or given.max_second_tokens
            given = replace(given, truncates=self._truncates or bool(has_limit))
        if isinstance(given.items[0].value, str | TextPair):
            results = self._encode_texts(given, max_length)
        else:
            cut = _cut_length(given, 1, max_length)
            results = [self._encode_other(item, given, images, cut) for item in given.items]
        encoded = [each for each, _ in results]
        for item, each in zip(given.items, encoded, strict=True):
            if not each.token_ids:
                raise RequestError(f"{item.param} has no tokens.", item.param)
            if len(each.token_ids) > max_length:
                raise _too_long(item.param, f"{len(each.token_ids)} tokens", max_length, can_cut=not images)
            check_token_ids(each.token_ids, self._vocabulary_size, item.param, _FOREIGN_IDS)

        job = PoolingJob(
            self._name,
            PoolingRequest(
                request_id, tuple(encoded), given.cache_salt, given.share, given.traceparent, self._model_key
            ),
            truncated=tuple(index for index, (_, is_cut) in enumerate(results) if is_cut),
        )
        if self._classifier:
            return replace(job, labels=self._classifier.labels, activation=self._classifier.activation)
        return replace(job, is_normalised=bool(self._embedder and self._embedder.is_normalised))

    def _encode_texts(self, given: PoolingInput, max_length: int) -> list[tuple[EncodedInput, bool]]:
        """Returns each input, and whether it was cut."""
        encoder, prefix = self._encoder.cutting(given.truncation_side), self._prefix(given)
        texts = [list(it.value) if isinstance(it.value, TextPair) else [str(it.value)] for it in given.items]
        is_pair, adds_special = len(texts[0]) == 2, given.add_special_tokens is not False
        num_special = encoder.num_special_tokens(len(texts[0])) if adds_special else 0
        cut = _cut_length(given, num_special + len(texts[0]), max_length)
        max_characters = max_length * _CHARACTERS_PER_TOKEN
        distinct = {text for each in texts for text in each}
        prepared = {text: self._in_case(prefix + encoder.shorten(text, max_characters)) for text in distinct}
        tokens = encoder.tokenize(prepared.values(), max_length)

        encoded = []
        for item, each in zip(given.items, texts, strict=True):
            parts = [tokens[prepared[text]] for text in each]
            whole_length = num_special + sum(part.length for part in parts)
            for index, most in enumerate((given.max_first_tokens, given.max_second_tokens)):
                if most:
                    parts[index] = Tokens(encoder.shorten(parts[index].ids, most), min(parts[index].length, most))
            length, longest = num_special + sum(part.length for part in parts), max(map(len, each))
            if cut is None and (length > max_length or longest > max_characters):
                param = item.first_param if is_pair and parts[0].length > parts[1].length else item.param
                size = f"{longest} characters" if longest > max_characters else f"{length} tokens"
                raise _too_long(param, f"{size} with its pair" if is_pair else size, max_length)
            joined = encoder.join(parts, (cut or max_length) - num_special, adds_special)
            encoded.append((joined, len(joined.token_ids) < whole_length or longest > max_characters))
        return encoded

    def _prefix(self, given: PoolingInput) -> str:
        """Returns the checkpoint's prompt that goes before each text."""
        if self._embedder is None:
            return ""
        prompts = self._embedder.prompts
        name = next((name for name in given.prompt_names if name in prompts), None)
        if name is None and given.needs_prompt:
            message = f"prompt_name is {quote(given.prompt_names[0])}, but this model has: {quote(list(prompts))}."
            raise RequestError(message, "prompt_name")
        return self._embedder.prefix if name is None else prompts[name]

    def _in_case(self, text: str) -> str:
        return text.lower() if self._embedder and self._embedder.lowers_case else text

    def _encode_other(
        self, item: PoolingItem, given: PoolingInput, images: Sequence[Image], cut: int | None
    ) -> tuple[EncodedInput, bool]:
        """Returns the input for token ids or a conversation, and whether it was cut."""
        if isinstance(item.value, Conversation):
            token_ids, placed = self._prompts.encode(item.value, bool(given.add_special_tokens), images)
        else:
            token_ids, placed = tuple(map(int, item.value)), ()
        if cut is None or len(token_ids) <= cut:
            return EncodedInput(token_ids, images=placed), False
        if placed and (placed[-1].end > cut or given.truncation_side == "left"):
            raise _too_long(item.param, f"images up to token {placed[-1].end}", cut, can_cut=False)
        kept = token_ids[-cut:] if given.truncation_side == "left" else token_ids[:cut]
        return EncodedInput(kept, images=placed), True


def _cut_length(given: PoolingInput, least: int, max_length: int) -> int | None:
    """Returns the length to which inputs are truncated, or None if a long one is to be refused."""
    if (length := given.truncate_prompt_tokens) is None:
        return max_length if given.truncates else None
    if length != -1 and not least <= length <= max_length:
        message = f"truncate_prompt_tokens is {length}, but must be from {least} to {max_length}, or -1 for the most."
        raise RequestError(message, "truncate_prompt_tokens")
    return max_length if length == -1 else length


def _too_long(param: str, size: str, max_length: int, can_cut: bool = True) -> RequestError:
    remedy = "Shorten it, or set truncate_prompt_tokens to -1." if can_cut else "Send fewer images, or less text."
    message = f"{param} has {size}, but the limit for this model is {max_length} tokens. {remedy}"
    return RequestError(message, param, "context_length_exceeded")
