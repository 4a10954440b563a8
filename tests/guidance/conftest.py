import pytest

from endstop.guidance import TokenizerInfo


@pytest.fixture(scope="session")
def small_info(small_folder):
    return TokenizerInfo.from_pretrained(small_folder)


@pytest.fixture(scope="session")
def tiny_info(tiny_folder):
    """SentencePiece-style, and mostly single bytes."""
    return TokenizerInfo.from_pretrained(tiny_folder)


@pytest.fixture(params=["small", "tiny"])
def info(request):
    return request.getfixturevalue(f"{request.param}_info")
