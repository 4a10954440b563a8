"""`endstop top`: a running server's /stats, live."""

import time
from typing import Any

import click
import httpx
from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.table import Table
from rich.text import Text

from endstop_cli.remote import key_headers, root_url

Stats = dict[str, Any]

_BAR_CELLS = 10


def top(url: str, interval_s: float, is_once: bool) -> None:
    """Shows the server's stats until interrupted, or prints them once if `is_once` or the output is not a terminal."""
    console = Console()
    with httpx.Client(headers=key_headers(), timeout=10) as client:
        stats = _fetch(client, root_url(url))
        if is_once or not console.is_terminal:
            return console.print(render(stats, None))
        with Live(render(stats, None), console=console, auto_refresh=False, screen=True) as live:
            while True:
                time.sleep(interval_s)
                try:
                    stats, before = _fetch(client, root_url(url)), stats
                    live.update(render(stats, before), refresh=True)
                except click.ClickException as error:  # it may be restarting
                    live.update(Group(Text(error.message, "red"), render(stats, None)), refresh=True)


def render(stats: Stats, before: Stats | None) -> RenderableType:
    """Returns the tables of models, stages and the registry. Rates are since `before`, or else each replica's start."""
    earlier = {each["replica"]: each for each in before["replicas"]} if before else {}
    models = _table("Model", "Replica", "Run", "Wait", "Load", "KV used, cached", "Hits", "Tok/s")
    others = _table("Stage", "Replica", "Node", "Up")
    for each in sorted(stats["replicas"], key=lambda each: (each["deployment"], -each["uptime_s"])):
        if "kv" in each:
            models.add_row(*_model_cells(each, earlier.get(each["replica"], {})))
        else:
            uptime = Text(each["error"], "red") if "error" in each else _duration(each["uptime_s"])
            others.add_row(Text(_name_of(each)), each["replica"], each["node"][:8], uptime)
    registry = _table("Registry", "Builds", "Hits", "Disk hits")
    for kind, counts in stats["registry"].items():
        registry.add_row(kind, *(str(counts[name]) for name in ("builds", "hits", "disk_hits")))
    return Group(models, "", others, "", registry)


def _fetch(client: httpx.Client, url: str) -> Stats:
    try:
        response = client.get(f"{url}/stats")
        if response.status_code == 401:
            raise click.ClickException(f"{url} wants an API key. Set ENDSTOP_API_KEY to one of the server's.")
        stats: Stats = response.raise_for_status().json()
    except (httpx.HTTPError, httpx.InvalidURL, ValueError) as error:
        raise click.ClickException(f"Cannot read {url}/stats: {str(error).partition(chr(10))[0]}") from None
    if not (isinstance(stats, dict) and stats.keys() >= {"replicas", "registry"}):
        raise click.ClickException(f"{url} is not an Endstop server.")
    return stats


def _name_of(replica: Stats) -> str:
    name = str(replica.get("model", replica["role"]))
    return f"{name} (prefill)" if replica["role"] == "prefill" else name


def _table(*headings: str) -> Table:
    return Table(*headings, box=None, header_style="bold", pad_edge=False)


def _model_cells(now: Stats, then: Stats) -> list[RenderableType]:
    def increase(name: str) -> float:
        return float(now[name] - then.get(name, 0))

    has_kv_pool = now["kv"]["total"] > 0  # a pooling model has none, and its rate is of input tokens
    hit_rate = f"{now['cached_tokens'] / now['prompt_tokens']:.0%}" if has_kv_pool and now["prompt_tokens"] else ""
    num_tokens = increase("generated_tokens" if has_kv_pool else "prompt_tokens")
    return [
        Text(_name_of(now), overflow="fold"),
        now["replica"],
        str(now["running"]),
        str(now["waiting"]),
        Text(f"{now['load']:.0%}", "red" if now["load"] > 1 else ""),
        _kv_bar(now["kv"]),
        hit_rate,
        f"{num_tokens / max(0.1, increase('uptime_s')):.0f}",
    ]


def _kv_bar(pages: dict[str, int]) -> Text:
    if not pages["total"]:
        return Text()
    used, held = (
        round(_BAR_CELLS * count / pages["total"]) for count in (pages["used"], pages["total"] - pages["free"])
    )
    bar = ("█" * used, "green"), ("▒" * (held - used), "cyan"), ("·" * (_BAR_CELLS - held), "dim")
    return Text.assemble(*bar, f" {pages['used'] / pages['total']:.0%}")


def _duration(seconds: float) -> str:
    return f"{int(seconds // 3600)}:{int(seconds // 60 % 60):02}:{int(seconds % 60):02}"
