"""The compiled form of a JSON Schema, which does not depend on the model."""

import json
from dataclasses import dataclass, fields
from typing import Any, Self, get_args

from endstop.guidance.schema.exact_endings import ExactEndings
from endstop.guidance.schema.filler import Filler
from endstop.guidance.schema.position import Position
from endstop.guidance.schema.shapes import Nodes, Shape
from endstop.guidance.schema.state import JsonState, SchemaTools
from endstop.guidance.schema.validator import Validator
from endstop.protocol.constraints import JsonStyle

_SHAPES = {kind.__name__: kind for kind in get_args(Shape)}


@dataclass(frozen=True)
class Plan:
    """A schema with its table of nodes, each a list of the shapes that a value may have. `root` is the document's."""

    schema: Any
    draft: str
    style: JsonStyle
    nodes: Nodes
    root: int
    examples: list[bytes | None]  # each node's cheapest value
    exact_examples: list[bytes | None]  # the same, among the values that have exact shapes throughout

    def start(self, validator: Validator | None = None) -> JsonState:
        """Returns the parser state before any text. A validator is built unless one is given."""
        is_spaced = self.style == "spaced"
        tools = SchemaTools(
            Filler(self.nodes, self.examples, is_spaced),
            validator or Validator(self.schema, self.draft),
            ExactEndings(self.nodes, self.exact_examples, is_spaced),
        )
        return JsonState(tools, Position.at_start(self.nodes, self.root, self.style))

    def dump(self) -> str:
        """Returns the plan as JSON, which unlike msgpack can hold a schema's integers of any size."""
        return json.dumps(vars(self), default=_as_data)

    @classmethod
    def load(cls, text: str) -> Self:
        data = json.loads(text)
        nodes = [[_SHAPES[kind](*values) for kind, *values in shapes] for shapes in data["nodes"]]
        examples = {name: [text and text.encode() for text in data[name]] for name in ("examples", "exact_examples")}
        return cls(**data | examples | {"nodes": nodes})


def _as_data(value: Shape | bytes) -> Any:
    if isinstance(value, bytes):
        return value.decode()
    return [type(value).__name__, *(getattr(value, field.name) for field in fields(value))]
