"""What every engine owes the graph. transformers, jsonschema and re are the judges."""
