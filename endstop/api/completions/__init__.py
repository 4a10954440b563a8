"""OpenAI's Completions dialect: POST /v1/completions."""
