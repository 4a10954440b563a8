"""`endstop.guidance` as someone outside the server uses it. llguidance's own helpers read the bitmask."""

import json
import re
import shutil
import subprocess
import sys

import llguidance.numpy
import numpy as np
import pydantic
import pytest
import torch

from benchmarks.server import SMALL_MODEL
from endstop import ConfigError, RequestError
from endstop.guidance import BudgetError, TokenizerInfo, compile_constraint
from endstop.models.tokenizers.loading import read_vocabulary
from tests.guidance.driving import assert_valid


class City(pydantic.BaseModel):
    history: str
    is_capital: bool


def decode(guide, info, seed):
    """A decoding loop that uses only the fixed interface, over random logits."""
    random, token_ids = np.random.default_rng(seed), []
    bitmask = llguidance.numpy.allocate_token_bitmask(1, info.vocab_size)
    while not guide.is_finished:
        logits = random.random((1, info.vocab_size), np.float32)
        guide.fill_bitmask(bitmask[0])
        llguidance.numpy.apply_token_bitmask_inplace(logits, bitmask)
        if guide.accept(token_id := logits.argmax()):
            token_ids.append(token_id)
    return b"".join(info.content[each] for each in token_ids).decode(), len(token_ids)


@pytest.mark.parametrize("spare", [0, 1, 9])
@pytest.mark.parametrize(
    ("arguments", "check"),
    [
        ({"json_schema": City}, City.model_validate_json),
        ({"json_schema": json.dumps(City.model_json_schema()), "json_style": "spaced"}, re.compile('.*": ').match),
        ({"regex": r"[a-z]+@\d{3}"}, re.compile(r"[a-z]+@\d{3}").fullmatch),
        ({"choice": ("yes, indeed", "no")}, ["yes, indeed", "no"].count),
        ({"grammar": 'start: "<" /[0-9]+/ ">"'}, re.compile(r"<\d+>").fullmatch),
    ],
)
def test_a_loop_over_the_bitmask_ends_with_a_valid_reply_in_its_budget(info, arguments, check, spare):
    constraint = compile_constraint(info, **arguments)
    guide = constraint.guide(max_tokens=constraint.required_tokens + spare)
    text, count = decode(guide, info, seed=spare)
    assert check(text)
    assert (guide.is_complete, count <= constraint.required_tokens + spare) == (True, True)


def test_closed_at_names_what_was_cut_and_can_be_read_twice(small_info):
    guide = compile_constraint(small_info, json_schema=City).guide(max_tokens=24)
    assert_valid(decode(guide, small_info, seed=0)[0], City.model_json_schema())
    assert guide.closed_at[:1] == guide.closed_at[:1] == ["/history"]


@pytest.mark.parametrize("arguments", [{"regex": "a+"}, {"json_schema": {"type": "integer"}}])
def test_a_token_outside_the_mask_is_refused_and_flags_nothing(tiny_info, arguments):
    guide = compile_constraint(tiny_info, **arguments).guide(5)
    for token_id in (tiny_info.content.index(b"!"), *tiny_info.end_ids, -1, tiny_info.vocab_size):
        assert not guide.accept(token_id)
    assert (guide.closed_at, guide.is_finished) == ([], False)


def test_a_finished_guide_allows_only_the_end_in_a_row_of_any_kind_and_width(tiny_info):
    guide, letter = compile_constraint(tiny_info, regex="a+").guide(), tiny_info.content.index(b"a")
    assert [guide.accept(each) for each in (letter, *tiny_info.end_ids, letter)] == [True, True, False]
    guide.fill_bitmask(row := torch.full((40,), -1, dtype=torch.int32))
    assert row.tolist() == [1 << tiny_info.end_ids[0]] + [0] * 39
    for bad in (np.zeros(3, np.int32), np.zeros(40, np.int64), np.zeros((40, 40), np.int32)):
        with pytest.raises(ValueError, match=r"must be int32\[10\]"):
            guide.fill_bitmask(bad)


def test_a_short_budget_is_refused_with_one_that_is_enough(tiny_info):
    constraint = compile_constraint(tiny_info, json_schema=City)
    with pytest.raises(BudgetError, match="max_tokens is 3") as refusal:
        constraint.guide(3)
    assert refusal.value.required_tokens == constraint.required_tokens


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({}, "has none"),
        ({"regex": "a", "choice": ["a"]}, "has regex and choice"),
        ({"choice": "yes"}, "list of one or more strings"),
        ({"json_schema": "{"}, "not valid JSON"),
        ({"json_schema": [1]}, "must be a JSON Schema"),
        ({"json_schema": {}, "json_style": "pretty"}, "json_style"),
        ({"regex": 5}, "must be a string"),
        ({"json_schema": {"enum": {1, 2}}}, "json_schema cannot be written as JSON.*set"),
        ({"json_schema": {"const": float("nan")}}, "json_schema cannot be written as JSON.*float"),
        ({"choice": ["\ud800"]}, "choice cannot be written as JSON in UTF-8"),
    ],
)
def test_a_bad_argument_is_named(tiny_info, arguments, cause):
    with pytest.raises(RequestError, match=cause):
        compile_constraint(tiny_info, **arguments)


def test_a_models_name_is_no_tokenizer():
    with pytest.raises(TypeError, match="info is a str, but must be a TokenizerInfo"):
        compile_constraint("org/model", regex="a")


def test_the_files_give_the_vocabulary_that_transformers_gives(
    tiny_folder, small_folder, real_folders, small_tokenizer
):
    for folder in (tiny_folder, small_folder, real_folders["vision"]):
        assert TokenizerInfo.from_pretrained(folder).vocabulary == read_vocabulary(folder)
    assert TokenizerInfo.from_tokenizer(small_tokenizer).vocabulary == read_vocabulary(small_folder)
    assert small_tokenizer.encode("<|im_end|>") == [2], "the caller's tokenizer must keep its settings"


def test_a_folder_with_no_tokenizer_is_named(tiny_folder, tmp_path):
    shutil.copy(tiny_folder / "config.json", tmp_path)
    with pytest.raises(ConfigError, match=f"{tmp_path}: found no tokenizer.json"):
        TokenizerInfo.from_pretrained(tmp_path)


def test_it_works_from_a_hub_id_without_importing_ray_or_torch(small_folder):
    code = f"""
import sys
from endstop.guidance import TokenizerInfo, compile_constraint
guide = compile_constraint(TokenizerInfo.from_pretrained({SMALL_MODEL!r}), json_schema={{"const": 1}}).guide(5)
print(len(guide.take_forced(5)), sorted(sys.modules.keys() & {{"ray", "torch", "transformers"}}))
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "1 []\n"
