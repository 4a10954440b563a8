"""LoRA adapters with random weights, and PEFT as the judge."""

import copy

import torch


def save_adapter(folder, base, seed=0, **settings):
    """Saves an adapter of the model as PEFT does, and returns a copy of the model with it merged in."""
    import peft

    torch.manual_seed(seed)
    defaults = {"r": 4, "lora_alpha": 8, "target_modules": "all-linear", "init_lora_weights": False}
    adapted = peft.get_peft_model(copy.deepcopy(base), peft.LoraConfig(**defaults | settings))
    adapted.save_pretrained(folder)
    return adapted.merge_and_unload().eval()
