"""The flags that `endstop serve` and `endstop batch` share."""

from pathlib import Path
from typing import Any

import click


def graph_options(command: Any) -> Any:
    """Adds --config, --cache-dir and --set to a click command."""
    options = [
        click.option("--config", "config_path", type=Path, help="A Ray Serve config file. Default: the built-in one."),
        click.option("--cache-dir", help="Where the registry keeps its entries.  [default: ~/.cache/endstop]"),
        click.option(
            "--set",
            "settings",
            metavar="KEY=VALUE",
            multiple=True,
            help="A model key for every model, with a YAML value, such as kv_cache_tokens=16384. May be repeated.",
        ),
    ]
    for option in reversed(options):
        command = option(command)
    return command
