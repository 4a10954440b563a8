"""Endstop's graph beside `vllm serve`, at the pace of a GPU."""
