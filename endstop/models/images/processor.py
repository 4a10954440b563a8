"""A vision-language model's transformers processor, built once in each process."""

import copy
import json
import logging
import threading
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import PIL.Image

from endstop.config.model import ModelConfig
from endstop.models.architecture import describe_load_error
from endstop.models.recipes import ModelInfo
from endstop.protocol.errors import ConfigError
from endstop.protocol.messages import Image

logger = logging.getLogger(__name__)


class Processor:
    """A wrapper of transformers' `AutoProcessor` that applies a model's `processor_args` to every call."""

    def __init__(self, folder: Path, settings: Mapping[str, Any], trusts_code: bool = False) -> None:
        from transformers import AutoProcessor

        try:
            self._processor = processor = AutoProcessor.from_pretrained(
                folder, trust_remote_code=trusts_code, mistral_format=False
            )
            self.placeholder: str = processor.image_token
            known = processor.image_processor.to_dict()
        except Exception as error:
            raise ConfigError(f"Cannot load the image processor in {folder}: {describe_load_error(error)}") from error
        if unknown := sorted(settings.keys() - known.keys()):
            raise ConfigError(
                f"processor_args.{unknown[0]} is not one of this processor's: {', '.join(sorted(known))}."
            )
        self._settings = dict(settings)
        self.placeholder_id: int = processor.tokenizer.convert_tokens_to_ids(self.placeholder)
        self.chat_template: str | None = processor.chat_template

    def token_ids(self, picture: PIL.Image.Image) -> tuple[int, ...]:
        """Returns the tokens that the picture's placeholder expands to."""
        return tuple(self._process([picture])["input_ids"][0].tolist())

    def tensors(self, images: Sequence[Image]) -> dict[str, Any]:
        """Returns the model's keyword arguments, such as `pixel_values`, for the images of one prompt."""
        arguments = self._process([as_picture(image) for image in images])
        return {name: tensor for name, tensor in arguments.items() if name.startswith(("pixel_", "image_"))}

    def _process(self, pictures: list[PIL.Image.Image]) -> Any:
        return self._processor(
            text=[self.placeholder * len(pictures)],
            images=[pictures],
            add_special_tokens=False,
            return_tensors="pt",
            **copy.deepcopy(self._settings),  # some processors modify their arguments
        )


def as_picture(image: Image) -> PIL.Image.Image:
    return PIL.Image.frombytes("RGB", (image.width, image.height), image.pixels)


_lock = threading.Lock()
_processors: dict[tuple[Path, str, bool], Processor] = {}


def shared_processor(folder: Path, settings: Mapping[str, Any], trusts_code: bool = False) -> Processor:
    """Returns this process's one `Processor` for these arguments, and builds it on first use."""
    key = folder, json.dumps(settings, sort_keys=True), trusts_code
    with _lock:
        if key not in _processors:
            _processors[key] = Processor(folder, settings, trusts_code)
        return _processors[key]


def find_processor(config: ModelConfig, model_info: ModelInfo) -> Processor | None:
    """Returns the model's image processor, or None if the model takes no images.

    If the processor cannot be loaded (often for lack of torchvision), this warns and returns None, so the model still
    serves text. With `processor_args` set, either case raises `ConfigError`.
    """
    if not model_info.architecture.takes_images:
        if config.processor_args:
            raise ConfigError(f"{config.name} has processor_args, but it is not a model that takes images.")
        return None
    try:
        return shared_processor(
            model_info.checkpoint.metadata_folder(), config.processor_args, config.trust_remote_code
        )
    except ConfigError as error:
        if config.processor_args:
            raise
        logger.warning("%s will refuse images. %s", config.name, error)
        return None
