"""Speculative decoding: where drafts come from, and which of them are worth their rows in a step."""
