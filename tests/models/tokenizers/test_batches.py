import pytest
import transformers
from hypothesis import given
from hypothesis import strategies as st

from endstop.models.tokenizers.batches import BatchEncoder


@pytest.fixture(scope="module", params=["ranker", "classifier", "vision"])
def pair(request, real_folders):
    folder = real_folders[request.param]
    return BatchEncoder(folder), transformers.AutoTokenizer.from_pretrained(folder)


@given(st.lists(st.integers(1, 20), min_size=1, max_size=2), st.integers(21, 45))
def test_texts_are_joined_and_cut_as_the_tokenizer_does(pair, counts, length):
    encoder, tokenizer = pair
    texts = [
        " ".join(f"{word} {index}" if index % 4 else word for index in range(count))
        for word, count in zip("ab", counts, strict=False)
    ]
    tokens = encoder.tokenize(texts, length)
    ours = encoder.join([tokens[text] for text in texts], length - encoder.num_special_tokens(len(texts)), True)
    theirs = tokenizer(*texts, truncation=True, max_length=length)
    assert list(ours.token_ids) == theirs["input_ids"]
    assert (list(ours.type_ids) or [0] * len(ours.token_ids)) == theirs.get("token_type_ids", [0] * len(ours.token_ids))
