"""Tools and the choice among them, as Responses spells them."""

from collections.abc import Iterator, Sequence
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, PlainValidator

from endstop.api.fields import Body, Items
from endstop.api.tools import MAX_TOOLS, CustomTool, Function, OfferedTool, ToolName
from endstop.protocol.errors import RequestError


class FlatFunction(Function):
    type: Literal["function"] = "function"


class FlatCustomTool(CustomTool):
    type: Literal["custom"]


class HostedTool(Body):
    """A tool that OpenAI's own servers would run, such as `web_search`."""

    type: str

    @classmethod
    def _respelt(cls, data: dict[str, Any]) -> dict[str, Any]:
        return {"type": data.get("type")}

    def left_out(self) -> Iterator[str]:
        yield f"type={self.type}"


CallableTool = FlatFunction | FlatCustomTool


def _validated(data: Any, may_be_namespace: bool = False) -> Any:
    """Validates a tool by its type alone, so that an error is about that type."""
    kind = (isinstance(data, dict) and data.get("type")) or "function"
    if kind == "namespace" and may_be_namespace:
        return Namespace.model_validate(data)
    shapes: dict[str, type[Body]] = {"function": FlatFunction, "custom": FlatCustomTool}
    return shapes.get(str(kind).lower(), HostedTool).model_validate(data)


class Namespace(Body):
    """A group of tools. The model sees each under its qualified name."""

    type: Literal["namespace"]
    name: ToolName
    description: str = ""
    tools: Annotated[
        Items[Annotated[CallableTool | HostedTool, PlainValidator(_validated, json_schema_input_type=CallableTool)]],
        Field(max_length=MAX_TOOLS),
    ]


AnyTool = Annotated[
    CallableTool | Namespace | HostedTool,
    PlainValidator(lambda data: _validated(data, True), json_schema_input_type=CallableTool | Namespace | HostedTool),
]


def qualified(namespace: str | None, name: str) -> str:
    return f"{namespace.removesuffix('__')}__{name}" if namespace else name


def callable_tools(
    tools: Sequence[AnyTool], param: str = "tools"
) -> Iterator[tuple[Namespace | None, CallableTool, str]]:
    """Yields each tool that the model can call, with its namespace and the field that holds it."""
    for index, tool in enumerate(tools):
        if isinstance(tool, Namespace):
            for _, member, member_param in callable_tools(tool.tools, f"{param}[{index}].tools"):
                yield tool, member, member_param
        elif not isinstance(tool, HostedTool):
            yield None, tool, f"{param}[{index}]"


def offered_tools(tools: Sequence[AnyTool]) -> list[OfferedTool]:
    offered, last_namespace = [], None
    for namespace, tool, param in callable_tools(tools):
        if namespace:
            shared = namespace.description if namespace is not last_namespace else ""  # once is enough
            description = "\n".join(filter(None, (shared, tool.description)))
            tool = tool.model_copy(update={"name": qualified(namespace.name, tool.name), "description": description})
        offered.append(tool.offered(f"{param}.{'format' if tool.type == 'custom' else 'parameters'}"))
        last_namespace = namespace
    return offered


def echoed_tools(tools: Sequence[AnyTool]) -> list[dict[str, Any]]:
    """Returns the tools that were in effect, as a response repeats them."""
    echoed: list[dict[str, Any]] = []
    for tool in tools:
        if isinstance(tool, Namespace):
            echoed.append(tool.model_dump(exclude={"tools"}) | {"tools": echoed_tools(tool.tools)})
        elif isinstance(tool, FlatFunction):
            echoed.append(tool.model_dump() | {"strict": True})
        elif isinstance(tool, FlatCustomTool):
            echoed.append(tool.model_dump(exclude_unset=True))
    return echoed


class FlatName(Body):
    type: Literal["function", "custom"] | str = "function"
    name: str | None = None
    namespace: str | None = None


def _qualified_names(chosen: Sequence[FlatName], tools: Sequence[AnyTool]) -> list[str]:
    """A name needs no namespace if only one tool has it."""
    implied: dict[str, str | None] = {}
    for namespace, tool, _ in callable_tools(tools):
        implied[tool.name] = namespace.name if namespace and tool.name not in implied else None
    return [qualified(each.namespace or implied.get(each.name), each.name) for each in chosen if each.name is not None]


class FlatChoice(FlatName):
    type: Literal["none", "auto", "required", "function", "custom", "allowed_tools"]
    mode: Literal["auto", "required"] = "auto"
    tools: Items[FlatName] = []

    @property
    def is_named(self) -> bool:
        return self.type in ("function", "custom")

    def mode_and_names(self, tools: Sequence[AnyTool]) -> tuple[str, list[str] | None]:
        """Returns whether a call is forbidden, allowed or required, and the tools to which the choice is narrowed."""
        if self.type == "allowed_tools":
            return self.mode, _qualified_names([each for each in self.tools if each.name], tools)
        if not self.is_named:
            return self.type, None
        if self.name is None:
            raise RequestError("tool_choice.name is required.", "tool_choice.name")
        return "required", _qualified_names([self], tools)

    def echoed(self) -> str | dict[str, Any]:
        if self.type == "allowed_tools":
            return self.model_dump(include={"type", "mode", "tools"}, exclude_none=True)
        return self.model_dump(include={"type", "name"}) if self.is_named else self.type


ChoiceOrMode = Annotated[
    FlatChoice,
    BeforeValidator(lambda it: {"type": it} if isinstance(it, str) else it, json_schema_input_type=str | FlatChoice),
]
