"""The requests that every contender gets. The prose is Python's own language reference, which comes with Python."""

import json
import random
from collections.abc import Callable
from dataclasses import dataclass
from pydoc_data.topics import topics
from typing import Any

import jsonschema

from benchmarks.extraction import people
from benchmarks.load import Body, Timing, free_text

NAMES = "1,024-token prompt", "shared prefix", "extraction", "free text"
LONG_PROMPT, SHARED_PREFIX, EXTRACTION, FREE_TEXT = NAMES
CONCURRENCIES = 1, 16
WARM_UP = 0  # in the place of a concurrency

SCHEMA = {
    "type": "object",
    "properties": {
        "name": {"type": "string"},
        "age": {"type": "integer"},
        "occupation": {"type": "string"},
        # Each text has three. Left free, a model may write none for one server, which would then look faster.
        "events": {"type": "array", "items": {"type": "string"}, "minItems": 3, "maxItems": 3},
    },
    "required": ["name", "age", "occupation", "events"],
    "additionalProperties": False,
}
# With the schema in it already, Endstop adds nothing to the prompt, so every contender reads the same one.
_TASK = f"Extract the person's name, age, occupation and life events, as JSON with this schema:\n{json.dumps(SCHEMA)}"


@dataclass(frozen=True)
class Workload:
    name: str
    bodies: dict[int, list[Body]]  # by concurrency. No prompt comes twice.

    def is_valid(self, reply: Timing) -> bool:
        """A document that fits the schema, or else a reply of the full length."""
        if self.name != EXTRACTION:
            return bool(reply.num_tokens == self.bodies[WARM_UP][0]["max_tokens"])
        try:
            return jsonschema.Draft202012Validator(SCHEMA).is_valid(json.loads(reply.text))
        except ValueError:
            return False


def prose_tokens(tokenizer: Any) -> list[int]:
    """Its paragraphs of running text, each once."""
    paragraphs = dict.fromkeys(part for text in topics.values() for part in text.split("\n\n"))
    prose = (" ".join(part.split()) for part in paragraphs if part[:1].isalpha() and part.endswith("."))
    return list(tokenizer("\n\n".join(prose), verbose=False).input_ids)


def workloads(model: str, tokenizer: Any, seed: int) -> list[Workload]:
    rng, tokens = random.Random(seed), prose_tokens(tokenizer)
    starts = iter(rng.sample(range(0, len(tokens) - 1024, 64), 200))
    texts = iter(rng.sample([text for *_, text in people()], 50))

    def passage(length: int) -> list[int]:
        start = next(starts)
        return tokens[start : start + length]

    def chat(max_tokens: int, **contents: str) -> Body:
        messages = [{"role": role, "content": content} for role, content in contents.items()]
        return {"model": model, "messages": messages, "max_tokens": max_tokens, "temperature": 0}

    def question() -> Body:
        return chat(32, system=notes, user=f"Explain this: {tokenizer.decode(passage(24))}") | {"ignore_eos": True}

    def extraction() -> Body:
        response_format = {"type": "json_schema", "json_schema": {"name": "person", "schema": SCHEMA}}
        return chat(160, system=_TASK, user=next(texts)) | {"response_format": response_format}

    def workload(name: str, body: Callable[[], Body], at_1: int, at_16: int) -> Workload:
        counts = {WARM_UP: 1, 1: at_1, 16: at_16}
        return Workload(name, {each: [body() for _ in range(count)] for each, count in counts.items()})

    notes = f"Answer from these notes.\n\n{tokenizer.decode(passage(512))}"
    return [
        workload(LONG_PROMPT, lambda: free_text(model, passage(1024), 8), 3, 16),
        workload(SHARED_PREFIX, question, 4, 32),
        workload(EXTRACTION, extraction, 8, 32),
        workload(FREE_TEXT, lambda: free_text(model, passage(64), 64), 8, 32),
    ]
