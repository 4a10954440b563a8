"""The real stages over one small random model, with a chat template for each way of writing calls."""

import asyncio
import copy
import json

import numpy as np
import pytest_asyncio
import transformers

from endstop.config.model import ModelConfig
from endstop.config.server import ServerConfig
from endstop.engines.guide_cache import GuideCache
from endstop.engines.native.batch import Span
from endstop.engines.native.generation import Generation
from endstop.guidance import TokenizerInfo
from endstop.guidance.compiler import run_compiler
from endstop.stages.preprocess import Preprocessor
from tests.formats.templates import SPECIAL_TOKENS, TEMPLATES
from tests.local import client_for, serving
from tests.tiny import save_checkpoint, tiny_model

SETTINGS = {"configured": {"show_schema": False, "json_style": "compact", "on_budget": "truncate"}}


class Actor:
    """In the model's place: wants each token of a text in turn, and goes on wanting the one that it is refused."""

    def __init__(self, guides, tokenizer, script):
        self._guides, self._tokenizer, self._script = guides, tokenizer, script

    async def generate(self, request):
        outputs = {each: run_compiler(each, self._guides.info.vocabulary) for each in request.constraints}
        size, calls = self._guides.info.vocab_size, request.reply_format and request.reply_format.calls
        generation = Generation(request, size, self._guides.new_policy(request, outputs).result())
        while True:
            logits = np.zeros((1, size), np.float32)
            written_ids = generation.token_ids[len(request.prompt_ids) :]
            logits[0, self._wanted(written_ids, calls.prefilled if calls else "")] = 99
            yield (chunk := generation.advance(Span(generation, 0, len(generation.token_ids)), logits))
            if chunk.finish_reason:
                return

    def _wanted(self, written_ids, prefilled):
        written = prefilled + self._tokenizer.decode(written_ids)
        script_ids = self._tokenizer.encode(self._script)
        if written.endswith("\ufffd") and script_ids[: len(written_ids)] == written_ids:  # within a character
            return script_ids[len(written_ids)]
        rest = self._script[len(written) :] if self._script.startswith(written) else " so on"
        return [*self._tokenizer.encode(rest), self._tokenizer.eos_token_id][0]


class Stage:
    def __init__(self, graph, preprocessors, guides, tokenizer):
        self.graph, self.tokenizer, self._preprocessors, self._guides = graph, tokenizer, preprocessors, guides

    def on(self, template, script=None):
        """A graph with that template, whose model is the random one unless it has a script."""
        graph = copy.copy(self.graph)
        graph.preprocessor = copy.copy(self._preprocessors[template])
        if script is not None:
            graph.models = {"model": Actor(self._guides, self.tokenizer, script)}
        return graph

    async def prompt(self, template, **fields):
        response = await client_for(self.on(template)).post("/tokenize", json=fields)
        assert response.status_code == 200, response.text
        return self.tokenizer.decode(response.json()["tokens"])

    async def chat(self, template, script=None, **fields):
        """The one choice, or the error. The streamed reply must say the same."""
        http = client_for(self.on(template, script))
        body = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 200, "seed": 1} | fields
        whole, streamed = await asyncio.gather(
            *(http.post("/v1/chat/completions", json=body | {"stream": stream}) for stream in (False, True))
        )
        if whole.status_code != 200:
            return whole.json()
        (choice,), message = whole.json()["choices"], whole.json()["choices"][0]["message"]
        choices = [json.loads(line[6:])["choices"][0] for line in streamed.text.split("\n\n")[:-2]]
        for name in ("content", "reasoning_content"):
            assert "".join(each["delta"].get(name, "") for each in choices) == (message.get(name) or "")
        calls = []
        for delta in (call for each in choices for call in each["delta"].get("tool_calls", ())):
            calls += [{"name": delta["function"]["name"], "arguments": ""}] if "id" in delta else []
            calls[delta["index"]]["arguments"] += delta["function"]["arguments"]
        whole_calls = [call["function"] for call in message.get("tool_calls", ())]
        unclosed = calls.pop() if choice["finish_reason"] == "length" and len(calls) > len(whole_calls) else None
        assert calls == whole_calls
        assert choices[-1]["finish_reason"] == choice["finish_reason"]
        assert whole.json()["usage"]["completion_tokens"] <= body["max_tokens"]
        return choice | {"calls": calls, "unclosed": unclosed, "usage": whole.json()["usage"]}


@pytest_asyncio.fixture(scope="package", loop_scope="package")
async def stage(small_folder, tmp_path_factory, shared_cache):
    tokenizer, folder = transformers.AutoTokenizer.from_pretrained(small_folder), tmp_path_factory.mktemp("model")
    tokenizer.add_tokens(["<tool_call>", "</tool_call>", "<think>", "</think>"])
    tokenizer.add_tokens(SPECIAL_TOKENS, special_tokens=True)
    save_checkpoint(folder, tiny_model("llama", vocab_size=len(tokenizer), max_position_embeddings=2048), tokenizer)
    async with serving(folder, shared_cache, kv_cache_tokens=16384, threads=1) as local:
        configs = {
            name: ModelConfig(
                id=str(folder), name="model", chat_template=template, kv_cache_tokens=16384, **SETTINGS.get(name, {})
            )
            for name, template in TEMPLATES.items()
        }
        preprocessors = {
            name: await Preprocessor.load(ServerConfig(models=[config]), local.store.client, None)
            for name, config in configs.items()
        }
        yield Stage(local.graph, preprocessors, GuideCache(TokenizerInfo.from_pretrained(folder)), tokenizer)
