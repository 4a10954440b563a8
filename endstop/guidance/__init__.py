"""Holds a reply to a schema, a pattern or a grammar, and closes it within its budget."""
