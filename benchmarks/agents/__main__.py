"""Runs real agent clients, unchanged, against models that were trained to call tools.

python -m benchmarks.agents install      puts the clients in build/agents. It needs npm.
python -m benchmarks.agents loops        a two-step tool loop through each library, on granite-4.0-350m
python -m benchmarks.agents candidates   the same loop with no library, on each candidate for the default model
python -m benchmarks.agents codex        one turn of Codex CLI, on the same
python -m benchmarks.agents thinking     thinking before a call and before a schema, on SmolLM3-3B

Every client has its telemetry off, and is given only the local server's address.
"""

import argparse
import contextlib
import json
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import httpx

from benchmarks.agents import task
from benchmarks.server import Server, config_file, endstop_serve

_HOME = Path("build/agents").resolve()
_PYTHON_CLIENTS = ["anthropic", "litellm", "openai-agents", "pydantic-ai-slim[openai]"]
_NODE_CLIENTS = ["ai", "@ai-sdk/openai", "zod", "@openai/codex"]
_LIBRARIES = ["openai_agents", "openai_agents_chat", "pydantic_ai", "litellm", "anthropic"]
_CANDIDATES = [task.MODEL, "HuggingFaceTB/SmolLM2-360M-Instruct", "HuggingFaceTB/SmolLM2-1.7B-Instruct"]
_MAX_TURNS = 4
_QUIET = {"DO_NOT_TRACK": "1", "OPENAI_AGENTS_DISABLE_TRACING": "1", "LITELLM_LOCAL_MODEL_COST_MAP": "True"}
_QUIET |= {"OTEL_SDK_DISABLED": "true", "NO_PROXY": "*"}
_CODEX_CONFIG = """
model = "model"
model_provider = "endstop"
check_for_update_on_startup = false
analytics.enabled = false
feedback.enabled = false
otel = {{exporter = "none", metrics_exporter = "none", trace_exporter = "none"}}
features = {{plugins = false, apps = false}}

[model_providers.endstop]
name = "Endstop"
base_url = "{url}/v1"
stream_idle_timeout_ms = 3600000
"""


def install() -> bool:
    subprocess.run([sys.executable, "-m", "venv", _HOME / "venv"], check=True)
    subprocess.run([_HOME / "venv/bin/pip", "install", "--quiet", *_PYTHON_CLIENTS], check=True)
    subprocess.run(["npm", "install", "--no-audit", "--no-fund", "--prefix", _HOME, *_NODE_CLIENTS], check=True)
    return True


@contextlib.contextmanager
def serving(model: str, **settings: Any) -> Iterator[tuple[Server, Path]]:
    with tempfile.TemporaryDirectory() as scratch:
        config = config_file(Path(scratch), models=[{"id": model, "name": "model", **settings}])
        with endstop_serve(Path(scratch), "--in-process", "--config", config) as server:
            yield server, Path(scratch)


def loops() -> bool:
    script = shutil.copy(Path(__file__).with_name("vercel.mjs"), _HOME)  # beside its packages
    commands: dict[str, list[Any]] = {
        name: [_HOME / "venv/bin/python", "-m", "benchmarks.agents.libraries", name] for name in _LIBRARIES
    }
    commands["vercel"] = ["node", script, json.dumps(task.AS_DATA)]
    results = []
    with serving(task.MODEL, kv_cache_tokens=8192) as (server, _):
        for name, command in commands.items():
            run = subprocess.run([*command, server.url], capture_output=True, text=True, env=os.environ | _QUIET)
            results.append(run.returncode == 0 and task.is_right(**json.loads(run.stdout.splitlines()[-1])))
            verdict = "right" if results[-1] else f"WRONG {run.stderr[-1000:]}"
            print(f"{name}: {verdict}: {run.stdout.strip()}", flush=True)
        return all(results) and _has_refused_nothing(server)


