import pytest

from endstop.engines.native.speculation.lookup import PromptLookup
from tests.engines.driving import complete, open_engine, request
from tests.local import serving


@pytest.mark.parametrize(
    ("token_ids", "length", "following"),
    [
        ([1, 2, 3], 0, []),
        ([1, 2, 3, 1], 1, [2, 3, 1]),
        ([1, 5, 1, 6, 1], 1, [6, 1]),  # the latest
        ([4, 1, 5, 1, 6, 4, 1], 2, [5, 1, 6]),  # the longest
        ([1, 2, -(2**55), 1], 1, [2]),
        ([0xD800, 200_000, 0xD800], 1, [200_000, 0xD800]),
    ],
)
def test_matches(token_ids, length, following):
    lookup = PromptLookup()
    lookup.match(token_ids[:2], 3)
    assert lookup.match(token_ids, 3) == (length, following)


@pytest.mark.parametrize("fused", [True, False])
@pytest.mark.parametrize(
    "sampling",
    [{}, {"logprobs": 2, "prompt_logprobs": 0}, {"temperature": 1.0, "frequency_penalty": 0.1, "min_tokens": 50}],
)
async def test_drafts_save_steps_and_change_no_output(sampling, fused, tiny_folder):
    wanted = request([5, 6, 7, 5, 6, 5], 120, logit_bias=dict.fromkeys((5, 6, 7), 50.0), **sampling)
    results, steps = [], []
    for prompt_lookup in (True, False):
        with open_engine(tiny_folder, prompt_lookup=prompt_lookup, fused=fused, page_size=4) as engine:
            results.append(await complete(engine, wanted))
            steps.append(engine.stats().steps)
            assert engine.stats().kv.used == 0
    drafted, plain = results
    assert steps[0] < steps[1] == 120
    assert drafted.token_ids == plain.token_ids
    assert drafted == plain or not fused  # there, even the logprobs are the same to the last bit


async def test_the_general_path_drafts_only_if_asked(tiny_folder):
    with open_engine(tiny_folder, fused=False) as engine:
        await complete(engine, request([5] * 8, 20, logit_bias={5: 50.0}))
        assert engine.stats().steps == 20


async def test_forced_text_is_drafted_and_changes_no_output(small_folder, shared_cache):
    keys = ["age", "height", "weight", "children"]  # no two end alike, so no earlier text suggests what follows one
    properties = {key: {"type": "integer", "minimum": -9, "maximum": 9} for key in keys}
    schema = {"type": "object", "properties": properties, "required": keys, "additionalProperties": False}
    tool = {"type": "function", "function": {"name": "record", "parameters": schema}}
    cases = [
        {"guided_json": schema},
        {"guided_json": schema, "temperature": 1, "seed": 3},
        {"guided_json": schema, "logprobs": True, "top_logprobs": 2},
        {"guided_regex": "[ab] and then comes a long tail[0-9]", "logprobs": True},
        {"tools": [tool], "tool_choice": "required", "parallel_tool_calls": False, "max_tokens": 80},
    ]
    body = {"messages": [{"role": "user", "content": "Ada"}], "max_tokens": 40, "temperature": 0}
    runs = []
    for prompt_lookup in (True, False):
        engine_args, run = {"prompt_lookup": prompt_lookup}, []
        async with serving(small_folder, shared_cache, kv_cache_tokens=1024, engine_args=engine_args) as model:
            for case in cases:
                before = model.engine.stats().steps
                (choice,) = (await model.post("chat/completions", **body | case, return_token_ids=True))["choices"]
                steps = model.engine.stats().steps - before
                run.append(((choice["token_ids"], choice["logprobs"]), steps))
        runs.append(run)
    for (drafted, fewer_steps), (plain, steps) in zip(*runs, strict=True):
        assert drafted == plain
        assert fewer_steps <= steps - 3
