"""Loads a checkpoint's tokenizer through transformers, which knows every format and each family's corrections."""

from pathlib import Path
from typing import Any

from endstop.guidance.tokenizer_info import TokenizerInfo
from endstop.guidance.vocabulary import Vocabulary
from endstop.models.architecture import describe_load_error, generation_settings, load_config
from endstop.models.gguf import GGUF_NAME
from endstop.protocol.errors import ConfigError


def load_tokenizer(folder: Path, trusts_code: bool = False) -> Any:
    from transformers import AutoTokenizer, TokenizersBackend

    # For some model types, AutoTokenizer builds the family's usual pre-tokenizer in place of the one that was saved.
    loader = TokenizersBackend if (folder / GGUF_NAME).exists() else AutoTokenizer
    try:
        # vLLM installs mistral_common, whose tokenizer would be chosen for a tekken.json. It has no chat template.
        tokenizer = loader.from_pretrained(folder, trust_remote_code=trusts_code, mistral_format=False)
    except Exception as error:
        raise ConfigError(f"Cannot load the tokenizer in {folder}: {describe_load_error(error)}") from error
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise ConfigError(f"The tokenizer in {folder} is a {type(tokenizer).__name__}; Endstop needs a tokenizer.json.")
    return tokenizer


def read_vocabulary(folder: Path, trusts_code: bool = False) -> Vocabulary:
    tokenizer, config = load_tokenizer(folder, trusts_code), load_config(folder, trusts_code).get_text_config()
    declared_ids = generation_settings(folder).get("eos_token_id", getattr(config, "eos_token_id", None))
    return Vocabulary.read(tokenizer.backend_tokenizer, config.vocab_size, tokenizer.eos_token_id, declared_ids)


def load_tokenizer_info(vocabulary: Vocabulary, folder: Path, trusts_code: bool) -> TokenizerInfo:
    """Returns a `TokenizerInfo` that pairs the registry's vocabulary with a tokenizer loaded in this process."""
    return TokenizerInfo(vocabulary, load_tokenizer(folder, trusts_code).backend_tokenizer)
