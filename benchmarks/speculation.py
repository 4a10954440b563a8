"""What speculation gains through HTTP: `prediction` on file edits, a draft model, and prompt lookup at 16 clients.

python -m benchmarks.speculation --model HuggingFaceTB/SmolLM2-1.7B-Instruct --draft HuggingFaceTB/SmolLM2-135M-Instruct

One server runs for each setting, and they take turns. The command fails if any of them writes another text.
"""

import argparse
import asyncio
import statistics
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import NamedTuple

from benchmarks.load import Body, Run, run_load
from benchmarks.server import MODELS, SMALL_MODEL, Server, endstop_serve

PLAIN, LOOKUP, PREDICTION, DRAFT = "no drafts", "prompt lookup", "prediction", "draft model"

FILE = '''class Inventory:
    """Keeps the count and the price of each product in a shop."""

    def __init__(self):
        self.items = {}

    def add(self, name, count, price):
        if count <= 0:
            raise ValueError("count must be positive")
        old_count, _ = self.items.get(name, (0, price))
        self.items[name] = (old_count + count, price)

    def remove(self, name, count):
        old_count, price = self.items[name]
        if count > old_count:
            raise ValueError("not enough in stock")
        self.items[name] = (old_count - count, price)

    def total_value(self):
        total = 0
        for count, price in self.items.values():
            total += count * price
        return total

    def report(self):
        lines = []
        for name, (count, price) in sorted(self.items.items()):
            lines.append(f"{name}: {count} at {price:.2f}")
        return "\\n".join(lines)
'''
EDITS = [
    "Rename the method total_value to stock_value.",
    "Replace every ValueError with RuntimeError.",
    "Rename the attribute items to products.",
]
_TOPICS = ["tides", "bread", "glaciers", "chess", "honey bees", "the Silk Road", "violins", "volcanoes"]
_TASKS = ["Explain {} to a curious adult.", "Write a short story that involves {}."]
_EDIT_TOKENS = 400
_NUM_CLIENTS = 16


class Contender(NamedTuple):
    name: str
    server: Server
    fields: Body  # added to each request

    @property
    def url(self) -> str:
        return f"{self.server.url}/v1"

    def num_steps(self) -> int:
        return sum(replica.get("steps", 0) for replica in self.server.stats()["replicas"])


def edit(instruction: str, is_numbered: bool = False) -> Body:
    """Agents often show a file with line numbers, and then prompt lookup loses its place at the end of each line."""
    content = f"```python\n{FILE}```\n\n{instruction} Reply with the whole file, and nothing else."
    if is_numbered:
        shown = "".join(f"{number}: {line}" for number, line in enumerate(FILE.splitlines(keepends=True), 1))
        content = f"{shown}\n{instruction} Reply with the whole Python file, without the line numbers."
    return {"messages": [{"role": "user", "content": content}], "max_tokens": _EDIT_TOKENS, "temperature": 0}


