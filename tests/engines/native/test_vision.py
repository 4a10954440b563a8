"""Tiny vision-language models: tiles, several images, chunked prefill and a cramped pool, beside transformers."""

import asyncio

import pytest
import torch
import transformers

from tests.local import serving
from tests.pictures import chat_body, disc
from tests.real import VisionReference
from tests.tiny import sentencepiece_tokenizer, shaken

TEMPLATE = "{% for part in messages[0].content %}{{ part.text or '<image>' }}{% endfor %}"
SIZES = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2}
EYES = SIZES | {"image_size": 32, "patch_size": 8}


def save_idefics(folder, tokenizer):
    images = transformers.Idefics3ImageProcessorPil(size={"longest_edge": 64}, max_image_size={"longest_edge": 32})
    processor = transformers.Idefics3Processor(images, tokenizer, image_seq_len=4, chat_template=TEMPLATE)
    processor.save_pretrained(folder)
    text = SIZES | {"model_type": "llama", "vocab_size": len(tokenizer), "pad_token_id": 0}
    return transformers.Idefics3Config(text_config=text, vision_config=EYES, image_token_id=processor.image_token_id)


def save_llava(folder, tokenizer):
    tokenizer.add_special_tokens({"additional_special_tokens": ["<image>"]})
    images = transformers.CLIPImageProcessorPil(size={"shortest_edge": 32}, crop_size=32)
    options = {"patch_size": 8, "num_additional_image_tokens": 1, "vision_feature_select_strategy": "default"}
    processor = transformers.LlavaProcessor(images, tokenizer, chat_template=TEMPLATE, **options)
    processor.save_pretrained(folder)
    text = SIZES | {"model_type": "qwen2", "vocab_size": len(tokenizer), "num_key_value_heads": 1}
    return transformers.LlavaConfig(text_config=text, vision_config=EYES, image_token_index=processor.image_token_id)


@pytest.mark.parametrize("path", ["fused", "general"])
@pytest.mark.parametrize("save", [save_idefics, save_llava])
async def test_greedy_tokens_are_transformers(save, path, tmp_path):
    torch.manual_seed(0)
    config = save(tmp_path, sentencepiece_tokenizer())
    shaken(transformers.AutoModelForImageTextToText.from_config(config)).save_pretrained(tmp_path)
    red, blue, tall = disc("red"), disc("blue"), disc("red").rotate(90, expand=True)
    prompts = [["one", red, "two"], ["one", blue, "two"], [red, blue], [blue, red], [tall, "three"], ["hello"]]
    options = {"kv_cache_tokens": 240, "page_size": 4, "engine_args": {"fused": path == "fused"}}
    options["engine_args"]["max_num_batched_tokens"] = 7
    async with serving(tmp_path, tmp_path / "cache", **options) as model:
        bodies = [chat_body(parts, 40, ignore_eos=True) for parts in prompts]
        replies = await asyncio.gather(*(model.post("chat/completions", **body) for body in bodies * 2))
        assert model.engine.stats().path == path
    reference = VisionReference(tmp_path, {})
    expected = [reference.greedy(parts, 40) for parts in prompts]
    assert [reply["choices"][0]["token_ids"] for reply in replies] == expected * 2
    assert expected[0] != expected[1] != expected[2] != expected[3]  # so a cache that mixed images up would show
