"""Reads a GGUF file, llama.cpp's format, as a transformers checkpoint: a config, a tokenizer and named tensors."""

GGUF_NAME = "model.gguf"  # the link to the file, in the folder that is derived from it
