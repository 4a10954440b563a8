import pytest
import transformers
from hypothesis import given
from hypothesis import strategies as st

from endstop.models.tokenizers.detokenizer import Detokenizer, detokenize
from endstop.models.tokenizers.loading import read_vocabulary
from tests.tiny import save_checkpoint, sentencepiece_tokenizer, tiny_model

SENTENCEPIECE = sentencepiece_tokenizer()


def pieces(vocabulary, token_ids, starts_text=True):
    return list(map(Detokenizer(vocabulary, True, starts_text).add, token_ids))


@given(token_ids=st.lists(st.integers(0, 49151) | st.integers(0, 300)), skip=st.booleans())
def test_any_tokens_decode_as_the_tokenizer_decodes_them(small_tokenizer, small_vocabulary, token_ids, skip):
    assert detokenize(small_vocabulary, token_ids, skip) == small_tokenizer.decode(token_ids, skip_special_tokens=skip)


def test_characters_that_span_tokens_come_out_whole(small_tokenizer, small_vocabulary):
    text = "naïve 你好 🦜🧑‍🚀!"
    streamed = pieces(small_vocabulary, small_tokenizer.encode(text))
    assert "" in streamed
    assert "".join(streamed) == text


@given(st.lists(st.sampled_from(["one", "two", " ", "  ", "hello", "\n", "é", "🦜", "<added>"])).map("".join))
def test_no_space_is_lost_with_a_sentencepiece_tokenizer(tiny_vocabulary, text):
    token_ids = SENTENCEPIECE.encode(text)
    assert "".join(pieces(tiny_vocabulary, token_ids)) == SENTENCEPIECE.decode(token_ids, skip_special_tokens=True)


def test_a_continuation_keeps_its_leading_space(tiny_vocabulary):
    token_ids = SENTENCEPIECE.encode("one two three")
    assert pieces(tiny_vocabulary, token_ids[2:], starts_text=False) == [" two", " three"]


def test_the_vocabulary_counts_added_tokens_and_not_surplus_logits(tiny_vocabulary):
    assert tiny_vocabulary.size == len(SENTENCEPIECE) < 600
    assert pieces(tiny_vocabulary, SENTENCEPIECE.convert_tokens_to_ids(["<added>", "ünï", "</s>"])) == [
        "<added>",
        "ünï",
        "",
    ]
    assert (tiny_vocabulary.special_ids, tiny_vocabulary.end_ids) == ({0, 1, 2}, {2})


@pytest.mark.parametrize(("num_logits", "size"), [(49200, 49153), (49152, 49152)])
def test_an_added_token_of_a_byte_level_tokenizer_is_plain_text(small_folder, tmp_path, num_logits, size):
    tokenizer = transformers.AutoTokenizer.from_pretrained(small_folder)
    tokenizer.add_tokens(["<café>"])
    model = tiny_model("llama", vocab_size=num_logits)
    model.generation_config.eos_token_id = [0, 7]
    vocabulary = read_vocabulary(save_checkpoint(tmp_path, model, tokenizer))
    assert (vocabulary.size, vocabulary.end_ids) == (size, {0, 2, 7})
    assert detokenize(vocabulary, range(49152, size)) == "<café>" * (size - 49152)
