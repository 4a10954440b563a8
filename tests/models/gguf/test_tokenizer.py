"""The tokenizer that is read from a file, against the tokenizers that such files are converted from."""

import json
import subprocess
import sys

import pytest
import transformers
from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers
from transformers.convert_slow_tokenizer import TikTokenConverter

from endstop.models.checkpoint import Checkpoint
from endstop.models.tokenizers.loading import load_tokenizer, read_vocabulary
from tests.tiny import sentencepiece_tokenizer, tiny_model
from tests.tiny_gguf import save_gguf

TEXTS = [
    "hello world",
    "one 1234567 x22 3.14159 ½٣²",
    "a  b   c    1\t\td \n\n  e\r\n/f.\n/  ",
    "I'm sure they'LL say it's HTTPServer's camelCase",
    "日本語のテキスト、🙂👩‍👩‍👧 cafe\u0301 café",
]
TEKKEN = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+|"
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*|"
    r"\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
GPT_4O = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+(?i:'s|'t|'re|'ve|'m|'ll|'d)?|"
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*(?i:'s|'t|'re|'ve|'m|'ll|'d)?|"
    r"\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def split_by(pattern):
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    return pre_tokenizers.Sequence([pre_tokenizers.Split(Regex(pattern), "isolated"), to_bytes])


def original_pre_tokenizer(name):
    gpt2 = pre_tokenizers.ByteLevel(add_prefix_space=False)
    return {
        "gpt-2": gpt2,
        "smollm": pre_tokenizers.Sequence([pre_tokenizers.Digits(individual_digits=True), gpt2]),
        "qwen2": transformers.Qwen2Tokenizer().backend_tokenizer.pre_tokenizer,
        "tekken": split_by(TEKKEN),
        "gpt-4o": split_by(GPT_4O),
    }.get(name, split_by(TikTokenConverter().pattern))


def byte_level_tokenizer(name, **options):
    """Its merges are learnt from unsplit text, so any split in the wrong place changes the ids."""
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=380, initial_alphabet=alphabet, show_progress=False)
    backend.train_from_iterator([text[index : index + 2] for text in TEXTS for index in range(len(text))], trainer)
    backend.pre_tokenizer, backend.decoder = original_pre_tokenizer(name), decoders.ByteLevel()
    if name == "qwen2":
        backend.normalizer = normalizers.NFC()
    tokenizer = transformers.TokenizersBackend(tokenizer_object=backend, eos_token="<|stop|>", **options)
    tokenizer.add_tokens(["<think>"])
    return tokenizer


def derive(tmp_path, tokenizer, model_type="llama", **values):
    metadata = {f"tokenizer.ggml.{key}": value for key, value in values.items()}
    path = save_gguf(tmp_path / "model.gguf", tiny_model(model_type, vocab_size=400), tokenizer, metadata=metadata)
    return Checkpoint(str(path)).metadata_folder()


@pytest.mark.parametrize("name", ["gpt-2", "smollm", "qwen2", "llama-bpe", "dbrx", "smaug-bpe", "tekken", "gpt-4o"])
def test_byte_level_bpe_gives_the_originals_ids(tmp_path, name):
    original = byte_level_tokenizer(name)
    original.backend_tokenizer.model.ignore_merges = name in ("llama-bpe", "smaug-bpe", "tekken")
    # For a Qwen 2, AutoTokenizer would put in Qwen's own pre-tokenizer.
    tokenizer = load_tokenizer(derive(tmp_path, original, "qwen2", pre=name))
    assert tokenizer.get_vocab() == original.get_vocab()
    for text in [*TEXTS, "a<think> b<|stop|>\n"]:
        token_ids = original.encode(text)
        assert tokenizer.encode(text) == token_ids
        assert tokenizer.decode(token_ids, True) == original.decode(token_ids, True)


@pytest.mark.parametrize("has_prefix", [True, False])
def test_sentencepiece_gives_the_originals_ids(tmp_path, has_prefix):
    original = sentencepiece_tokenizer()
    steps = [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]  # as in Llama 2's tokenizer.json, and Gemma's
    backend = Tokenizer.from_str(original.backend_tokenizer.to_str().replace('"normalized":true', '"normalized":false'))
    backend.pre_tokenizer, backend.normalizer = None, normalizers.Sequence(steps if has_prefix else steps[1:])
    tokenizer = load_tokenizer(derive(tmp_path, original, add_space_prefix=has_prefix))
    for text in [*TEXTS, " hello", "one</s>two <added> three"]:
        assert tokenizer.encode(text) == backend.encode(text).ids
    for text in [*TEXTS, " hello"]:
        assert tokenizer.decode(tokenizer.encode(text), skip_special_tokens=True) == text


def test_mistrals_markers_get_no_second_space(tmp_path):
    original = sentencepiece_tokenizer()
    original.add_tokens(["[INST]"], special_tokens=True)
    text = "[INST] hello[INST]world"
    assert load_tokenizer(derive(tmp_path, original)).encode(text) == original.encode(text)


def test_phi3s_markers_swallow_the_white_space_after_them(tmp_path):
    tokenizer = load_tokenizer(derive(tmp_path, sentencepiece_tokenizer(), "phi3"))
    assert tokenizer.encode("<added>\nhello") == tokenizer.convert_tokens_to_ids(["<s>", "<added>", "▁hello"])


def test_sentencepiece_joins_the_best_scored_piece_first_and_spaces_from_the_left(tmp_path):
    pieces = {"a": -9, "b": -9, "c": -9, "▁": -9, "ab": -2, "bc": -1, "▁▁": -5, "▁▁▁▁": -5, "▁▁▁": -5}
    values = {"tokens": list(pieces), "scores": [float(each) for each in pieces.values()], "token_type": [1] * 9}
    tokenizer = load_tokenizer(derive(tmp_path, None, bos_token_id=None, eos_token_id=None, **values))
    assert tokenizer.tokenize("abc     ") == ["▁", "a", "bc", "▁▁▁▁", "▁"]


def test_every_end_token_ends_a_reply_and_padding_has_no_text(tmp_path):
    original = byte_level_tokenizer("gpt-2", extra_special_tokens=["<|im_end|>", "<|turn|>", "<|other|>"])
    stop, im_end, turn, other = original.convert_tokens_to_ids(["<|stop|>", "<|im_end|>", "<|turn|>", "<|other|>"])
    vocabulary = read_vocabulary(derive(tmp_path, original, eot_token_id=turn))
    assert vocabulary.end_ids == {stop, im_end, turn}
    assert vocabulary.special_ids == {stop, im_end, turn, other}
    assert vocabulary.size == len(original) < 400


def test_named_chat_templates_are_kept(tmp_path):
    metadata = {"tokenizer.chat_templates": ["tool_use"], "tokenizer.chat_template.tool_use": "tools"}
    path = save_gguf(tmp_path / "model.gguf", tiny_model("llama"), sentencepiece_tokenizer("plain"), metadata=metadata)
    tokenizer = load_tokenizer(Checkpoint(str(path)).metadata_folder())
    assert tokenizer.chat_template == {"default": "plain", "tool_use": "tools"}


def test_the_tokenizer_and_its_chat_template_are_read_without_torch(tmp_path, assets, monkeypatch):
    original = sentencepiece_tokenizer("{{ messages[0].content }}{{ eos_token }}")
    path = save_gguf(tmp_path / "model.gguf", tiny_model("llama"), original)
    script = f"""
from endstop.models.light_imports import block_torch_import
block_torch_import()
from endstop.models.checkpoint import Checkpoint
from endstop.models.tokenizers.loading import load_tokenizer, read_vocabulary
folder = Checkpoint({str(path)!r}).metadata_folder()
token_ids = load_tokenizer(folder).apply_chat_template([dict(role="user", content="hello")], return_dict=False)
print([token_ids, list(read_vocabulary(folder).end_ids)])
"""
    monkeypatch.setenv("HF_ASSETS_CACHE", str(assets))
    output = subprocess.run([sys.executable, "-c", script], capture_output=True, check=True).stdout
    assert json.loads(output) == [original.convert_tokens_to_ids(["▁hello", "</s>"]), [2]]
