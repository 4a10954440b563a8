"""Random-weight checkpoints of vision-language models, each with its processor."""

import torch
import transformers

from tests.tiny import sentencepiece_tokenizer, shaken

TEMPLATE = "{% for part in messages[0].content %}{{ part.text or '<image>' }}{% endfor %}"
SIZES = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2}
EYES = SIZES | {"image_size": 32, "patch_size": 8}


def save_idefics_checkpoint(folder):
    tokenizer = sentencepiece_tokenizer()
    images = transformers.Idefics3ImageProcessorPil(size={"longest_edge": 64}, max_image_size={"longest_edge": 32})
    processor = transformers.Idefics3Processor(images, tokenizer, image_seq_len=4, chat_template=TEMPLATE)
    processor.save_pretrained(folder)
    text = SIZES | {"model_type": "llama", "vocab_size": len(tokenizer), "pad_token_id": 0}
    config = transformers.Idefics3Config(text_config=text, vision_config=EYES, image_token_id=processor.image_token_id)
    return _save_weights(folder, config)


def save_llava_checkpoint(folder, decoder=(), **settings):
    tokenizer = sentencepiece_tokenizer()
    tokenizer.add_special_tokens({"additional_special_tokens": ["<image>"]})
    images = transformers.CLIPImageProcessorPil(size={"shortest_edge": 32}, crop_size=32)
    options = {"patch_size": 8, "num_additional_image_tokens": 1, "vision_feature_select_strategy": "default"}
    processor = transformers.LlavaProcessor(images, tokenizer, chat_template=TEMPLATE, **options)
    processor.save_pretrained(folder)
    text = SIZES | {"model_type": "qwen2", "vocab_size": len(tokenizer), "num_key_value_heads": 1} | dict(decoder)
    settings |= {"text_config": text, "vision_config": EYES, "image_token_index": processor.image_token_id}
    return _save_weights(folder, transformers.LlavaConfig(**settings))


def save_granite_llava_checkpoint(folder):
    """Its decoder scales images' embeddings too, and only its outer config ties the head."""
    decoder = {"model_type": "granite", "embedding_multiplier": 0.3}
    return save_llava_checkpoint(folder, decoder, tie_word_embeddings=True)


def _save_weights(folder, config):
    torch.manual_seed(0)
    shaken(transformers.AutoModelForImageTextToText.from_config(config)).save_pretrained(folder)
    return folder
