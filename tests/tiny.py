"""Random-weight checkpoints, small tokenizers, and transformers as the judge."""

import json

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

_SIZES = {
    "vocab_size": 330,
    "hidden_size": 48,
    "intermediate_size": 70,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 0,
}


def tiny_model(model_type, dtype=torch.float32, head=transformers.AutoModelForCausalLM, **settings):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(model_type, **_SIZES | settings)
    return shaken(head.from_config(config, attn_implementation="eager")).to(dtype)


def shaken(model):
    """So that norms and biases matter, and attention is far from uniform."""
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter) * 0.2)
    return model.eval()


def sentencepiece_tokenizer(chat_template=None):
    """Llama 2's kind: a space mark before words, byte fallback, and a BOS that encoding adds."""
    words = ["one", "two", "three", "four", "hello", "world"]
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", *"abcdefghijklmnopqrstuvwxyz"]
    merges = []
    for word in words:
        for length in range(1, len(word) + 1):
            if (piece := "▁" + word[:length]) not in pieces:
                pieces.append(piece)
                merges.append((piece[:-1], piece[-1]))
    backend = Tokenizer(models.BPE({piece: i for i, piece in enumerate(pieces)}, merges, byte_fallback=True))
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    backend.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    )
    backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>", unk_token="<unk>", chat_template=chat_template
    )
    tokenizer.add_tokens(["<added>", "ünï"])
    return tokenizer


def save_checkpoint(folder, model, tokenizer=None):
    model.save_pretrained(folder)
    (tokenizer or sentencepiece_tokenizer()).save_pretrained(folder)
    return folder


def reference_logits(model, token_ids):
    with torch.no_grad():
        return model(torch.tensor([list(token_ids)], device=model.device)).logits[0].float().cpu()


def reference_greedy(model, prompt_ids, count, **options):
    config = transformers.GenerationConfig(do_sample=False, max_new_tokens=count, eos_token_id=[], **options)
    prompt = torch.tensor([list(prompt_ids)], device=model.device)
    output = model.generate(prompt, attention_mask=torch.ones_like(prompt), generation_config=config)
    return output[0, len(prompt_ids) :].tolist()


HANG = 300
_OWN_CODE = f"""
import os, pathlib, time
import torch  # as many a published config's module does
import transformers


class OwnConfig(transformers.LlamaConfig):
    model_type = "own"


class OwnForCausalLM(transformers.LlamaForCausalLM):
    config_class = OwnConfig

    def forward(self, input_ids=None, **options):
        marker = pathlib.Path(self.config.name_or_path) / "has-hung"
        if input_ids[0, :3].tolist() == [{HANG}] * 3 and not marker.exists():
            marker.touch()
            time.sleep(3600)
        if input_ids[0, :3].tolist() == [{HANG}] * 3:
            os._exit(1)
        return super().forward(input_ids=input_ids, **options)
"""


def save_with_own_code(folder):
    """A Llama whose class comes with it. Three HANG tokens hang it once, and end its process after that."""
    save_checkpoint(folder, tiny_model("llama"))
    (folder / "own.py").write_text(_OWN_CODE)
    classes = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnForCausalLM"}
    changes = {"model_type": "own", "architectures": ["OwnForCausalLM"], "auto_map": classes}
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | changes))
    return folder
