"""The embedded engine. It needs only torch, transformers, numpy and numba.

The scheduler has one rule: each sequence's computed count catches up with its length, oldest first, under a token
budget for each step. Chunked prefill, decoding and jumping over forced tokens all follow from it. When pages run out,
the youngest sequence gives up its own and is computed again later.

A vision-language model is split at load into a plain decoder and an image encoder, which has a thread of its own. An
image's positions get negative ids from its digest, so the prefix cache needs to know nothing of images.
"""
