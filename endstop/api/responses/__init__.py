"""OpenAI's Responses dialect, without stored state: POST /v1/responses."""
