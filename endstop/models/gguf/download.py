"""Finds the file that `OWNER/REPO:FILE.gguf` names, through the Hugging Face cache."""

import re
from pathlib import Path, PurePosixPath

from huggingface_hub import hf_hub_download, try_to_load_from_cache
from huggingface_hub.errors import RemoteEntryNotFoundError

from endstop.models.checkpoint import hub_error
from endstop.models.gguf.header import describe_split
from endstop.protocol.errors import ConfigError

_PART = re.compile(r"-\d{5}-of-(\d{5})\.gguf$")


def fetch_file(model_id: str, revision: str | None) -> tuple[Path, str]:
    """Returns the file's path in the cache, and its commit. A file that is cached needs no network."""
    repo, _, name = model_id.partition(":")
    if (part := _PART.search(name)) and int(part[1]) > 1:  # known by its name, before gigabytes are downloaded
        raise ConfigError(f"Cannot load {model_id}: {describe_split(int(part[1]))}.")
    try:
        path = try_to_load_from_cache(repo, name, revision=revision)
        if not isinstance(path, str):
            path = hf_hub_download(repo, name, revision=revision)
    except RemoteEntryNotFoundError as error:
        raise ConfigError(f"Cannot find the model {model_id}: {repo} has no file {name}.") from error
    except Exception as error:
        raise hub_error("model", model_id, "file", error) from error
    snapshot = Path(path).parents[len(PurePosixPath(name).parts) - 1]
    return Path(path), snapshot.name
