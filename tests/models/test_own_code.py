import pytest

from endstop.protocol.errors import ConfigError
from tests.local import serving
from tests.tiny import reference_greedy, save_with_own_code, tiny_model


async def test_code_that_comes_with_a_model_runs_only_if_it_is_trusted(tmp_path):
    folder, body = save_with_own_code(tmp_path / "own"), {"prompt": [5, 6, 7], "max_tokens": 6, "temperature": 0}
    async with serving(folder, tmp_path, trust_remote_code=True) as local:
        reply = await local.post("completions", **body, ignore_eos=True, return_token_ids=True)
    assert reply["choices"][0]["token_ids"] == reference_greedy(tiny_model("llama"), [5, 6, 7], 6)
    with pytest.raises(ConfigError, match="set the model's trust_remote_code"):  # whatever the cache now holds
        await serving(folder, tmp_path).__aenter__()
