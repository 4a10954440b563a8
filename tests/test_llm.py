import json
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest
from pydantic import BaseModel

import endstop
from tests.tiny import reference_greedy


class Person(BaseModel):
    name: str
    age: int


@pytest.fixture(scope="module")
def llm(small_folder, shared_cache):
    with endstop.LLM(small_folder, shared_cache, kv_cache_tokens=2048, engine_args={"max_num_seqs": 2}) as llm:
        yield llm


async def test_results_are_typed_and_in_order_even_inside_an_event_loop(llm):
    names = ["Ada", "Bob", "Carl", "Dana", "Emma", "Fred"]
    results = llm.generate((f"{name} is 30 years old." for name in names), schema=Person, max_tokens=20, temperature=0)
    assert all(
        isinstance(each.parsed, Person) and name in each.parsed.name for name, each in zip(names, results, strict=True)
    )
    assert len(llm.generate("Two numbers", schema=list[int], max_tokens=9, n=3)) == 3


@dataclass
class Pet:
    name: str


class Family(BaseModel):
    pet: Pet
    relatives: list["Family"] = []


class OpenPerson(Person, extra="allow"):
    pass


@pytest.mark.parametrize(("schema", "has_more"), [(Person, False), (Family, False), (OpenPerson, True)])
def test_no_tokens_go_on_properties_that_the_type_would_drop(llm, small_tokenizer, schema, has_more):
    closers = {token_id: -100 for token, token_id in small_tokenizer.get_vocab().items() if "}" in token}
    (result,) = llm.generate("Ada is 36.", schema=schema, max_tokens=80, temperature=0, logit_bias=closers)
    assert json.loads(result.text) == result.parsed.model_dump(exclude_unset=True)
    assert (json.loads(result.text).keys() > schema.model_fields.keys()) == has_more


def test_a_string_is_a_users_message_unless_it_is_raw(llm, small_tokenizer, small_reference):
    messages, options = [{"role": "user", "content": "Hi"}], {"max_tokens": 6, "temperature": 0, "ignore_eos": True}
    chat_ids = small_tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    results = (
        llm.generate(["Hi"], **options)
        + llm.generate(messages, stop=("never",), **options)
        + llm.generate("Hi", raw=True, **options)
    )
    expected = [reference_greedy(small_reference, ids, 6) for ids in (chat_ids, chat_ids, small_tokenizer.encode("Hi"))]
    assert [list(each.token_ids) for each in results] == expected


def test_a_bad_prompt_is_named_before_anything_is_generated(llm):
    before = llm.stats()["replicas"][0]["generated_tokens"]
    with pytest.raises(endstop.RequestError, match=r"prompts\[1\]: The longest request"):
        llm.generate(["Hi", "word " * 3000])
    assert llm.stats()["replicas"][0]["generated_tokens"] == before


def test_another_process_builds_nothing_again_and_imports_no_ray(llm, small_folder, shared_cache):
    script = Path(__file__).parents[1] / "examples/offline.py"
    code = f"""
import functools, os, runpy, sys, endstop
endstop.LLM = functools.partial(endstop.LLM, cache_dir={str(shared_cache)!r})
os.environ["ENDSTOP_MODEL"] = {str(small_folder)!r}
counts = runpy.run_path({str(script)!r})["llm"].stats()["registry"]
print([each["builds"] for each in counts.values()], "ray" in sys.modules)
"""
    llm.generate("Hi", schema=Person, max_tokens=20)
    assert subprocess.check_output([sys.executable, "-c", code], text=True).endswith("[0, 0, 0] False\n")
