"""The tools that every dialect's requests may offer, and their lowering to the fields of a `Conversation`."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, ClassVar, Literal, NamedTuple, Self

from pydantic import Field, field_validator, model_validator
from pydantic_core import from_json

from endstop.api.fields import Body, parse_json, parsed_schema
from endstop.api.sloppy_schemas import parameters_as_meant
from endstop.protocol.constraints import TEXT_INPUT_KEY, Constraint, Tool
from endstop.protocol.errors import RequestError
from endstop.protocol.validation import quote

MAX_TOOLS = 128

ToolName = Annotated[str, Field(pattern=r"^[A-Za-z0-9_.:/-]+$", max_length=128)]

_NO_ARGUMENTS = {"type": "object", "properties": {}, "additionalProperties": False}
_SHAPING = (  # the keywords by which a schema may ask for arguments
    *("properties", "additionalProperties", "patternProperties", "unevaluatedProperties", "propertyNames", "required"),
    *("minProperties", "enum", "$ref", "$dynamicRef", "allOf", "anyOf", "oneOf", "not", "if"),
)


class OfferedTool(NamedTuple):
    """A tool in no dialect's terms: what the model is told of it, and what holds its calls."""

    description: str
    parameters: dict[str, Any]
    tool: Tool


class Function(Body):
    """A tool that takes JSON arguments."""

    unsupported: ClassVar = {"input_schema": [], "inputSchema": [], "schema": []}

    name: ToolName
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool = Field(False, description="Every schema is enforced. A strict one is refused if it has a mistake.")

    @field_validator("parameters", mode="before")
    @classmethod
    def _as_object(cls, parameters: Any) -> Any:
        """Some clients write the schema as a string of JSON, and PHP writes an empty object as a list."""
        return None if parameters in ([], "") else parsed_schema(parameters)

    @model_validator(mode="after")
    def _read_parameters(self) -> Self:
        if self.parameters and not self.strict:
            self.parameters = parameters_as_meant(self.parameters)
        kinds = (self.parameters or {}).get("type", "object")
        if "object" not in (kinds if isinstance(kinds, list) else [kinds]):
            raise ValueError(f'parameters has the type {quote(kinds)}, but a call\'s arguments are an "object"')
        return self

    def offered(self, param: str) -> OfferedTool:
        """`param` is the client's field that held the schema."""
        arguments = Constraint.of("schema", self._arguments_schema(), "tools", keeps_order=False)
        return OfferedTool(self.description or "", self.parameters or _NO_ARGUMENTS, Tool(self.name, arguments, param))

    def _arguments_schema(self) -> dict[str, Any]:
        """Returns the schema that the guide enforces. With no parameters listed it takes none, unlike JSON Schema."""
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


class InputFormat(Body):
    type: Literal["text", "grammar"]
    syntax: Literal["lark", "regex"] = "lark"
    definition: str | None = None

    @classmethod
    def _respelt(cls, data: dict[str, Any]) -> dict[str, Any]:
        nested = data.get("grammar")  # as chat has it
        return data | nested | {"grammar": None} if isinstance(nested, dict) else data

    @model_validator(mode="after")
    def _check_definition(self) -> Self:
        if self.type == "grammar":
            self._require("definition")
        return self


class CustomTool(Body):
    """A tool that takes text. Models are trained on functions, so it is shown as one that has a single string."""

    name: ToolName
    description: str | None = None
    format: InputFormat = InputFormat(type="text")

    def offered(self, param: str) -> OfferedTool:
        """`param` is the client's field that held the format."""
        text: dict[str, Any] = {"type": "string", "description": "The tool's whole input."}
        parameters = _NO_ARGUMENTS | {"properties": {TEXT_INPUT_KEY: text}, "required": [TEXT_INPUT_KEY]}
        if self.format.type == "text":
            constraint = Constraint.of("schema", parameters, param, keeps_order=False)
        else:
            is_lark, source = self.format.syntax == "lark", self.format.definition
            text["description"] += f" It must match this {'Lark grammar' if is_lark else 'pattern'}:\n{source}"
            constraint = Constraint.of("grammar" if is_lark else "regex", source, param)
        return OfferedTool(self.description or "", parameters, Tool(self.name, constraint, param))


class TextInput:
    """Reads a custom tool's text out of the arguments that the model writes for it, as they arrive."""

    def __init__(self) -> None:
        self.text: str = ""
        self._arguments = ""

    def add(self, arguments: str) -> str:
        """Returns the text that these further arguments add."""
        self._arguments += arguments
        known, parsed = len(self.text), from_json(self._arguments or "{", allow_partial="trailing-strings")
        self.text = str(parsed.get(TEXT_INPUT_KEY, self.text))
        return self.text[known:]


def lower_tools(offered: Sequence[OfferedTool], mode: str, names: Sequence[str] | None) -> dict[str, Any]:
    """Checks the tools against the choice among them, and returns the fields of a `Conversation` that hold them.

    `mode` is "none", "auto" or "required", and `names` narrows the choice.
    """
    if len(offered) > MAX_TOOLS:
        raise RequestError(f"tools has {len(offered)} tools in all, but the limit is {MAX_TOOLS}.", "tools")
    counts = Counter(each.tool.name for each in offered)
    if twice := next((name for name, count in counts.items() if count > 1), None):
        raise RequestError(f"tools has two functions with the name {quote(twice)}.", "tools")
    if (unknown := next((name for name in names or () if name not in counts), None)) is not None:
        message = f"tool_choice names {quote(unknown)}, but tools has: {', '.join(counts) or 'none'}."
        raise RequestError(message, "tool_choice")
    tools = () if mode == "none" else tuple(it.tool for it in offered if names is None or it.tool.name in names)
    if mode == "required" and not tools:
        raise RequestError("tool_choice requires a call, but there is no tool to call.", "tool_choice")
    definitions = [
        {"type": "function", "function": {"name": tool.name, "description": description, "parameters": parameters}}
        for description, parameters, tool in offered
    ]
    # The model is shown all of them whichever is chosen, so that the prompt stays cached.
    return {"tools": tools, "tool_definitions": definitions if tools else [], "requires_call": mode == "required"}


def lower_call(call_id: str, name: str, arguments: str | Mapping[str, Any]) -> dict[str, Any]:
    """Returns an earlier call as chat templates take it. They write the arguments out themselves."""
    try:
        parsed = parse_json(arguments or "{}") if isinstance(arguments, str) else arguments
    except ValueError:  # another server's, or cut off
        parsed = arguments
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": parsed}}
