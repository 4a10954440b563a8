"""Anthropic's Messages dialect: POST /v1/messages and /v1/messages/count_tokens."""
