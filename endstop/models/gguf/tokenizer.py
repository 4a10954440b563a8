"""Builds a `tokenizers.Tokenizer`, and the settings that transformers keeps beside it, from a GGUF vocabulary."""

from typing import Any

from gguf import TokenType
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from endstop.models.gguf.header import Header
from endstop.models.gguf.pre_tokenizers import read_pre_tokenizer

_SPACE_MARK = "▁"
_SPECIAL_TYPES = (TokenType.CONTROL, TokenType.UNKNOWN)
# The converter keeps only one of a model's end tokens. llama.cpp knows the others by their text.
_END_TOKENS = {"<|eot_id|>", "<|eom_id|>", "<|im_end|>", "<|end|>", "<end_of_turn>", "<|endoftext|>", "<|end_of_text|>"}
_PHI3_KEEPS_SPACE_AFTER = {"<unk>", "<s>", "<|endoftext|>"}


class GGUFTokenizer:
    """A file's tokenizer: byte-level BPE (`gpt2`) or SentencePiece BPE (`llama`)."""

    def __init__(self, header: Header) -> None:
        self._header = header
        self._kind = header.require("tokenizer.ggml.model", str)
        if self._kind not in ("gpt2", "llama"):
            raise header.error(f"its tokenizer is {self._kind}, not gpt2 (byte-level BPE) or llama (SentencePiece)")
        self._tokens: list[str] = header.require("tokenizer.ggml.tokens", list)
        if not all(isinstance(token, str) for token in self._tokens):
            raise header.error("its tokenizer.ggml.tokens are not strings")
        self._types = self._per_token("token_type")
        # The converter pads the vocabulary to the embedding's size, with tokens that must have no text.
        size = 1 + max((index for index, kind in enumerate(self._types) if kind != TokenType.UNUSED), default=-1)
        self._ids = {token: token_id for token_id, token in enumerate(self._tokens[:size])}

    def token_id(self, role: str) -> int | None:
        """Returns the id of the token that the file names for a role, such as `bos` or `padding`."""
        key = f"tokenizer.ggml.{role}_token_id"
        token_id = self._header.get(key, int)
        if token_id in (None, -1, 2**32 - 1):
            return None
        if token_id not in range(len(self._tokens)):
            raise self._header.error(f"its {key} is {token_id}, but it has {len(self._tokens)} tokens")
        return token_id

    def end_ids(self) -> list[int]:
        """Returns every token that ends a reply, with the EOS first."""
        declared = [self.token_id(role) for role in ("eos", "eot", "eom")]
        known = sorted(self._ids[token] for token in _END_TOKENS if token in self._ids)
        return [token_id for token_id in dict.fromkeys([*declared, *known]) if token_id is not None]

    def build(self) -> Tokenizer:
        if self._kind == "gpt2":
            tokenizer, adds_bos = self._byte_level(), read_pre_tokenizer(self._header).adds_bos
        else:
            tokenizer, adds_bos = self._sentencepiece(), True
        tokenizer.add_tokens(self._added_tokens())
        before, after = self._added_to_text("bos", adds_bos), self._added_to_text("eos", False)
        # Roles stand in for the tokens, whose own text could be read as the template's syntax.
        tokenizer.post_processor = processors.TemplateProcessing(
            single=[*before, "$A", *after],
            pair=[*before, "$A", *after, *before, "$B", *after],
            special_tokens=[
                {"id": role, "ids": [self.token_id(role)], "tokens": [self._token(role)]} for role in (*before, *after)
            ],
        )
        return tokenizer

    def settings(self) -> dict[str, Any]:
        """Returns the content of tokenizer_config.json."""
        roles = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding"}
        settings: dict[str, Any] = {"tokenizer_class": "TokenizersBackend", "clean_up_tokenization_spaces": False}
        for name, role in roles.items():
            # transformers makes a special token of whatever is named here, and an old converter may name a plain one.
            token_id = self.token_id(role)
            if token_id is not None and (role in ("bos", "eos") or self._types[token_id] in _SPECIAL_TYPES):
                settings[name] = self._tokens[token_id]
        names = self._header.get("tokenizer.chat_templates", list) or []
        keys = {"default": "tokenizer.chat_template"} | {name: f"tokenizer.chat_template.{name}" for name in names}
        templates = {name: text for name, key in keys.items() if (text := self._header.get(key, str))}
        if templates.keys() == {"default"}:
            settings["chat_template"] = templates["default"]
        elif templates:
            settings["chat_template"] = [{"name": name, "template": text} for name, text in templates.items()]
        return settings

    def _token(self, role: str) -> str | None:
        token_id = self.token_id(role)
        return None if token_id is None else self._tokens[token_id]

    def _added_to_text(self, role: str, default: bool) -> list[str]:
        """Returns `[role]` if encoding adds that token to a text, and `[]` if not."""
        is_added = self._header.get(f"tokenizer.ggml.add_{role}_token", bool)
        if is_added is None:
            is_added = default
        return [role] if is_added and self.token_id(role) is not None else []

    def _per_token(self, name: str) -> list[Any]:
        values = self._header.require(f"tokenizer.ggml.{name}", list)
        if len(values) != len(self._tokens):
            raise self._header.error(f"it has {len(self._tokens)} tokens, but {len(values)} of tokenizer.ggml.{name}")
        return values

    def _added_tokens(self) -> list[AddedToken]:
        # Phi-3's markers swallow the white space after them, which the file does not record.
        is_phi3 = self._kind == "llama" and self._header.architecture == "phi3"
        added = []
        for token, token_id in self._ids.items():
            is_special = self._types[token_id] in _SPECIAL_TYPES or token in _END_TOKENS
            if is_special or self._types[token_id] == TokenType.USER_DEFINED:
                strips = is_phi3 and token not in _PHI3_KEEPS_SPACE_AFTER
                added.append(AddedToken(token, special=is_special, normalized=False, rstrip=strips))
        return added

    def _byte_level(self) -> Tokenizer:
        kind = read_pre_tokenizer(self._header)
        merges = []
        for merge in self._header.require("tokenizer.ggml.merges", list):
            left, _, right = merge.partition(" ")
            if not (left in self._ids and right in self._ids and left + right in self._ids):
                raise self._header.error(f"its merge {merge!r} is of tokens that its vocabulary lacks")
            merges.append((left, right))
        tokenizer = Tokenizer(models.BPE(self._ids, merges, ignore_merges=kind.ignores_merges))
        if kind.is_nfc:
            tokenizer.normalizer = normalizers.NFC()
        splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in kind.patterns]
        to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*splits, to_bytes])
        tokenizer.decoder = decoders.ByteLevel()
        return tokenizer

    def _sentencepiece(self) -> Tokenizer:
        unknown = next((token for token, index in self._ids.items() if self._types[index] == TokenType.UNKNOWN), None)
        model = models.BPE(self._ids, self._merges_by_score(), unk_token=unknown, fuse_unk=True, byte_fallback=True)
        tokenizer = Tokenizer(model)
        steps = [decoders.Replace(_SPACE_MARK, " "), decoders.ByteFallback(), decoders.Fuse()]
        mark_spaces = normalizers.Replace(" ", _SPACE_MARK)
        if self._header.get("tokenizer.ggml.add_space_prefix", bool) is False:
            tokenizer.normalizer = mark_spaces
        else:
            steps.append(decoders.Strip(" ", 1, 0))
            if "[INST]" in self._ids:  # Mistral's templates write the space after a marker themselves
                tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(_SPACE_MARK, prepend_scheme="first", split=False)
            else:
                tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend(_SPACE_MARK), mark_spaces])
        tokenizer.decoder = decoders.Sequence(steps)
        return tokenizer

    def _merges_by_score(self) -> list[tuple[str, str]]:
        """Returns BPE's merges. SentencePiece has none: it joins the two neighbours that make the best-scored piece."""
        scores = self._per_token("scores")
        pieces = [token for token, token_id in self._ids.items() if self._types[token_id] == TokenType.NORMAL]
        splits = ((piece[:cut], piece[cut:]) for piece in pieces for cut in range(1, len(piece)))
        merges = [(left, right) for left, right in splits if left in self._ids and right in self._ids]

        def rank(merge: tuple[str, str]) -> tuple[float, bool, int]:
            # Runs of spaces share one score. SentencePiece then joins the leftmost pair, so a run grows from its start.
            piece = "".join(merge)
            is_spaces = not piece.strip(_SPACE_MARK)
            return -scores[self._ids[piece]], is_spaces, -len(merge[0]) if is_spaces else 0

        return sorted(merges, key=rank)
