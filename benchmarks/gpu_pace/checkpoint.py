"""The checkpoint under which the stand-in runs: a real tokenizer, weights that are never used, and its scripts."""

import json
from pathlib import Path

from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM

SCRIPTS_FILE = "scripts.json"  # the texts that the stand-in writes. A request's seed is its text's index.
STEP_FILE = "step_ms.txt"  # read again with each new request


def write_checkpoint(folder: Path, tokenizer_id: str, scripts: list[str]) -> Path:
    tokenizer = AutoTokenizer.from_pretrained(tokenizer_id)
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
