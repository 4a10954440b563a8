"""The commands and their flags."""

from pathlib import Path

import click

from endstop.errors import ConfigError
from endstop_cli.launch import launch
from endstop_cli.serve_config import ServeConfig


@click.group()
@click.version_option(package_name="endstop")
def main() -> None:
    """Endstop, an OpenAI-compatible model server."""


@main.command()
@click.argument("models", metavar="[MODEL]...", nargs=-1)
@click.option("--config", "config_path", type=Path, help="A Ray Serve config file. Default: the built-in one.")
@click.option("--host", help="The address to listen on.  [default: 127.0.0.1]")
@click.option("--port", type=click.IntRange(1, 65535), help="[default: 8000]")
@click.option("--cache-dir", help="Where the registry keeps its entries.  [default: ~/.cache/endstop]")
@click.option(
    "--set",
    "settings",
    metavar="KEY=VALUE",
    multiple=True,
    help="A model key for every model, with a YAML value, such as kv_cache_tokens=16384. May be repeated.",
)
def serve(
    models: tuple[str, ...],
    config_path: Path | None,
    host: str | None,
    port: int | None,
    cache_dir: str | None,
    settings: tuple[str, ...],
) -> None:
    """Serve models on this machine until interrupted.

    Each MODEL is a Hugging Face id or a local folder. Given any, they replace the config's models.
    """
    try:
        config = ServeConfig.read(config_path)
        config.override(models=models, host=host, port=port, cache_dir=cache_dir, settings=settings)
        launch(config)
    except ConfigError as error:
        raise click.ClickException(str(error)) from None
