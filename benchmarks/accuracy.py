"""Whether guided output is right, and not only valid: its values beside the labels, and beside the model's free reply.

python -m benchmarks.accuracy --model ibm-granite/granite-4.0-350m
python -m benchmarks.accuracy --url http://127.0.0.1:8080/v1    # another server, such as llama-server

All replies are greedy. A free reply may have a code fence or prose around its JSON.
"""

import argparse
import asyncio
import json
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jsonschema

from benchmarks.labelled import Example, examples
from benchmarks.load import Body, run_load
from benchmarks.server import SMALL_MODEL, endstop_serve

_CLIENTS = 16
_MAX_TOKENS = 160


def _body(model: str, example: Example, is_guided: bool, quotes_schema: bool) -> Body:
    prompt = example.prompt
    if quotes_schema:
        # Without the last paragraph, SmolLM2-1.7B's unguided reply is a copy of the schema.
        keys = ", ".join(example.schema["properties"])
        prompt = (
            f"The answer must follow this schema:\n{json.dumps(example.schema)}\n\n{prompt}\n\n"
            f"Reply with only one JSON object, with the keys {keys}. Give values, not the schema."
        )
    body = {
        "model": model,
        "messages": [{"role": "user", "content": prompt}],
        "temperature": 0,
        "max_tokens": _MAX_TOKENS,
    }
    response_format = {"type": "json_schema", "json_schema": {"name": "reply", "schema": example.schema}}
    return body | {"response_format": response_format} if is_guided else body


async def _documents(url: str, bodies: list[Body]) -> list[Any]:
    """Returns the JSON in each reply, or None where there is none."""
    clients = asyncio.Semaphore(_CLIENTS)

    async def ask(body: Body) -> Any:
        async with clients:
            text = (await run_load(url, [body], 1)).timings[0].text
        try:
            return json.JSONDecoder().raw_decode(text, text.index("{"))[0]
        except ValueError:
            return None

    return await asyncio.gather(*map(ask, bodies))


def _marks(labels: Any, document: Any) -> Iterator[bool]:
    """Yields whether each labelled value is right. A list's length counts as one more."""
    if isinstance(labels, dict):
        for key, label in labels.items():
            yield from _marks(label, document.get(key, ...) if isinstance(document, dict) else ...)
    elif isinstance(labels, list):
        items = document if isinstance(document, list) else []
        yield len(items) == len(labels)
        for index, label in enumerate(labels):
            yield from _marks(label, items[index] if index < len(items) else ...)
    else:
        yield bool(document == labels)


def _is_valid(example: Example, document: Any) -> bool:
    validator = jsonschema.Draft202012Validator
    return validator(example.schema, format_checker=validator.FORMAT_CHECKER).is_valid(document)


async def _main(url: str, model: str, is_verbose: bool, is_peer: bool = False) -> None:
    cases = examples()

    async def score(title: str, is_guided: bool, quotes_schema: bool) -> list[Any]:
        documents = await _documents(url, [_body(model, each, is_guided, quotes_schema) for each in cases])
        marks = [
            mark for each, document in zip(cases, documents, strict=True) for mark in _marks(each.labels, document)
        ]
        num_valid = sum(map(_is_valid, cases, documents))
        print(
            f"{title}: {sum(marks)} of {len(marks)} values right, {num_valid} of {len(cases)} replies valid", flush=True
        )
        return documents

    await score("guided, with every default", is_guided=True, quotes_schema=False)
    if is_peer:
        await score("guided, with the schema in the prompt", is_guided=True, quotes_schema=True)
        return
    free = await score("unguided, with the schema in the prompt", is_guided=False, quotes_schema=True)
    guided = await score("guided, with that same prompt", is_guided=True, quotes_schema=True)
    pairs = [(one, other) for each, one, other in zip(cases, free, guided, strict=True) if _is_valid(each, one)]
    print(f"the same values as a valid unguided reply: {sum(one == other for one, other in pairs)} of {len(pairs)}")
    for one, other in pairs if is_verbose else ():
        if one != other:
            print(f"  unguided {one}\n  guided   {other}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--model", default=SMALL_MODEL)
    parser.add_argument(
        "--url",
        help="of a peer, ending in /v1, which gets only guided requests. By default, Endstop is started in process.",
    )
    parser.add_argument("--verbose", action="store_true", help="list the replies that differ")
    args = parser.parse_args()
    if args.url:
        asyncio.run(_main(args.url, args.model, args.verbose, is_peer=True))
    else:
        with tempfile.TemporaryDirectory() as folder, endstop_serve(Path(folder), "--in-process", args.model) as server:
            asyncio.run(_main(f"{server.url}/v1", args.model, args.verbose))
