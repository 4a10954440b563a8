import pytest

from benchmarks.guiding import load_lexicon


@pytest.fixture(scope="session")
def small_lexicon(small_folder):
    return load_lexicon(small_folder)


@pytest.fixture(scope="session")
def tiny_lexicon(tiny_folder):
    """SentencePiece-style, and mostly single bytes."""
    return load_lexicon(tiny_folder)


@pytest.fixture(params=["small", "tiny"])
def lexicon(request):
    return request.getfixturevalue(f"{request.param}_lexicon")
