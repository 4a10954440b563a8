"""Guides the arguments of a tool call that are not plain JSON under a schema, and translates them into JSON."""
