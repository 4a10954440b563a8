import io
import struct

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageOps

from endstop.config.server import ImageConfig
from endstop.models.images.decoding import ImageReader
from endstop.protocol.errors import RequestError
from tests.pictures import as_file, data_url, disc

DISC = disc("red")
GREY = DISC.convert("L")
PNG = as_file(DISC)


def sideways(kind):
    tags = Image.Exif()
    tags[ExifTags.Base.Orientation] = 6  # "turn it a quarter clockwise to view"
    return as_file(DISC.rotate(90, expand=True), kind, exif=tags, quality=95)


def cut_out():
    """Its background is black, and fully transparent."""
    pixels = np.array(DISC.convert("RGBA"))
    pixels[pixels[..., 1] == 255] = 0
    return Image.fromarray(pixels)


FILES = {
    "rotated jpeg": (sideways("JPEG"), DISC),
    "rotated webp": (sideways("WEBP"), DISC),
    "alpha": (as_file(cut_out()), DISC),
    "alpha webp": (as_file(cut_out(), "WEBP", lossless=True), DISC),
    "transparent palette": (as_file(cut_out(), "GIF"), DISC),
    "grey": (as_file(GREY, "JPEG"), GREY),
    "grey with alpha": (as_file(cut_out().convert("LA")), GREY),
    "16-bit grey": (as_file(Image.fromarray(np.array(GREY, np.uint16) * 257)), GREY),
    "cmyk": (as_file(DISC.convert("CMYK"), "JPEG", quality=95), DISC),
    "animation": (as_file(DISC, "GIF", save_all=True, append_images=[disc("blue")]), DISC),
    "damaged exif": (as_file(DISC, "JPEG", quality=95, exif=b"Exif\0\0MM\0*\xff\xff"), DISC),
    "avif": (as_file(DISC, "AVIF", quality=95), DISC),
}


async def read(*urls, num_copies=1, **config):
    return await ImageReader(ImageConfig(**config)).read({f"at[{i}]": url for i, url in enumerate(urls)}, num_copies)


@pytest.mark.parametrize("name", FILES)
async def test_a_photo_is_read_as_a_person_sees_it(name):
    data, expected = FILES[name]
    (image,) = await read(data_url(data))
    assert (image.width, image.height) == expected.size
    assert np.abs(np.frombuffer(image.pixels, np.uint8) - np.array(expected.convert("RGB"), int).ravel()).mean() < 4


@pytest.mark.parametrize("kind", ["JPEG", "TIFF"])
@pytest.mark.parametrize("orientation", range(1, 9))
async def test_every_orientation_is_pillows(orientation, kind):
    tags = Image.Exif()
    tags[ExifTags.Base.Orientation] = orientation
    data = as_file(DISC.crop((0, 0, 90, 40)), kind, exif=tags)
    assert (await read(data_url(data)))[0].pixels == ImageOps.exif_transpose(Image.open(io.BytesIO(data))).tobytes()


async def test_a_mistyped_tag_does_not_leave_a_photo_sideways():
    entries = struct.pack(">HHIHH", 274, 3, 1, 6, 0) + struct.pack(">HHI4s", 282, 2, 3, b"72")  # a resolution, as text
    (image,) = await read(data_url(as_file(DISC, "JPEG", exif=b"Exif\0\0MM\0*\0\0\0\x08\0\x02" + entries + bytes(4))))
    assert (image.height, image.width) == DISC.size


async def test_the_digest_follows_the_pixels_however_they_were_written():
    url, white = data_url(PNG), Image.new("RGB", (2, 3), "white")
    wrapped = url[:60] + "\r\n" + url[60:].rstrip("=").replace("+", "%2B").replace("/", "_")
    files = [as_file(DISC, "BMP"), as_file(white), as_file(white.rotate(90, expand=True))]
    digests = [image.digest for image in await read(url, wrapped, *map(data_url, files))]
    assert [digests.index(digest) for digest in digests] == [0, 0, 0, 3, 4]


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        (data_url(b"not an image"), "12 bytes are not an image"),
        (data_url(b""), "0 bytes are not an image"),
        (data_url(PNG[: len(PNG) // 2]), "The PNG cannot be decoded"),
        (data_url(as_file(GREY.convert("F"), "TIFF")), "32-bit samples"),
        (data_url(as_file(DISC, "EPS")), "not an image in JPEG"),
        (data_url(as_file(Image.new("1", (8000, 8000)))), "8000 x 8000 pixels, but the limit is"),
        (data_url(as_file(Image.new("1", (20000, 20000)))), "far too many pixels"),
        ("data:image/png;base64,????", "base64 is broken"),
        ("data:image/png", "must have the form"),
        ("picture.png", "reads data: URLs only"),
    ],
    ids=lambda value: value[:30],
)
async def test_a_bad_image_is_named_with_its_cause(url, cause):
    with pytest.raises(RequestError, match=cause) as refusal:
        await read(data_url(PNG), url)
    assert (refusal.value.param, refusal.value.status) == ("at[1]", 400)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"max_count": 1}, "has 2 images, but the limit is 1"),
        ({"max_pixels": 10_000}, "for all of a request's images. Scale"),
        ({"max_pixels": 20_000, "num_copies": 2}, "once for each of its 2 choices"),
    ],
)
async def test_the_limits_are_for_the_whole_request(options, cause):
    with pytest.raises(RequestError, match=cause):
        await read(data_url(PNG), data_url(PNG), **options)
