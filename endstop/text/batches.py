"""Texts and pairs of texts to token ids, many at once, for pooling models."""

import copy
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from endstop.messages import PoolingInput
from endstop.text.vocabulary import load_tokenizer

Text = str | tuple[str, str]


class BatchEncoder:
    def __init__(self, folder: Path) -> None:
        tokenizer = load_tokenizer(folder)
        self._has_types = "token_type_ids" in tokenizer.model_input_names
        self._side = tokenizer.truncation_side
        self._whole = tokenizer.backend_tokenizer
        self._whole.no_truncation()
        self._whole.no_padding()
        self._cutting, self._lock = copy.deepcopy(self._whole), threading.Lock()  # its length is a setting

    def num_special_tokens(self, is_pair: bool) -> int:
        return int(self._whole.num_special_tokens_to_add(is_pair))

    def encode(self, texts: Sequence[Text], add_special_tokens: bool) -> list[PoolingInput]:
        return [self._input(each) for each in self._whole.encode_batch_fast(list(texts), False, add_special_tokens)]

    def encode_cut(self, text: Text, add_special_tokens: bool, length: int) -> PoolingInput:
        """The special tokens stay, and of a pair the longer text is cut first."""
        with self._lock:
            self._cutting.enable_truncation(length, direction=self._side)
            return self._input(self._cutting.encode_batch_fast([text], False, add_special_tokens)[0])

    def shorten(self, text: str, num_characters: int) -> str:
        return text[:num_characters] if self._side == "right" else text[-num_characters:]

    def _input(self, encoding: Any) -> PoolingInput:
        types = encoding.type_ids if self._has_types else []
        return PoolingInput(tuple(encoding.ids), tuple(types) if any(types) else ())
