"""Follows a JSON Schema: compiles it once into a `Plan`, and then parses each document byte by byte against that."""
