"""Finds the draft model that a config names for the native engine, and checks that it suits its target."""

import asyncio
import logging
from dataclasses import replace

from endstop.config.model import ModelConfig
from endstop.engines.native.speculation.draft_checkpoint import DraftCheckpoint
from endstop.guidance.vocabulary import Vocabulary
from endstop.models.recipes import ArchitectureRecipe, ModelInfo, VocabularyRecipe
from endstop.protocol.errors import ConfigError
from endstop.protocol.validation import quote
from endstop.registry.client import RegistryClient

logger = logging.getLogger(__name__)

_KEY = "engine_args.speculative_config"
_DEFAULT_DRAFT_TOKENS = 8


async def find_draft(config: ModelConfig, model: ModelInfo, registry: RegistryClient) -> DraftCheckpoint | None:
    """Returns the model's draft model, if it has one. Raises `ConfigError` if that cannot draft for it."""
    if model.draft is None:
        return None
    if (task := model.architecture.task) != "generate":
        raise ConfigError(f"{_KEY} is for a model that generates, but the task of {config.name} is {task}. Remove it.")
    count = (config.engine_args.speculative_config or {}).get("num_speculative_tokens", _DEFAULT_DRAFT_TOKENS)
    if type(count) is not int or count < 1:
        raise ConfigError(f"{_KEY}.num_speculative_tokens is {quote(count)}, but must be a positive integer.")

    checkpoint = replace(model.draft, needs_tokenizer=True)  # only its tokenizer can show that the ids mean the same
    try:
        architecture = await registry.get(ArchitectureRecipe(checkpoint, task="generate"))
        vocabulary = await registry.get(VocabularyRecipe(checkpoint))
    except ConfigError as error:
        raise ConfigError(f"{_KEY}.model cannot be a draft model on the native engine. {error}") from error
    if difference := _first_difference(vocabulary, model.vocabulary):
        raise ConfigError(
            f"{_KEY}.model is {checkpoint.id}, which does not share the vocabulary of {config.name}: {difference}. "
            "Choose a smaller model of the same family."
        )
    logger.info("%s drafts up to %d tokens a step for %s.", checkpoint.id, count, config.name)
    return DraftCheckpoint(await asyncio.to_thread(checkpoint.weights_folder), architecture, count)


def _first_difference(draft: Vocabulary, target: Vocabulary) -> str | None:
    """Describes how two vocabularies differ. A family's models may give their special tokens other names."""
    if draft.size != target.size:
        return f"it has {draft.size} tokens, and not {target.size}"
    special_ids = draft.special_ids & target.special_ids
    for token_id, (drafts, targets) in enumerate(zip(draft.token_bytes, target.token_bytes, strict=True)):
        if drafts != targets and token_id not in special_ids:
            texts = [quote(data.decode(errors="backslashreplace")) for data in (drafts, targets)]
            return f"its token {token_id} is {texts[0]}, and not {texts[1]}"
    return None
