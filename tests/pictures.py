"""Pictures drawn for the tests, and the parts that carry them."""

import base64
import io

from PIL import Image, ImageDraw

ONE_TILE = {"size": {"longest_edge": 512}}  # SmolVLM would cut every picture into as many as 17


def disc(colour, size=(96, 64)):
    picture = Image.new("RGB", size, "white")
    ImageDraw.Draw(picture).ellipse((8, 8, size[1] - 8, size[1] - 8), colour)
    return picture


def as_file(picture, kind="PNG", **options):
    picture.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def data_url(data):
    return "data:image/png;base64," + base64.b64encode(data).decode()


def content(parts):
    """From strings and pictures."""
    return [
        {"type": "text", "text": part}
        if isinstance(part, str)
        else {"type": "image_url", "image_url": {"url": data_url(as_file(part)), "detail": "auto"}}
        for part in parts
    ]


def chat_body(parts, max_tokens=8, **fields):
    messages = [{"role": "user", "content": content(parts)}]
    return {"messages": messages, "max_tokens": max_tokens, "temperature": 0, "return_token_ids": True} | fields
