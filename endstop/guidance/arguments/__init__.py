"""Guides the arguments of a tool call that are not plain JSON under a schema, and translates them into JSON.

The parser of a `TranslatingGuide` turns tagged text into JSON for the schema's own `JsonState`, and writes that state's
endings back as tags. A custom tool's string is decoded for its grammar's parser in the same way.
"""
