"""The OpenAI HTTP API: request and reply shapes, errors and routes."""
