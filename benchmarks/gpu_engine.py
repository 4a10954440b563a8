"""An engine's speed on a GPU, in this process and with no graph around it.

python -m benchmarks.gpu_engine --model ID [--engine vllm] [--random-weights] [--engine-args JSON]

With `--random-weights` only the model's config and tokenizer are read. A dense model's speed does not depend on the
values of its weights, but the text is then nonsense, which gives a guide other work than real text does.
"""

import argparse
import asyncio
import json
import random
import statistics
import tempfile
import time
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

import jsonschema
import torch
import transformers

from benchmarks.gpu_pace.workload import make_task
from endstop.config.model import ModelConfig
from endstop.config.server import ServerConfig
from endstop.engines.interface import Engine
from endstop.models.checkpoint import Checkpoint
from endstop.models.recipes import ModelInfo, load_model_info
from endstop.protocol.constraints import Constraint
from endstop.protocol.messages import GenerationRequest, SamplingParams
from endstop.stages.engine_loader import local_resources, start_engine
from endstop.stages.registry import open_registry

_NUM_SCHEMAS = 8
_MAX_MODEL_LEN = 8192


@dataclass(frozen=True)
class Cell:
    num_streams: int
    prompt_tokens: int = 64
    max_tokens: int = 256
    top_p: float = 1.0
    is_guided: bool = False


CELLS = {
    "1 stream": Cell(1),
    "16 streams": Cell(16),
    "64 streams": Cell(64),
    "256 streams": Cell(256),
    "256 streams, top-p": Cell(256, top_p=0.9),
    "1 stream, guided": Cell(1, max_tokens=512, is_guided=True),
    "64 streams, guided": Cell(64, max_tokens=512, is_guided=True),
    "512-token prompt": Cell(1, prompt_tokens=512, max_tokens=32),
    "8,000-token prompt": Cell(1, prompt_tokens=8000, max_tokens=64),
}


@dataclass(frozen=True)
class Reply:
    first_s: float
    last_s: float
    token_ids: list[int]


def write_random_weights(model: str, folder: Path) -> Path:
    source = Checkpoint(model).metadata_folder()
    config = transformers.AutoConfig.from_pretrained(source)
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained(source).save_pretrained(folder)
    torch.cuda.empty_cache()
    return folder


def make_requests(cell: Cell, model: ModelInfo, rng: random.Random) -> list[GenerationRequest]:
    """No two prompts share a prefix. Only a guided reply may stop early."""
    requests = []
    for index in range(cell.num_streams):
        prompt = tuple(rng.choices(range(100, model.vocabulary.size // 2), k=cell.prompt_tokens))
        stop_ids = frozenset(model.vocabulary.end_ids if cell.is_guided else ())
        sampling = SamplingParams(cell.max_tokens, index, False, 0.8, cell.top_p, stop_token_ids=stop_ids)
        schema = Constraint("schema", json.dumps(make_task(index % _NUM_SCHEMAS).schema)) if cell.is_guided else None
        # The engine wakes its reader only for the first token and the last.
        requests.append(GenerationRequest(str(index), prompt, sampling, chunk_interval_s=3600, constraint=schema))
    return requests


async def complete(engine: Engine, request: GenerationRequest, start: float) -> Reply:
    arrivals = [(time.perf_counter() - start, chunk.token_ids) async for chunk in engine.generate(request)]
    return Reply(arrivals[0][0], arrivals[-1][0], [token_id for _, token_ids in arrivals for token_id in token_ids])


async def measure(engine: Engine, requests: list[GenerationRequest], model: ModelInfo) -> tuple[float, float, float]:
    """Returns the tokens a second over all streams, and a stream's median ms to its first token and for each other."""
    start = time.perf_counter()
    replies = await asyncio.gather(*(complete(engine, request, start) for request in requests))
    for request, reply in zip(requests, replies, strict=True):
        if request.constraint:
            document = b"".join(model.vocabulary.content_bytes[token_id] for token_id in reply.token_ids)
            jsonschema.validate(json.loads(document), json.loads(request.constraint.source))
    return (
        sum(len(reply.token_ids) for reply in replies) / max(reply.last_s for reply in replies),
        1000 * statistics.median(reply.first_s for reply in replies),
        1000 * statistics.median((reply.last_s - reply.first_s) / (len(reply.token_ids) - 1) for reply in replies),
    )


async def run(model_id: str, args: argparse.Namespace, cache_dir: Path) -> None:
    settings: dict[str, Any] = {"engine": args.engine, "device": args.device, "engine_args": args.engine_args}
    config = ModelConfig(id=model_id, max_model_len=args.max_model_len, **settings)
    server, rng = ServerConfig(models=[config], cache_dir=str(cache_dir)), random.Random(0)
    with closing(open_registry(server)) as store:
        model, start = await load_model_info(store.client, config), time.perf_counter()
        with closing(cast(Engine, await start_engine(config, store.client, local_resources(config, server)))) as engine:
            stats = engine.stats()
            print(f"{stats.engine} on {stats.device}, {stats.path}: started in {time.perf_counter() - start:.0f} s")
            for name in args.cells:
                rounds = [
                    await measure(engine, make_requests(CELLS[name], model, rng), model) for _ in range(args.rounds)
                ]
                speed, first_ms, token_ms = max(rounds)  # the first round may compile schemas and kernels
                print(
                    f"{name:20} {speed:7.0f} tokens/s, first token {first_ms:7.1f} ms, then {token_ms:6.2f} ms",
                    flush=True,
                )


def main(args: argparse.Namespace) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        model = str(write_random_weights(args.model, folder / "model")) if args.random_weights else args.model
        asyncio.run(run(model, args, folder / "cache"))


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--model", required=True)
    parser.add_argument("--random-weights", action="store_true")
    parser.add_argument("--engine", choices=["native", "vllm"], default="native")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--engine-args", type=json.loads, default={})
    parser.add_argument("--max-model-len", type=int, default=_MAX_MODEL_LEN)
    parser.add_argument("--cells", nargs="+", choices=CELLS, default=list(CELLS))
    parser.add_argument("--rounds", type=int, default=2, help="the fastest counts")
    main(parser.parse_args())
