"""Counts the chat templates under which a required call comes out as the template writes it, and is parsed back.

python -m benchmarks.templates FOLDER

The folder has `*.jinja` files. The judge is transformers' own rendering of each, with a reply that makes one call. A
scripted model wants to write just that. It passes if the guide lets it, and the client gets the call, whole and
streamed. Each template is tried twice: with its tags as ordinary text, and as special tokens.
"""

import argparse
import asyncio
import contextlib
import json
import os
import re
import shutil
import tempfile
from collections.abc import AsyncGenerator
from pathlib import Path
from typing import Any

import httpx
from transformers import AutoTokenizer

from benchmarks.server import SMALL_MODEL
from endstop.api.app import create_app
from endstop.config.model import ModelConfig
from endstop.config.server import ServerConfig
from endstop.engines.guide_cache import GuideCache
from endstop.guidance import TokenizerInfo
from endstop.guidance.compiler import run_compiler
from endstop.models.checkpoint import Checkpoint
from endstop.protocol.messages import ChoiceRequest, TextChunk
from endstop.stages.postprocess import ChoiceDecoder
from endstop.stages.preprocess import Preprocessor
from endstop.stages.registry import open_registry

_QUESTION = "Plan it."
_NAME = "plan_trip"
_ARGUMENTS = {"city": 'São "Paulo"\nBrazil', "days": 12, "stops": [{"name": "Rio", "paid": True}], "zip": "01310"}
_PROPERTIES = {
    "city": {"type": "string", "description": "Where to"},
    "days": {"type": "integer", "description": "How long"},
    "stops": {"type": "array", "items": {"type": "object"}, "description": "On the way"},
    "zip": {"type": "string", "description": "The postcode"},
}
_PARAMETERS = {"type": "object", "properties": _PROPERTIES, "required": ["city", "days"]}
_TOOLS = [
    {"type": "function", "function": {"name": name, "description": "Plans.", "parameters": _PARAMETERS}}
    for name in ("plan", _NAME)
]
_USER = {"role": "user", "content": _QUESTION}
_TAG = re.compile(r"</?[|｜]?[\w▁:\"]+[|｜]?>|\[/?[A-Z_]{4,}\]")


def render(tokenizer: Any, template: str, messages: list[Any], opens_turn: bool = False) -> str:
    """Returns what the template writes after the question."""
    options = {"chat_template": template, "tools": _TOOLS, "add_generation_prompt": opens_turn, "tokenize": False}
    return str(tokenizer.apply_chat_template(messages, **options)).rpartition(_QUESTION)[2]


def written_call(tokenizer: Any, template: str) -> str | None:
    """Returns the template's rendering of the call, or None if it writes none."""
    for arguments, extras in ((_ARGUMENTS, {}), (json.dumps(_ARGUMENTS), {}), (_ARGUMENTS, {"reasoning_content": ""})):
        call = {"id": "a1b2c3d4e", "type": "function", "function": {"name": _NAME, "arguments": arguments}}
        with contextlib.suppress(Exception):
            text = render(
                tokenizer, template, [_USER, {"role": "assistant", "content": "", "tool_calls": [call]} | extras]
            )
            if _NAME in text and "01310" in text:
                return text
    return None


def script_for(opening: str, written: str, thinking_tags: list[str] | None) -> str:
    """Returns what a model would write after `opening`. A template may leave out a thought that the prompt began."""
    start = len(os.path.commonprefix([opening, written]))
    start = next((tag.start() for tag in _TAG.finditer(written) if tag.start() < start < tag.end()), start)
    script = written[start:]
    if not thinking_tags:  # a prompt may have more before its last tag than a finished conversation does
        return script.removeprefix(tag[0]) if (tag := _TAG.match(script)) and opening.endswith(tag[0]) else script
    opener, closer = thinking_tags
    before, has_closer, after = script.partition(closer)
    has_thought = has_closer and _NAME not in before
    if opening.rstrip().endswith(opener):
        return closer + (after if has_thought else script)
    return after if has_thought and not before.strip() else script


