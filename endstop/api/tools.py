"""Tools, and the choice among them, as chat spells them."""

import json
from collections import Counter
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator
from pydantic_core import PydanticCustomError, from_json

from endstop.api.fields import Body, Items
from endstop.errors import RequestError
from endstop.text.reply_parser import TOOL_NAME
from endstop.validation import quote

MAX_TOOLS = 128
_NO_ARGUMENTS = {"type": "object", "properties": {}, "additionalProperties": False}
_SHAPING = (  # the keywords by which a schema may ask for some
    *("properties", "additionalProperties", "patternProperties", "unevaluatedProperties", "propertyNames", "required"),
    *("minProperties", "enum", "$ref", "$dynamicRef", "allOf", "anyOf", "oneOf", "not", "if"),
)

Name = Annotated[str, Field(pattern=f"^{TOOL_NAME}$", max_length=128)]


class Function(Body):
    ignored = frozenset({"strict"})  # every schema is strict

    name: Name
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
        """A function that lists no parameters takes none, though JSON Schema would let it take any."""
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


class FunctionTool(Body):
    ignored = frozenset({"cache_control"})

    type: Literal["function"] = "function"
    function: Function


class FunctionName(Body):
    name: str


class Named(Body):
    type: Literal["function"] = "function"
    function: FunctionName


class AllowedTools(Body):
    mode: Literal["auto", "required"] = "auto"
    tools: Items[Named]


class ToolChoice(Body):
    type: Literal["none", "auto", "required", "function", "allowed_tools"] = "function"
    function: FunctionName | None = None
    allowed_tools: AllowedTools | None = None

    @model_validator(mode="after")
    def _check_type(self) -> Self:
        for name in ("function", "allowed_tools"):
            if (self.type == name) == (getattr(self, name) is None):
                raise ValueError(
                    f'type is "{self.type}", so {name} {"is required" if self.type == name else "has no place"}'
                )
        return self

    @property
    def mode(self) -> str:
        return self.allowed_tools.mode if self.allowed_tools else "required" if self.function else self.type

    @property
    def names(self) -> list[str] | None:
        """Those that it narrows the choice to."""
        if self.allowed_tools:
            return [each.function.name for each in self.allowed_tools.tools]
        return [self.function.name] if self.function else None


def _as_choice(choice: Any) -> Any:
    if choice in ("none", "auto", "required"):
        return {"type": choice}
    if not isinstance(choice, dict):
        raise PydanticCustomError("union", 'must be "none", "auto", "required" or an object that names a function')
    return choice


class CalledFunction(Body):
    ignored = frozenset({"parsed_arguments"})

    name: str
    arguments: str | dict[str, Any] = ""


class PastCall(Body):
    ignored = frozenset({"index"})

    id: str = ""
    type: Literal["function"] = "function"
    function: CalledFunction

    def for_template(self) -> dict[str, Any]:
        """Templates write the arguments out as JSON themselves."""
        try:
            given = self.function.arguments
            arguments = from_json(given or "{}") if isinstance(given, str) else given
        except ValueError:  # another server's, or cut off
            arguments = self.function.arguments
        return {"id": self.id, "type": self.type, "function": {"name": self.function.name, "arguments": arguments}}


class ToolFields(Body):
    tools: Annotated[Items[FunctionTool], Field(max_length=MAX_TOOLS)] = []
    tool_choice: Annotated[
        ToolChoice, BeforeValidator(_as_choice, json_schema_input_type=Literal["none", "auto", "required"] | ToolChoice)
    ] = ToolChoice(type="auto")
    parallel_tool_calls: bool = True

    @model_validator(mode="after")
    def _check_tools(self) -> Self:
        names = Counter(tool.function.name for tool in self.tools)
        if twice := next((name for name, count in names.items() if count > 1), None):
            raise RequestError(f"tools has two functions with the name {quote(twice)}.", "tools")
        if (unknown := next((name for name in self.tool_choice.names or () if name not in names), None)) is not None:
            message = f"tool_choice names {quote(unknown)}, but tools has: {', '.join(names) or 'none'}."
            raise RequestError(message, "tool_choice")
        if self.tool_choice.mode == "required" and not self.callable_tools:
            raise RequestError("tool_choice requires a call, but there is no tool to call.", "tool_choice")
        try:
            json.dumps([tool.function.parameters for tool in self.tools], allow_nan=False)
        except ValueError:
            raise RequestError("tools has a number too large for a double.", "tools") from None
        return self

    @property
    def callable_tools(self) -> dict[str, Function]:
        """By the field that holds each one's schema."""
        names = [] if self.tool_choice.mode == "none" else self.tool_choice.names
        return {
            f"tools[{index}].function.parameters": tool.function
            for index, tool in enumerate(self.tools)
            if names is None or tool.function.name in names
        }

    @property
    def shown_tools(self) -> list[dict[str, Any]]:
        """All of them whichever is chosen, so that the prompt stays cached. None, if the model may call none."""
        shown = self.tools if self.callable_tools else []
        return [
            {
                "type": "function",
                "function": {
                    "name": it.name,
                    "description": it.description or "",
                    "parameters": it.parameters or _NO_ARGUMENTS,
                },
            }
            for it in (tool.function for tool in shown)
        ]
