import pytest
from huggingface_hub import constants


@pytest.fixture(autouse=True)
def assets(tmp_path, monkeypatch):
    """Keeps derived folders out of the user's cache."""
    folder = tmp_path / "assets"
    monkeypatch.setattr(constants, "HF_ASSETS_CACHE", str(folder))
    return folder