class ScriptedGraph:
    """The real stages, around a model that writes its script in the longest tokens that it is allowed."""

    responses = None

    def __init__(self, preprocessor: Preprocessor, guides: GuideCache, tokenizer: Any) -> None:
        self.preprocessor, self._guides, self._tokenizer = preprocessor, guides, tokenizer
        self.script, self.fault = b"", ""

    async def stream(self, choice: ChoiceRequest) -> AsyncGenerator[TextChunk, None]:
        request, info = choice.generation, self._guides.info
        outputs = {each: run_compiler(each, info.vocabulary) for each in request.constraints}
        policy, decoder = self._guides.new_policy(request, outputs).result(), ChoiceDecoder(choice, info.vocabulary)
        assert request.reply_format
        assert request.reply_format.calls
        rest, prefilled = self.script, request.reply_format.calls.prefilled.encode()
        if prefilled:
            if not rest.lstrip().startswith(prefilled.lstrip()):
                self.fault = f"the prompt ends with {prefilled!r}, but the template has {rest[:60]!r}"
            rest = rest.lstrip()[len(prefilled.lstrip()) :]
        while not policy.finish_reason:
            usual = self._tokenizer.encode(rest.decode(errors="ignore"), add_special_tokens=False)[:1]
            for token_id in (*usual, *reversed(info.speller.openings(rest))):
                data = info.vocabulary.token_bytes[token_id]
                if rest.startswith(data) and policy.mask()[token_id] and policy.accept(token_id):
                    rest = rest[len(data) :]
                    break
            else:
                if not policy.accept(info.end_ids[0]):
                    self.fault = self.fault or f"the guide refuses {rest[:60]!r}"
                    yield TextChunk("", (), finish_reason="length")
                    return
            yield decoder.decode(policy.pop_chunk())


async def fault_of(graph: Any, config: ServerConfig, opening: str, written: str) -> tuple[str, str]:
    """Returns the format's name, and what went wrong if anything did."""
    http = httpx.AsyncClient(transport=httpx.ASGITransport(create_app(graph, config)), base_url="http://local/v1")
    (card,) = (await http.get("/models")).json()["data"]
    name = f"{card['tool_format']} ({card['tool_format_source']})"
    graph.script = script_for(opening, written, card.get("thinking_tags")).encode()
    body = {"messages": [_USER], "tools": _TOOLS, "tool_choice": "required", "max_tokens": 900}
    whole, streamed = [await http.post("/chat/completions", json=body | {"stream": each}) for each in (False, True)]
    if graph.fault or whole.status_code != 200:
        return name, graph.fault or whole.text
    deltas = [json.loads(line[6:])["choices"][0]["delta"] for line in streamed.text.split("\n\n")[:-2]]
    for messages in ([whole.json()["choices"][0]["message"]], deltas):
        pieces = [call["function"] for message in messages for call in message.get("tool_calls", ())]
        called, arguments = ("".join(piece.get(key, "") for piece in pieces) for key in ("name", "arguments"))
        if called != _NAME or json.loads(arguments) != _ARGUMENTS or any(each.get("content") for each in messages):
            return name, f"the client gets {called}({arguments})"
    return name, ""


async def run(templates: dict[str, str], scratch: Path) -> None:
    plain = Checkpoint(SMALL_MODEL).weights_folder()
    tokenizer = AutoTokenizer.from_pretrained(plain)
    calls = {name: text for name, template in templates.items() if (text := written_call(tokenizer, template))}
    print(f"{len(calls)} of {len(templates)} templates write tool calls.")

    special = Path(shutil.copytree(plain, scratch / "special"))
    tokenizer.add_tokens(sorted({tag for text in calls.values() for tag in _TAG.findall(text)}), special_tokens=True)
    tokenizer.save_pretrained(special)
    settings = json.loads((special / "config.json").read_text()) | {"vocab_size": len(tokenizer)}
    (special / "config.json").write_text(json.dumps(settings))

    failed = set()
    for label, model in (("text", plain), ("special tokens", special)):
        tokenizer, guides = AutoTokenizer.from_pretrained(model), GuideCache(TokenizerInfo.from_pretrained(model))
        base = ServerConfig(models=[ModelConfig(id=str(model))], cache_dir=str(scratch))
        with contextlib.closing(open_registry(base)) as registry:
            for name, written in calls.items():
                entry = ModelConfig(id=str(model), chat_template=templates[name], kv_cache_tokens=8192)
                config = base.model_copy(update={"models": [entry]})
                graph = ScriptedGraph(await Preprocessor.load(config, registry.client, _no_replica), guides, tokenizer)
                opening = render(tokenizer, templates[name], [_USER], opens_turn=True)
                found, fault = await fault_of(graph, config, opening, written)
                print(f"{name}, tags as {label}: {found}: {fault or 'passes'}", flush=True)
                if fault:
                    failed.add(name)
    print(f"{len(calls) - len(failed)} of {len(calls)} pass. Failed: {', '.join(sorted(failed)) or 'none'}")


async def _no_replica(name: str) -> int:
    raise AssertionError("The config gives the length.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("folder", type=Path)
    paths = sorted(parser.parse_args().folder.glob("*.jinja"))
    with tempfile.TemporaryDirectory() as scratch_folder:
        asyncio.run(run({path.stem: path.read_text(encoding="utf-8") for path in paths}, Path(scratch_folder)))
