"""The commands and their flags."""

import contextlib
from pathlib import Path
from typing import Any

import click

from endstop.protocol.errors import ConfigError
from endstop_cli.batch.command import batch
from endstop_cli.config_source import ConfigSource
from endstop_cli.launch import launch
from endstop_cli.options import graph_options
from endstop_cli.remote import DEFAULT_URL
from endstop_cli.top import top as show_top


class _Commands(click.Group):
    """A click group that shows a `ConfigError` as a plain message, with no traceback."""

    def invoke(self, context: click.Context) -> Any:
        try:
            return super().invoke(context)
        except ConfigError as error:
            raise click.ClickException(str(error)) from None


@click.group(cls=_Commands)
@click.version_option(package_name="endstop")
def main() -> None:
    """Endstop, an OpenAI-compatible model server."""


main.add_command(batch)


@main.command()
@click.argument("models", metavar="[MODEL]...", nargs=-1)
@click.option("--host", help="The address to listen on.  [default: 127.0.0.1]")
@click.option("--port", type=click.IntRange(1, 65535), help="[default: 8000]")
@click.option("--in-process", is_flag=True, help="Serve from this one process, with no Ray: lighter, but no replicas.")
@click.option("--verbose", is_flag=True, help="Show the log of Ray and its replicas here, and not in a file.")
@graph_options
def serve(
    models: tuple[str, ...],
    config_path: Path | None,
    host: str | None,
    port: int | None,
    in_process: bool,
    verbose: bool,
    cache_dir: str | None,
    settings: tuple[str, ...],
) -> None:
    """Serve models on this machine until interrupted.

    Each MODEL is a Hugging Face id, a local folder, a GGUF file or OWNER/REPO:FILE.gguf. Given any, they replace the
    config's models. With --config, SIGHUP applies that file again, and restarts only what has changed.
    """
    source = ConfigSource(config_path, models=models, host=host, port=port, cache_dir=cache_dir, settings=settings)
    if in_process:
        from endstop_cli.in_process import serve_in_process  # it imports every stage, which a launcher need not

        serve_in_process(source)
    else:
        launch(source, verbose)


@main.command()
@click.option("--url", default=DEFAULT_URL, show_default=True, help="The server. Its key is read from ENDSTOP_API_KEY.")
@click.option("--interval", type=click.FloatRange(0.1, 3600), default=1, show_default=True, help="In seconds.")
@click.option("--once", is_flag=True, help="Print once and exit, as when the output is not a terminal.")
def top(url: str, interval: float, once: bool) -> None:
    """Show a server's replicas, load, KV use and cache hits, live."""
    with contextlib.suppress(KeyboardInterrupt):
        show_top(url, interval, once)
