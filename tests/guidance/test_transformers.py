"""The logits processor under transformers' own `generate`."""

import pydantic
import pytest
import torch
import transformers

from endstop.guidance import compile_constraint
from endstop.guidance.transformers import GuidedLogitsProcessor
from tests.tiny import tiny_model


class City(pydantic.BaseModel, extra="forbid"):
    description: str
    country: str


@pytest.fixture(scope="module")
def generate(tiny_info):
    """Returns each row's text. The model is random, and has more logits than the tokenizer has tokens."""
    model = tiny_model("llama", vocab_size=600)

    def generate(processor, budget, prompts=((5, 6), (7, 8)), **options):
        torch.manual_seed(budget)
        output = model.generate(torch.tensor(prompts), logits_processor=[processor], max_new_tokens=budget, **options)
        return output, [b"".join(tiny_info.content[each] for each in row[2:]).decode() for row in output.tolist()]

    return generate


@pytest.mark.parametrize(
    "options",
    [{}, {"do_sample": True, "temperature": 2.0, "num_return_sequences": 2}, {"num_beams": 3}, {"min_new_tokens": 31}],
    ids=["greedy", "sampled", "beams", "min_new_tokens"],
)
@pytest.mark.parametrize("spare", [0, 7])
def test_every_row_is_valid_within_the_budget(generate, tiny_info, options, spare):
    constraint = compile_constraint(tiny_info, json_schema=City)
    budget = constraint.required_tokens + spare
    output, texts = generate(processor := GuidedLogitsProcessor(constraint, budget, top_k=8), budget, **options)
    assert [City.model_validate_json(text) for text in texts]
    for pointers in processor.closed_at(output):  # with tokens to spare, a row may end its first value by itself
        assert set(pointers) <= {"/description", "/country"}
        assert spare or "/description" in pointers


def test_one_processor_serves_call_after_call_but_refuses_to_guess(generate, tiny_info):
    processor = GuidedLogitsProcessor(compile_constraint(tiny_info, regex=r"[a-z]+\d"), 6, top_k=1)
    first, other, again = (generate(processor, 6, [prompt])[1] for prompt in ((5, 6), (9, 9), (5, 6)))
    assert first == again != other
    with pytest.raises(ValueError, match="Make a new GuidedLogitsProcessor"):
        generate(processor, 6, [(5, 6, 7, 8)])


def test_a_trained_model_has_its_first_value_cut_and_writes_the_rest(small_reference, small_tokenizer, small_info):
    messages = [{"role": "user", "content": "Describe Rome in detail, and name its country."}]
    inputs = small_tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
    processor = GuidedLogitsProcessor(compile_constraint(small_info, json_schema=City), max_new_tokens=22)
    config = transformers.GenerationConfig(do_sample=False, max_new_tokens=22, eos_token_id=2, pad_token_id=2)
    output = small_reference.generate(**inputs, logits_processor=[processor], generation_config=config)
    city = City.model_validate_json(small_tokenizer.decode(output[0, inputs["input_ids"].shape[1] :], True))
    assert (city.country, processor.closed_at(output)) == ("Italy", [["/description"]])
