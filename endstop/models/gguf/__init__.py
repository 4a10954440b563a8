"""Reads a GGUF file, llama.cpp's format, as a transformers checkpoint: a config, a tokenizer and named tensors."""