def prose(index: int, num_tokens: int, temperature: float) -> Body:
    content = _TASKS[index % len(_TASKS)].format(_TOPICS[index // len(_TASKS) % len(_TOPICS)])
    sampling = {"max_tokens": num_tokens, "min_tokens": num_tokens, "temperature": temperature, "seed": index}
    return {"messages": [{"role": "user", "content": content}], **sampling}


def _decoding_rate(run: Run) -> float:
    """Returns one client's tokens a second, leaving out the wait for each first token."""
    seconds = sum(each.total_s - each.first_token_s for each in run.timings)
    return sum(each.num_tokens - 1 for each in run.timings) / seconds


def _ratios(rates: list[float], baselines: list[float]) -> str:
    ratios = [rate / baseline for rate, baseline in zip(rates, baselines, strict=True)]
    return f"{statistics.median(ratios):.2f}x ({min(ratios):.2f} to {max(ratios):.2f})"


async def _compare(title: str, contenders: list[Contender], rounds: list[list[Body]]) -> bool:
    """Prints each contender's speed over that of those before it. A round's bodies are sent at once.

    Returns whether all wrote the same texts.
    """
    runs: dict[str, list[Run]] = {contender.name: [] for contender in contenders}
    num_steps = dict.fromkeys(runs, 0)  # which the machine's noise hardly touches
    for index, bodies in enumerate(rounds):
        first = index % len(contenders)
        for contender in contenders[first:] + contenders[:first]:
            salt = {"cache_salt": uuid.uuid4().hex}  # so that no turn finds its prompt in the prefix cache
            before, own_bodies = contender.num_steps(), [body | contender.fields | salt for body in bodies]
            runs[contender.name].append(await run_load(contender.url, own_bodies, len(bodies)))
            num_steps[contender.name] += contender.num_steps() - before

    texts = [[timing.text for run in each for timing in run.timings] for each in runs.values()]
    num_same = sum(len(set(versions)) == 1 for versions in zip(*texts, strict=True))
    print(f"{title}: {num_same} of {len(texts[0])} texts are the same for all")
    rates = {name: [run.tokens_per_s for run in each] for name, each in runs.items()}
    for index, name in enumerate(runs):
        print(f"  {name}: {statistics.median(rates[name]):.1f} tokens/s, {num_steps[name]} steps")
        for other in list(runs)[:index]:
            line = f"    over {other}: {_ratios(rates[name], rates[other])}"
            if len(rounds[0]) == 1:
                decoding, others = (list(map(_decoding_rate, runs[each])) for each in (name, other))
                line += f"; after the first token {_ratios(decoding, others)}"
            print(line, flush=True)
    return num_same == len(texts[0])


@contextmanager
def _servers(args: argparse.Namespace) -> Iterator[list[Contender]]:
    own_settings = {
        PLAIN: ["engine_args.prompt_lookup=false"],
        LOOKUP: [],
        DRAFT: [f"engine_args.speculative_config.model={args.draft}"],
    }
    with ExitStack() as stack:
        contenders = []
        for name, settings in own_settings.items():
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            flags = [word for each in ("kv_cache_tokens=4096", *settings, *args.set) for word in ("--set", each)]
            server = stack.enter_context(endstop_serve(folder, args.model, "--in-process", *flags))
            contenders.append(Contender(name, server, {}))
        yield contenders


async def _main(args: argparse.Namespace) -> None:
    with _servers(args) as contenders:
        plain, lookup, _ = contenders
        for contender in contenders:  # warm-up
            await run_load(contender.url, [prose(-1, min(32, args.tokens), 0.8)], 1)
        predicting = Contender(PREDICTION, lookup.server, {"prediction": {"type": "content", "content": FILE}})
        instructions = [EDITS[index % len(EDITS)] for index in range(args.rounds)]
        edits, numbered = ([[edit(each, is_numbered)] for each in instructions] for is_numbered in (False, True))
        agreements = [
            await _compare("Editing a file, 1 client", [plain, lookup, predicting], edits),
            await _compare("Editing a file shown with line numbers, 1 client", [lookup, predicting], numbered),
        ]
        for label, temperature in (("Sampled", 0.8), ("Greedy", 0)):
            alone = [[prose(index, args.tokens, temperature)] for index in range(args.rounds)]
            agreements.append(await _compare(f"{label} text, 1 client", contenders, alone))
            crowds = [
                [prose(index * _NUM_CLIENTS + client, args.tokens // 3, temperature) for client in range(_NUM_CLIENTS)]
                for index in range(args.rounds)
            ]
            # The draft model runs at 16 clients too, once, to show that it backs off.
            crowded = contenders if temperature else [plain, lookup]
            agreements.append(await _compare(f"{label} text, {_NUM_CLIENTS} clients", crowded, crowds))
    if not all(agreements):
        raise SystemExit("error: the texts differ.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--model", default=MODELS[-1])
    parser.add_argument("--draft", default=SMALL_MODEL)
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="as for endstop serve")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--tokens", type=int, default=120, help="of a free text at 1 client; 16 clients get a third")
    asyncio.run(_main(parser.parse_args()))
