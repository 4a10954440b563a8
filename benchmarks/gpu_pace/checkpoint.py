"""The checkpoint under which the stand-in runs: a real tokenizer, weights that are never used, and its scripts."""

import json
import os
from pathlib import Path

from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM

TOKENIZER = "ibm-granite/granite-4.0-350m"
SCRIPTS_FILE = "scripts.json"  # the texts that the stand-in writes. A request's seed is its text's index.
STEP_FILE = "step_ms.txt"  # read again with each new request


def make_stand_in_importable() -> None:
    """vLLM's engine process imports it by name, from wherever that process starts."""
    paths = [str(Path(__file__).parents[2]), os.environ.get("PYTHONPATH")]
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, paths))


def write_checkpoint(folder: Path, scripts: list[str]) -> Path:
    tokenizer = AutoTokenizer.from_pretrained(TOKENIZER)
    config = LlamaConfig(
        vocab_size=len(tokenizer),
        hidden_size=32,
        intermediate_size=32,
        num_hidden_layers=1,
        num_attention_heads=1,
        max_position_embeddings=8192,
        tie_word_embeddings=True,
        bos_token_id=None,
        eos_token_id=tokenizer.eos_token_id,
    )
    LlamaForCausalLM(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    (folder / SCRIPTS_FILE).write_text(json.dumps(scripts))
    return folder
