"""Embeddings through HTTP beside sentence-transformers in this process, and beside ONNX Runtime.

python -m benchmarks.pooling
python -m benchmarks.pooling --onnx Xenova/all-MiniLM-L6-v2    # after pip install onnxruntime
"""

import argparse
import asyncio
import random
import statistics
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import aiohttp
import numpy as np
from huggingface_hub import hf_hub_download
from sentence_transformers import SentenceTransformer

from benchmarks.extraction import people
from benchmarks.server import endstop_serve
from endstop.stages.engine_loader import usable_cores

_MODEL = "sentence-transformers/all-MiniLM-L6-v2"
_WORDS = [word for *_, text in people() for word in text.split()]

Encode = Callable[[list[str]], Any]


def mixed_texts(count: int, rng: random.Random) -> list[str]:
    """From 4 to 150 words, evenly on a log scale: queries, sentences and passages."""
    spans = ((rng.randrange(len(_WORDS) - 150), round(4 * 37.5 ** rng.random())) for _ in range(count))
    return [" ".join(_WORDS[start : start + length]) for start, length in spans]


async def _through_http(url: str, requests: list[list[str]], num_clients: int) -> None:
    queue = iter(requests)

    async def client(session: aiohttp.ClientSession) -> None:
        for texts in queue:
            body = {"input": texts, "encoding_format": "base64"}  # as the OpenAI SDK asks
            async with session.post(f"{url}/v1/embeddings", json=body, raise_for_status=True) as response:
                assert len((await response.json())["data"]) == len(texts)

    async with aiohttp.ClientSession() as session:
        await asyncio.gather(*(client(session) for _ in range(num_clients)))


def _rate(count: int, work: Callable[[], Any]) -> float:
    start = time.perf_counter()
    work()
    return count / (time.perf_counter() - start)


def _onnx_encoder(repository: str, reference: Any, batch_size: int) -> Encode:
    """Returns a function that embeds texts in float32 as `reference` does, in batches of like length."""
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = usable_cores()
    session = onnxruntime.InferenceSession(hf_hub_download(repository, "onnx/model.onnx"), options)

    def encode(texts: list[str]) -> Any:
        rows = reference.tokenizer(texts, truncation=True, max_length=reference.max_seq_length).input_ids
        order = np.argsort([len(row) for row in rows])
        vectors: dict[int, Any] = {}
        for start in range(0, len(rows), batch_size):
            indices = order[start : start + batch_size]
            ids, mask = np.zeros((2, len(indices), len(rows[indices[-1]])), np.int64)
            for place, index in enumerate(indices):
                ids[place, : len(rows[index])], mask[place, : len(rows[index])] = rows[index], 1
            states, *_ = session.run(None, {"input_ids": ids, "attention_mask": mask, "token_type_ids": 0 * ids})
            sums = (mask[:, None].astype(np.float32) @ states)[:, 0]
            vectors.update(zip(indices, sums / np.linalg.norm(sums, axis=1, keepdims=True), strict=True))
        return np.stack([vectors[index] for index in range(len(rows))])

    sample = mixed_texts(8, random.Random(1))
    np.testing.assert_allclose(encode(sample), reference.encode(sample), atol=1e-4)
    return encode


def _rates(url: str, peers: dict[str, Encode], texts: list[str], num_clients: int, size: int) -> dict[str, float]:
    requests = [texts[start : start + size] for start in range(0, len(texts), size)]
    rates = {"Endstop": _rate(len(texts), lambda: asyncio.run(_through_http(url, requests, num_clients)))}
    for name, encode in peers.items():
        rates[f"{name}, a call for each request"] = _rate(len(texts), partial(list, map(encode, requests)))
        if size > 1:
            rates[f"{name}, every text in one call"] = _rate(len(texts), partial(encode, texts))
    return rates


def _main(args: argparse.Namespace) -> None:
    reference, rng = SentenceTransformer(args.model, device="cpu"), random.Random(0)
    peers: dict[str, Encode] = {"encode": reference.encode}
    if args.onnx:
        peers["ONNX Runtime"] = _onnx_encoder(args.onnx, reference, args.onnx_batch_size)
    options = ["--in-process"] if args.in_process else []
    with tempfile.TemporaryDirectory() as folder, endstop_serve(Path(folder), args.model, *options) as server:
        _rates(server.url, peers, mixed_texts(64, rng), 2, 32)  # warm-up
        for num_clients, size, count in ((16, 32, 512), (32, 1, 256)):
            runs = [_rates(server.url, peers, mixed_texts(count, rng), num_clients, size) for _ in range(args.repeats)]
            ours = statistics.median(run["Endstop"] for run in runs)
            print(f"{num_clients} clients, {size} text(s) a request: {ours:.0f} texts/s")
            for name in list(runs[0])[1:]:
                theirs = statistics.median(run[name] for run in runs)
                ratio = statistics.median(run["Endstop"] / run[name] for run in runs)
                print(f"  {name}: {theirs:.0f} texts/s, ratio {ratio:.2f}x")


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--model", default=_MODEL)
    parser.add_argument("--onnx", metavar="REPOSITORY", help="one with onnx/model.onnx, of the same mean-pooled model")
    parser.add_argument("--onnx-batch-size", type=int, default=8)
    parser.add_argument("--in-process", action="store_true")
    parser.add_argument("--repeats", type=int, default=3)
    _main(parser.parse_args())
