"""What LoRA costs: 16 streams spread over eight adapters of rank 16, beside the same streams on the base model.

python -m benchmarks.adapters [--model ID] [--set KEY=VALUE]...

The adapters have random weights, in float32 as PEFT saves them, on every linear layer.
"""

import argparse
import asyncio
import json
import statistics
import tempfile
from pathlib import Path

import torch
from safetensors.torch import save_file

from benchmarks.load import free_text, random_prompts, run_load
from benchmarks.server import MODELS, endstop_serve
from endstop.models.adapters import CONFIG_FILE, WEIGHTS_FILE, LinearLayers, read_linear_layers
from endstop.models.checkpoint import Checkpoint

_NUM_ADAPTERS, _RANK, _NUM_CLIENTS = 8, 16, 16
_PROMPT_TOKENS, _NEW_TOKENS = 32, 64


def write_adapter(folder: Path, layers: LinearLayers) -> dict[str, str]:
    """Returns its entry for the config."""
    tensors = {}
    for name, (num_outputs, num_inputs) in layers.items():
        tensors[f"base_model.model.{name}.lora_A.weight"] = torch.randn(_RANK, num_inputs) / num_inputs**0.5
        tensors[f"base_model.model.{name}.lora_B.weight"] = torch.randn(num_outputs, _RANK) / 100
    folder.mkdir()
    save_file(tensors, folder / WEIGHTS_FILE)
    settings = {"peft_type": "LORA", "r": _RANK, "lora_alpha": _RANK}
    targets = sorted({name.rpartition(".")[2] for name in layers})
    (folder / CONFIG_FILE).write_text(json.dumps(settings | {"target_modules": targets}))
    return {"name": folder.name, "id": str(folder)}


def tokens_per_s(url: str, names: list[str]) -> float:
    prompts = enumerate(random_prompts(_NUM_CLIENTS, _PROMPT_TOKENS))
    bodies = [free_text(names[index % len(names)], it, _NEW_TOKENS) | {"temperature": 0.8} for index, it in prompts]
    return asyncio.run(run_load(f"{url}/v1", bodies, _NUM_CLIENTS)).tokens_per_s


def main(args: argparse.Namespace) -> None:
    layers = read_linear_layers(Checkpoint(args.model).metadata_folder(), False)
    with tempfile.TemporaryDirectory() as scratch:
        entries = [write_adapter(Path(scratch) / f"adapter-{index}", layers) for index in range(_NUM_ADAPTERS)]
        names = [entry["name"] for entry in entries]
        settings = ["name=base", "kv_cache_tokens=4096", f"adapters={json.dumps(entries)}", *args.set]
        with endstop_serve(Path(scratch), args.model, "--in-process", *(f"--set={it}" for it in settings)) as server:
            tokens_per_s(server.url, names)  # loads them
            rounds = [(tokens_per_s(server.url, ["base"]), tokens_per_s(server.url, names)) for _ in range(args.rounds)]
    ratios = [adapted / base for base, adapted in rounds]
    print(
        f"{args.model}: the base has {statistics.median(base for base, _ in rounds):.0f} tokens/s, and the adapters "
        f"{statistics.median(ratios):.2f}x that ({min(ratios):.2f} to {max(ratios):.2f})"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--model", default=MODELS[-1])
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="as for endstop serve")
    parser.add_argument("--rounds", type=int, default=5)
    main(parser.parse_args())
