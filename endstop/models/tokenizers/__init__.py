"""Converts between text and token ids with a checkpoint's tokenizer and chat template."""