def candidates() -> bool:
    """Returns whether the default model, which is the first, gets it right."""
    results = []
    for model in _CANDIDATES:
        with serving(model, kv_cache_tokens=2048) as (server, _):
            answer = _plain_loop(server)
        results.append(task.is_right(task.calls, answer))
        print(f"{model}: {'right' if results[-1] else 'WRONG'}: {task.calls}, {answer!r}", flush=True)
        task.calls.clear()
    return results[0]


def _plain_loop(server: Server) -> str:
    messages: list[dict[str, Any]] = [{"role": "user", "content": task.QUESTION}]
    body = {"messages": messages, "tools": [{"function": each} for each in task.FUNCTIONS], "temperature": 0}
    for _ in range(_MAX_TURNS):
        reply = httpx.post(
            f"{server.url}/v1/chat/completions", json=body | {"max_tokens": 80}, timeout=600, trust_env=False
        )
        messages.append(message := reply.raise_for_status().json()["choices"][0]["message"])
        if not message.get("tool_calls"):
            return str(message["content"])
        for call in message["tool_calls"]:
            result = task.TOOLS[call["function"]["name"]](**json.loads(call["function"]["arguments"]))
            messages.append({"role": "tool", "tool_call_id": call["id"], "content": result})
    return ""


def codex() -> bool:
    with serving(task.MODEL, kv_cache_tokens=32768, step_timeout_s=600) as (server, folder):
        (home := folder / "codex").mkdir()
        (home / "config.toml").write_text(_CODEX_CONFIG.format(url=server.url))
        command = [
            f"{_HOME}/node_modules/.bin/codex",
            "exec",
            "--json",
            "--skip-git-repo-check",
            "--sandbox",
            "read-only",
        ]
        run = subprocess.run(
            [*command, "What is the capital of France? Answer in one word."],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            cwd=tempfile.mkdtemp(dir=folder),
            env=os.environ | _QUIET | {"CODEX_HOME": str(home)},
        )
        print(run.stdout, run.stderr[-2000:], sep="")
        return '"turn.completed"' in run.stdout and _has_refused_nothing(server)


def thinking() -> bool:
    schema = {"type": "object", "properties": {"minutes": {"type": "integer"}}, "required": ["minutes"]}
    questions: dict[str, dict[str, Any]] = {
        "How warm is it in the capital of Norway?": {"tools": [{"function": each} for each in task.FUNCTIONS]},
        "How many minutes are there in two and a half hours?": {"guided_json": schema},
    }
    messages = []
    with serving("HuggingFaceTB/SmolLM3-3B", kv_cache_tokens=2048, dtype="bfloat16") as (server, _):
        for question, fields in questions.items():
            body = {"messages": [{"role": "user", "content": question}], "temperature": 0, "max_tokens": 600}
            reply = httpx.post(f"{server.url}/v1/chat/completions", json=body | fields, timeout=3600, trust_env=False)
            print(question, reply.text, flush=True)
            messages.append(reply.json()["choices"][0]["message"])
    calls = [json.loads(call["function"]["arguments"]) for call in messages[0].get("tool_calls", ())]
    has_thought = all(message.get("reasoning_content") for message in messages)
    return has_thought and calls == [{"city": task.CITY}] and json.loads(messages[1]["content"]) == {"minutes": 150}


def _has_refused_nothing(server: Server) -> bool:
    """Anthropic's tool runner asks for a thread first, and goes on without one when it is refused."""
    threads = server.metric("endstop_refusals_total", code="thread_unsupported_request")
    count = server.metric("endstop_refusals_total") - threads
    print(f"Requests refused: {count:g}, and {threads:g} for a thread")
    return count == 0


if __name__ == "__main__":
    parts = {each.__name__: each for each in (install, loops, candidates, codex, thinking)}
    parser = argparse.ArgumentParser()
    parser.add_argument("part", choices=parts)
    sys.exit(None if parts[parser.parse_args().part]() else "Failed.")
