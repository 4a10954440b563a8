"""The `endstop batch` command: its flags, its choice of server, and its progress bar."""

import asyncio
import contextlib
import hashlib
import signal
import sqlite3
import sys
from pathlib import Path

import click
from tqdm import tqdm

from endstop.config.server import ServerConfig
from endstop.models.checkpoint import Checkpoint
from endstop.protocol.errors import ConfigError
from endstop_cli.batch.journal import BatchJournal, open_journal
from endstop_cli.batch.runner import BatchRunner, Send
from endstop_cli.batch.servers import at_url, deployed
from endstop_cli.options import graph_options
from endstop_cli.serve_config import ServeConfig

_MAX_MODELS = 4  # the most models that are started only because the input names them
_INTERRUPTED = 130  # the shell's exit status for SIGINT


@click.command()
@click.argument("input_path", metavar="IN.jsonl", type=Path)
@click.option(
    "-o", "--output", "output_path", metavar="OUT.jsonl", type=Path, required=True, help="Made, or continued."
)
@click.option("--url", help="A running server to use. Its key is read from ENDSTOP_API_KEY.")
@click.option("--address", help="A running Ray cluster to deploy on, as for `ray status`. Default: a Ray of our own.")
@click.option(
    "--model", "models", multiple=True, help="May be repeated. Default: the config's, or those that IN names."
)
@graph_options
@click.option("--concurrency", type=click.IntRange(1, 65536), help="Default: twice what the replicas run at once.")
def batch(
    input_path: Path,
    output_path: Path,
    url: str | None,
    address: str | None,
    models: tuple[str, ...],
    config_path: Path | None,
    cache_dir: str | None,
    settings: tuple[str, ...],
    concurrency: int | None,
) -> None:
    """Answer a file of requests in OpenAI's batch format. Run it again to go on after an interruption."""
    if url and (address or models or config_path or cache_dir or settings):
        raise click.UsageError("--url uses a server as it is, so the flags for starting one do not go with it.")
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.default_int_handler)
    try:
        with open_journal(input_path, output_path) as journal:
            if journal.num_done < journal.total and url:
                asyncio.run(_run_at(url, journal, concurrency))
            elif journal.num_done < journal.total:
                config = ServeConfig.read(config_path)
                if not models and not config_path:
                    models = tuple(_named_models(journal))
                config.override(models, None, None, cache_dir, settings)
                _run_on(config.localise(), address, output_path, journal, concurrency)
    except KeyboardInterrupt:
        click.echo("Interrupted. Run the same command to go on.", err=True)
        sys.exit(_INTERRUPTED)
    except (OSError, sqlite3.Error) as error:
        raise ConfigError(f"The batch has stopped: {error}. Run this again to go on.") from None
    click.echo(f"{output_path} has {journal.num_done} rows, of which {journal.num_failed} are errors.", err=True)


def _named_models(journal: BatchJournal) -> list[str]:
    """Returns the models that the input names most often, less any that cannot be found.

    A missing model fails only its own lines. If none is found, this raises the first one's `ConfigError`.
    """
    found, faults = [], []
    for model in journal.models(_MAX_MODELS):
        try:
            Checkpoint(model).metadata_folder()
            found.append(model)
        except ConfigError as fault:
            faults.append(fault)
    if faults and not found:
        raise faults[0]
    return found


async def _run_at(url: str, journal: BatchJournal, concurrency: int | None) -> None:
    async with at_url(url) as send:
        await _run(journal, send, concurrency)


def _run_on(
    config: ServerConfig, address: str | None, output_path: Path, journal: BatchJournal, concurrency: int | None
) -> None:
    # A run that was killed leaves its application on the cluster. The next run has the same name, and takes it over.
    name = "endstop-batch-" + hashlib.sha256(bytes(output_path.resolve())).hexdigest()[:12]
    click.echo(f"Starting {', '.join(model.name for model in config.models)}.", err=True)
    with deployed(config.model_copy(update={"require_api_key": False}), address, name) as send:
        asyncio.run(_run(journal, send, concurrency))


async def _run(journal: BatchJournal, send: Send, concurrency: int | None) -> None:
    period_s = 0.5 if sys.stderr.isatty() else 10
    # Answers come a batch at a time, so the rate is the mean of the whole run.
    with tqdm(total=journal.total, initial=journal.num_done, unit="req", smoothing=0) as bar:
        work = asyncio.create_task(BatchRunner(journal, send, concurrency).run())
        try:
            while not work.done():
                await asyncio.wait([work], timeout=period_s)
                bar.n = journal.num_done
                bar.set_postfix(errors=journal.num_failed)
        finally:
            work.cancel()
            with contextlib.suppress(asyncio.CancelledError):
                await work
