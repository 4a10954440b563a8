"""What the dialects that take messages share, as they lower them to a `Conversation`: tools, past calls, thinking."""

from collections import Counter
from collections.abc import Sequence
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator
from pydantic_core import PydanticKnownError, from_json

from endstop.api.fields import Body
from endstop.protocol.constraints import Constraint, Tool
from endstop.protocol.errors import RequestError
from endstop.protocol.validation import quote

MAX_MESSAGES = 16384
MAX_TOOLS = 128
NO_IMAGE_IN_RESULT = "a tool's result must be text. Send the image in a user's message"

ReasoningEffort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]

_NO_ARGUMENTS = {"type": "object", "properties": {}, "additionalProperties": False}
_SHAPING = (  # the keywords by which a schema may ask for arguments
    *("properties", "additionalProperties", "patternProperties", "unevaluatedProperties", "propertyNames", "required"),
    *("minProperties", "enum", "$ref", "$dynamicRef", "allOf", "anyOf", "oneOf", "not", "if"),
)


class Function(Body):
    """A tool's definition."""

    ignored = frozenset({"strict"})  # every schema is strict

    name: Annotated[str, Field(pattern=r"^[A-Za-z0-9_.:/-]+$", max_length=128)]
    description: str | None = None
    parameters: dict[str, Any] | None = None

    @model_validator(mode="after")
    def _check_type(self) -> Self:
        kinds = (self.parameters or {}).get("type", "object")
        if "object" not in (kinds if isinstance(kinds, list) else [kinds]):
            raise ValueError(f'parameters has the type {quote(kinds)}, but a call\'s arguments are an "object"')
        return self

    @property
    def arguments_schema(self) -> dict[str, Any]:
        """The schema that the guide enforces. With no parameters listed it takes none, unlike in JSON Schema."""
        schema = dict(self.parameters or {})
        if (
            not any(schema.get(keyword) for keyword in _SHAPING)
            and "const" not in schema
            and schema.get("additionalProperties") != {}
        ):
            return _NO_ARGUMENTS
        if "$ref" in schema and isinstance(schema.get("allOf", []), list):  # the older drafts ignore its siblings
            schema["allOf"] = [*schema.get("allOf", []), {"$ref": schema.pop("$ref")}]
        return schema | {"type": "object"}

    def for_template(self) -> dict[str, Any]:
        parameters = self.parameters or _NO_ARGUMENTS
        function = {"name": self.name, "description": self.description or "", "parameters": parameters}
        return {"type": "function", "function": function}


def lower_tools(
    functions: Sequence[Function], mode: str, names: Sequence[str] | None, param_pattern: str
) -> dict[str, Any]:
    """Checks the tools against the choice among them, and returns the fields of a `Conversation` that hold them.

    `mode` is "none", "auto" or "required", and `names` narrows the choice. `param_pattern` gives the field that holds
    a tool's schema, from its index.
    """
    counts = Counter(function.name for function in functions)
    if twice := next((name for name, count in counts.items() if count > 1), None):
        raise RequestError(f"tools has two functions with the name {quote(twice)}.", "tools")
    if (unknown := next((name for name in names or () if name not in counts), None)) is not None:
        message = f"tool_choice names {quote(unknown)}, but tools has: {', '.join(counts) or 'none'}."
        raise RequestError(message, "tool_choice")
    tools = [
        Tool(
            it.name,
            Constraint.of("schema", it.arguments_schema, "tools", keeps_order=False),
            param_pattern.format(index),
        )
        for index, it in enumerate(functions)
    ]
    callable_tools = () if mode == "none" else tuple(it for it in tools if names is None or it.name in names)
    if mode == "required" and not callable_tools:
        raise RequestError("tool_choice requires a call, but there is no tool to call.", "tool_choice")
    return {
        "tools": callable_tools,
        # The model is shown all of them whichever is chosen, so that the prompt stays cached.
        "tool_definitions": [function.for_template() for function in functions] if callable_tools else [],
        "requires_call": mode == "required",
    }


def lower_call(call_id: str, name: str, arguments: str | dict[str, Any]) -> dict[str, Any]:
    """Returns an earlier call as chat templates take it. They write the arguments out as JSON themselves."""
    try:
        parsed = from_json(arguments or "{}") if isinstance(arguments, str) else arguments
    except ValueError:  # another server's, or cut off
        parsed = arguments
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": parsed}}


def template_variables(effort: ReasoningEffort | None, given: dict[str, Any]) -> dict[str, Any]:
    """Returns the client's variables for the chat template, over those by which templates know the effort."""
    return ({"reasoning_effort": effort, "enable_thinking": effort != "none"} if effort else {}) | given


def count_first(messages: Any) -> Any:
    """Refuses too long a list at once. Pydantic would first validate as many messages as are allowed."""
    if isinstance(messages, list) and len(messages) > MAX_MESSAGES:
        counts = {"field_type": "List", "max_length": MAX_MESSAGES, "actual_length": len(messages)}
        raise PydanticKnownError("too_long", counts)
    return messages
