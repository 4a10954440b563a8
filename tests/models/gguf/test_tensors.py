import gguf
import numpy as np
import pytest
from gguf import GGMLQuantizationType

from endstop import ConfigError
from endstop.models.gguf.tensors import GGUFTensors
from tests.tiny import tiny_model
from tests.tiny_gguf import save_gguf, write_gguf

KEYS = "model.layers.1.self_attn.k_proj.weight"


@pytest.fixture
def small(tmp_path):
    metadata = {"general.architecture": "llama", "strings": ["a", "bc"], "numbers": [1.0, 2.0]}
    return write_gguf(tmp_path / "small.gguf", metadata, {"output_norm.weight": np.arange(8.0)})


@pytest.mark.parametrize("type", [GGMLQuantizationType.Q4_0, GGMLQuantizationType.Q8_0, GGMLQuantizationType.BF16])
def test_any_range_of_rows_is_the_blocks_of_those_rows_in_transformers(tmp_path, type):
    model = tiny_model("llama", hidden_size=64, tie_word_embeddings=True)
    tensors = GGUFTensors(save_gguf(tmp_path / "model.gguf", model, type=type))
    assert "lm_head.weight" not in tensors
    for name in (KEYS, "model.layers.0.self_attn.q_proj.weight", "model.embed_tokens.weight"):
        blocks = gguf.quantize(model.state_dict()[name].numpy(), type)
        assert tensors.type(name) == type
        for start, stop in [(0, len(blocks)), (3, 4), (7, 21), (5, 5)]:
            np.testing.assert_array_equal(tensors.read_rows(name, start, stop), blocks[start:stop], strict=True)
    with pytest.raises(IndexError, match="has 32 rows"):
        tensors.read_rows(KEYS, 30, 33)


def test_a_file_that_is_cut_anywhere_says_so(small):
    data = small.read_bytes()
    assert GGUFTensors(small).read_vector("model.norm.weight").tolist() == list(range(8))
    for size in range(len(data)):
        small.write_bytes(data[:size])
        with pytest.raises(ConfigError, match=f"cut short .* at {size} bytes"):
            GGUFTensors(small)


def test_a_damaged_header_raises_nothing_but_a_config_error(small):
    data, num_refused = small.read_bytes(), 0
    for index in range(len(data)):
        small.write_bytes(data[:index] + b"\xff" + data[index + 1 :])
        try:
            GGUFTensors(small)
        except ConfigError:
            num_refused += 1
    assert num_refused > len(data) // 2


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (b"<!doctype html>", "web page"),
        (b"tjgg\x03\0\0\0", "GGML's older format"),
        (b"plain text", "not a GGUF file: it starts with b'plain te'"),
        (b"GGUF\x01\0\0\0", "version 1"),
        (b"GGUF\0\0\0\x03", "big-endian"),
    ],
)
def test_a_foreign_file_is_told_what_it_is(small, data, cause):
    small.write_bytes(data)
    with pytest.raises(ConfigError, match=cause):
        GGUFTensors(small)


def test_a_file_that_changes_between_reads_is_refused(small):
    tensors = GGUFTensors(small)
    small.write_bytes(small.read_bytes()[:-4])
    with pytest.raises(ConfigError, match="changed while it was being read"):
        tensors.read_vector("model.norm.weight")
