"""Fetches and decodes a request's images, and places their tokens in its prompt."""
