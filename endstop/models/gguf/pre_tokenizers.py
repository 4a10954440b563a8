"""How each byte-level BPE tokenizer splits text into words. A GGUF file holds only a name for that."""

from dataclasses import dataclass

from endstop.models.gguf.header import Header

_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_DIGIT, _THREE_DIGITS = r"\p{N}", r"\p{N}{1,3}"


def _cl100k(number: str) -> str:
    return "|".join([_CONTRACTION, _LEAD + r"\p{L}+", number, r" ?[^\s\p{L}\p{N}]+[\r\n]*", _SPACES])


def _o200k(number: str, suffix: str) -> str:
    words = [f"{_LEAD}{_UPPER}*{_LOWER}+{suffix}", f"{_LEAD}{_UPPER}+{_LOWER}*{suffix}"]
    return "|".join([*words, number, r" ?[^\s\p{L}\p{N}]+[\r\n/]*", _SPACES])


@dataclass(frozen=True, slots=True)
class PreTokenizer:
    """The settings that a value of `tokenizer.ggml.pre` stands for."""

    patterns: tuple[str, ...]  # each splits the pieces that the one before it left
    ignores_merges: bool = False  # a word that is in the vocabulary is one token, whatever the merges would make
    adds_bos: bool = False  # unless the file says otherwise
    is_nfc: bool = False


_KINDS = {
    ("llama-bpe", "llama3", "llama-v3"): PreTokenizer((_cl100k(_THREE_DIGITS),), ignores_merges=True, adds_bos=True),
    ("smaug-bpe",): PreTokenizer((_cl100k(_THREE_DIGITS),), ignores_merges=True),  # SmolLM3
    ("dbrx",): PreTokenizer((_cl100k(_THREE_DIGITS),)),  # Granite 4 and Phi-4
    ("qwen2", "deepseek-r1-qwen"): PreTokenizer((_cl100k(_DIGIT),), is_nfc=True),
    ("smollm", "refact", "starcoder"): PreTokenizer((_DIGIT, _GPT2)),
    ("tekken", "pixtral"): PreTokenizer((_o200k(_DIGIT, ""),), ignores_merges=True, adds_bos=True),
    ("gpt-4o",): PreTokenizer((_o200k(_THREE_DIGITS, f"{_CONTRACTION}?"),)),
    ("gpt-2", "phi-2", "granite-docling"): PreTokenizer((_GPT2,)),
    ("default",): PreTokenizer((r"[\p{P}$+<=>^~|]+", _GPT2, r"\p{N}+", "[0-9]{3}")),
}
_BY_NAME = {name: kind for names, kind in _KINDS.items() for name in names}


def read_pre_tokenizer(header: Header) -> PreTokenizer:
    """Returns the file's pre-tokenizer. None is guessed, since a wrong one spoils the replies without any error."""
    name = header.get("tokenizer.ggml.pre", str)
    if not name:
        raise header.error("it does not name its pre-tokenizer (tokenizer.ggml.pre). Convert the model again")
    if name not in _BY_NAME:
        raise header.error(f"its pre-tokenizer is {name}, not one of {', '.join(sorted(_BY_NAME))}")
    return _BY_NAME[name]
