"""Splits a vision-language model into a plain decoder and an encoder that turns images into its embeddings."""

import asyncio
import threading
from collections import OrderedDict
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import torch
import transformers

from endstop.engines.native.batch import Floats
from endstop.engines.native.onednn import speed_up_linears
from endstop.protocol.errors import RequestError
from endstop.protocol.messages import Image

ProcessImages = Callable[[Sequence[Image]], dict[str, torch.Tensor]]

# The supported models, whose image tokens are ordinary positions. Others add 2D positions, or let those see ahead.
VISION_CLASSES = {"Idefics3ForConditionalGeneration", "Idefics3Model", "LlavaForConditionalGeneration", "LlavaModel"}
_CACHE_BYTES = 256 << 20


def no_images_error(param: str) -> RequestError:
    """Returns the error for a request that has images when this engine cannot take them."""
    message = "This model's replica cannot take images: the native engine sees through Idefics 3 and LLaVA alone."
    return RequestError(f"{message} Set its engine to vllm.", param, "unsupported_parameter")


def detach_decoder(model: Any) -> Any:
    """Moves the language model out of `model`, and returns it as a text-only causal LM.

    Only `get_image_features` works on `model` afterwards.
    """
    decoder = model.get_decoder()
    with torch.device("meta"):
        shell = transformers.AutoModelForCausalLM.from_config(decoder.config)
    shell.model, shell.lm_head = decoder, model.lm_head
    name = next(name for name, child in model.model.named_children() if child is decoder)
    setattr(model.model, name, None)
    model.lm_head = None
    return shell.eval()


class ImageEncoder:
    """Runs the vision tower on a thread of its own, so that decoding goes on, and keeps an LRU cache of its results."""

    def __init__(self, model: Any, process: ProcessImages) -> None:
        self.token_id: int = model.config.image_token_id
        self._model = model
        speed_up_linears(model)
        self._process = process
        self._thread = ThreadPoolExecutor(1, "vision")
        self._lock = threading.Lock()
        self._cache: OrderedDict[bytes, Floats] = OrderedDict()  # least recently used first

    async def encode(self, image: Image) -> Floats:
        """Returns the image's embeddings, as [image tokens, hidden]."""
        if (features := self._cached(image)) is not None:
            return features
        return await asyncio.wrap_future(self._thread.submit(self._encode, image))

    def close(self) -> None:
        self._thread.shutdown(cancel_futures=True)

    def _cached(self, image: Image) -> Floats | None:
        with self._lock:
            if image.digest in self._cache:
                self._cache.move_to_end(image.digest)
            return self._cache.get(image.digest)

    @torch.inference_mode()
    def _encode(self, image: Image) -> Floats:
        if (features := self._cached(image)) is not None:  # a request ahead in the queue had it too
            return features
        tensors = {name: tensor.to(self._model.device) for name, tensor in self._process([image]).items()}
        tensors["pixel_values"] = tensors["pixel_values"].to(self._model.dtype)
        output = self._model.get_image_features(**tensors, return_dict=True)
        features = np.asarray(torch.cat(list(output.pooler_output)).float().cpu())
        with self._lock:
            self._cache[image.digest] = features
            while sum(each.nbytes for each in self._cache.values()) > _CACHE_BYTES:
                self._cache.popitem(last=False)
        return features
