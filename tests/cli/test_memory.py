import json

import pytest

from endstop.config.server import parse_config
from endstop.protocol.errors import ConfigError
from endstop_cli import memory


@pytest.fixture
def check(tmp_path, monkeypatch):
    """Checks a checkpoint of 14 billion weights, of which only the index is here, on a machine with so many GiB."""

    def check(gib, model_type="llama", **settings):
        monkeypatch.setattr(memory, "_memory_bytes", lambda: gib << 30)
        (tmp_path / "config.json").write_text(json.dumps({"model_type": model_type, "dtype": "bfloat16"}))
        (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"metadata": {"total_size": 28 * 10**9}}))
        (tmp_path / "tokenizer.json").touch()
        memory.check_memory(
            parse_config({"models": [{"id": str(tmp_path), "name": "big", "device": "cpu"} | settings]})
        )

    return check


@pytest.mark.parametrize(
    ("gib", "model_type", "message"),
    [
        (16, "llama", "big needs 26.1 GiB .* 16.0 GiB leave 15.0 GiB .* dtype: int8 it would take 13.9 GiB"),
        (12, "llama", "dtype: int4 it would take 7.3 GiB"),
        (8, "llama", "up to 13.4 billion weights"),
        (32, "gpt_neox", "needs 52.2 GiB .* dtype: bfloat16 it would take 26.1 GiB"),
    ],
)
def test_a_model_that_cannot_fit_is_refused_with_what_would(check, gib, model_type, message):
    with pytest.raises(ConfigError, match=message):
        check(gib, model_type)


def test_the_advice_is_enough_and_a_model_on_a_gpu_is_not_counted(check):
    assert [check(16, dtype="int8"), check(32), check(8, device="cuda")] == [None] * 3
