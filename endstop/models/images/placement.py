"""Gives each image of a prompt the run of tokens that the model will see in its place."""

from collections.abc import Sequence
from functools import lru_cache

import PIL.Image

from endstop.models.images.processor import Processor
from endstop.protocol.errors import RequestError
from endstop.protocol.messages import Image, PlacedImage

_MAX_SIZES = 1024


class ImagePlacer:
    """Expands a prompt's image placeholders, as the model's processor would."""

    def __init__(self, processor: Processor) -> None:
        self._processor = processor
        # The tokens depend only on the image's size, and sizes repeat: a camera has only a few.
        self._tokens_for_size = lru_cache(_MAX_SIZES)(lambda size: processor.token_ids(PIL.Image.new("RGB", size)))

    def place(
        self, token_ids: Sequence[int], images: Sequence[Image], param: str
    ) -> tuple[tuple[int, ...], tuple[PlacedImage, ...]]:
        """Returns the prompt with each placeholder expanded, and where each image lies in it.

        `token_ids` must have one placeholder for each image, as a chat template leaves it. Errors name the field
        `param`.
        """
        placeholder = self._processor.placeholder_id
        if (count := token_ids.count(placeholder)) != len(images):
            cause = f"its text has {self._processor.placeholder}" if count > len(images) else "the template drops some"
            raise RequestError(f"{param} has {len(images)} image(s) but {count} place(s) for them: {cause}.", param)
        expanded: list[int] = []
        placed: list[PlacedImage] = []
        for token_id in token_ids:
            if token_id != placeholder:
                expanded.append(token_id)
                continue
            image, start = images[len(placed)], len(expanded)
            try:
                expanded += self._tokens_for_size((image.width, image.height))
            except Exception as error:
                message = f"This model cannot take an image of {image.width} x {image.height} pixels: {error}"
                raise RequestError(message, param, "invalid_image") from error
            placed.append(PlacedImage(image, start, len(expanded), placeholder))
        return tuple(expanded), tuple(placed)
