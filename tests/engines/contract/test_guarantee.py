"""The guarantee through the routes, with a published model in its own dtype: each reply is a document within budget."""

import asyncio
import contextlib

import pytest

from endstop.config.model import ModelConfig
from endstop.config.server import ServerConfig
from endstop.stages.local import LocalGraph
from tests.engines.contract.conftest import ENGINES, engine_param, starting
from tests.guidance.driving import assert_valid
from tests.local import Local


def record(**properties):
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


SCHEMAS = [
    record(story={"type": "string", "minLength": 5}, stars={"type": "integer", "minimum": 1, "maximum": 5}),
    record(tags={"type": "array", "items": {"enum": ["a", "b", "c"]}, "uniqueItems": True, "minItems": 3}),
    record(day={"type": "string", "format": "date"}, code={"type": "string", "pattern": "^[A-Z]{2}-[0-9]+$"}),
    {"type": "array", "items": record(name={"type": "string"}, age={"type": ["number", "null"]}), "minItems": 1},
]


@pytest.mark.parametrize(
    ("name", "budgets"),
    [
        pytest.param("native-batched", [32], id="native-batched"),
        *(
            pytest.param(name, range(32, 160, 2), id=name, marks=engine_param(name).marks)
            for name in ("native-cuda", "vllm-async-cuda")
        ),
    ],
)
async def test_every_reply_of_a_full_batch_is_valid_and_within_its_budget(name, budgets, small_folder, shared_cache):
    settings = {"id": str(small_folder), "name": "model", "device": "cpu", "max_model_len": 1024} | ENGINES[name]
    if settings["device"] == "cuda":
        settings["engine_args"] = {}  # as a user has it, with vLLM's CUDA graphs
    config = ServerConfig(models=[ModelConfig(**settings)], cache_dir=str(shared_cache))
    with starting(name) as resources:
        graph = await LocalGraph.start(config, resources)

    async def check(model, schema, budget):
        """Returns whether the budget made the guide close a value."""
        messages = [{"role": "user", "content": "Tell a very long story, in JSON."}]
        fields = {"guided_json": schema, "max_tokens": budget, "temperature": 1.5, "seed": budget}
        reply = await model.post("chat/completions", messages=messages, **fields)
        (choice,) = reply["choices"]
        assert_valid(choice["message"]["content"], schema)
        assert (choice["finish_reason"], reply["usage"]["completion_tokens"] <= budget) == ("stop", True)
        return bool(choice.get("closed_at"))

    with contextlib.closing(graph):
        model = Local(graph)
        assert any(await asyncio.gather(*(check(model, schema, each) for schema in SCHEMAS for each in budgets)))
