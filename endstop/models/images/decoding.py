"""Turns image files into upright RGB pixels, as a person would see them."""

import asyncio
import hashlib
import io
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import numpy as np
import PIL.Image
from PIL import ExifTags
from PIL.Image import Transpose

from endstop.config.server import ImageConfig
from endstop.models.images.sources import ImageError, ImageSource
from endstop.protocol.errors import RequestError
from endstop.protocol.messages import Image

_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF")  # of Pillow's others, some run outside programs
_TRANSPOSES = {  # by EXIF orientation
    2: Transpose.FLIP_LEFT_RIGHT,
    3: Transpose.ROTATE_180,
    4: Transpose.FLIP_TOP_BOTTOM,
    5: Transpose.TRANSPOSE,
    6: Transpose.ROTATE_270,
    7: Transpose.TRANSVERSE,
    8: Transpose.ROTATE_90,
}
_MAX_DECODING = 4  # requests at once; each may hold several copies of its pixels


class ImageReader:
    """Fetches and decodes a request's images, within the config's limits."""

    def __init__(self, config: ImageConfig) -> None:
        self.config = config
        self._source = ImageSource(config)
        self._decode_slots = asyncio.Semaphore(_MAX_DECODING)

    async def read(self, urls: Mapping[str, str], num_copies: int = 1) -> list[Image]:
        """Returns the decoded images in order. `urls` maps the name of each request field to the URL in it.

        Each image counts `num_copies` times against the pixel limit, once for every copy that will be sent to an
        engine.
        """
        if len(urls) > (limit := self.config.max_count):
            message = f"The request has {len(urls)} images, but the limit is {limit}."
            raise RequestError(message, list(urls)[limit], "too_many_images")
        files = await asyncio.gather(*(self._fetch(param, url) for param, url in urls.items()))
        async with self._decode_slots:
            return await asyncio.to_thread(self._decode_all, dict(zip(urls, files, strict=True)), num_copies)

    async def _fetch(self, param: str, url: str) -> bytes:
        with _blamed_on(param):
            return await self._source.read(url)

    def _decode_all(self, files: dict[str, bytes], num_copies: int) -> list[Image]:
        images, num_left = [], self.config.max_pixels
        for param, data in files.items():
            with _blamed_on(param):
                picture = _open(data)
                num_left -= picture.width * picture.height * num_copies
                if num_left < 0:
                    copies = f", once for each of its {num_copies} choices" if num_copies > 1 else ""
                    raise ImageError(
                        f"It has {picture.width} x {picture.height} pixels, but the limit is "
                        f"{self.config.max_pixels} for all of a request's images{copies}. Scale it down."
                    )
                images.append(_decode(picture))
        return images


@contextmanager
def _blamed_on(param: str) -> Iterator[None]:
    """Turns an `ImageError` into a `RequestError` that names the field `param`."""
    try:
        yield
    except ImageError as error:
        raise RequestError(f"{param}: {error}", param, "invalid_image") from None


def _open(data: bytes) -> PIL.Image.Image:
    """Opens an image file. Only its header is read, so its size can be checked before it is decoded."""
    try:
        return PIL.Image.open(io.BytesIO(data), formats=_FORMATS)
    except PIL.Image.DecompressionBombError:
        raise ImageError("It has far too many pixels. Scale it down.") from None
    except Exception:  # a decoder may fail in any way
        raise ImageError(f"Its {len(data)} bytes are not an image in {', '.join(_FORMATS)}.") from None


def _decode(picture: PIL.Image.Image) -> Image:
    try:
        picture.load()
        upright = _as_rgb(_upright(picture))
    except Exception as error:
        raise ImageError(f"The {picture.format} cannot be decoded: {error}.") from None
    pixels = upright.tobytes()
    digest = hashlib.sha256(b"%d,%d," % upright.size)
    digest.update(pixels)
    return Image(upright.width, upright.height, pixels, digest.digest())


def _upright(picture: PIL.Image.Image) -> PIL.Image.Image:
    """Returns the picture as its EXIF orientation says to show it.

    Pillow's `exif_transpose` also rewrites the other tags, and fails on those that cameras and editors damage.
    """
    try:
        transpose = _TRANSPOSES.get(picture.getexif().get(ExifTags.Base.Orientation, 1))
    except Exception:
        return picture
    return picture if transpose is None else picture.transpose(transpose)


def _as_rgb(picture: PIL.Image.Image) -> PIL.Image.Image:
    if picture.mode in ("I", "F"):
        raise ValueError("its 32-bit samples have no set range")
    if picture.mode.startswith("I;16"):  # grey, which Pillow would clip and not scale
        return PIL.Image.fromarray((np.asarray(picture) >> 8).astype(np.uint8)).convert("RGB")
    if picture.has_transparency_data:
        background = PIL.Image.new("RGBA", picture.size, "white")
        return PIL.Image.alpha_composite(background, picture.convert("RGBA")).convert("RGB")
    return picture.convert("RGB")
