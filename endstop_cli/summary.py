"""The block with which a start ends: where the server is, what it serves, and a request to try."""

import contextlib
import json
import shlex
from collections.abc import Collection
from pathlib import Path
from typing import Any

import psutil
from rich.text import Text

from endstop.api.access import KEY_VARIABLE, keys_from_environment
from endstop.config.server import ServerConfig
from endstop_cli.terminal import say

# For each task, a route and the fields of a request to it.
_FIRST_REQUESTS: dict[str, tuple[str, dict[str, Any]]] = {
    "chat": ("chat/completions", {"messages": [{"role": "user", "content": "Hello!"}], "max_tokens": 64}),
    "generate": ("completions", {"prompt": "Once upon a time", "max_tokens": 64}),
    "embed": ("embeddings", {"input": "Hello!"}),
    "classify": ("classify", {"input": "Hello!"}),
    "rerank": ("rerank", {"query": "bread", "documents": ["A loaf.", "A train."]}),
}


def announce(
    address: tuple[str, int],
    server: ServerConfig,
    cards: list[Any],
    replicas: list[Any],
    log: Path | None = None,
    env_vars: Collection[str] = (),
) -> None:
    """`cards` are those of /v1/models, and `replicas` those of /stats. `env_vars` are set for the replicas alone."""
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(address[0], address[0])
    url = f"http://{f'[{host}]' if ':' in host else host}:{address[1]}"
    say(Text(f"\nEndstop is serving {', '.join(model.name for model in server.models)} at {url}/v1\n", "bold"))
    if server.playground:
        say(f"  Page   {url}/")
    if log:
        say(f"  Log    {log}")
    replicas = [replica for replica in replicas if replica["role"] == "model" and "engine" in replica]
    for card in cards:
        say(f"  Model  {card['id']}: {_describe(card, replicas)}")
    needs_key = bool(server.tenants or keys_from_environment() or KEY_VARIABLE in env_vars)
    say(f"\n{_first_request(url, cards, needs_key)}\n")


def _describe(card: Any, replicas: list[Any]) -> str:
    if card.get("parent"):
        return f"an adapter of {card['parent']}"
    context = f"a context of {card['max_model_len']:,} tokens"
    if (replica := next((each for each in replicas if each["model"] == card["id"]), None)) is None:
        return f"scaled to zero, {context}"
    parts = [f"{replica['engine']} engine on {replica['device']}", f"{replica['path']} path", context]
    with contextlib.suppress(psutil.Error):
        process = psutil.Process(replica["pid"])
        gib = sum(each.memory_info().rss for each in (process, *process.children(recursive=True))) / 2**30
        is_shared = sum(each["pid"] == replica["pid"] for each in replicas) > 1
        parts.append(f"{gib:.1f} GiB of memory" + (" for all models" if is_shared else ""))
    return ", ".join(parts)


def _first_request(url: str, cards: list[Any], needs_key: bool) -> str:
    kinds = {"chat" if card.get("tool_format") else card["task"]: card["id"] for card in reversed(cards)}
    kind = next(kind for kind in _FIRST_REQUESTS if kind in kinds)
    route, fields = _FIRST_REQUESTS[kind]
    key = ' -H "Authorization: Bearer $ENDSTOP_API_KEY"' if needs_key else ""
    body = shlex.quote(json.dumps({"model": kinds[kind]} | fields))
    return f"curl {shlex.quote(f'{url}/v1/{route}')} -H 'Content-Type: application/json'{key} \\\n  -d {body}"
