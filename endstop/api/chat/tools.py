"""Tools, the choice among them, and earlier calls, as chat spells them."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, model_validator
from pydantic_core import PydanticCustomError

from endstop.api.conversation import Function
from endstop.api.fields import Body, Items


class FunctionTool(Body):
    ignored = frozenset({"cache_control"})

    type: Literal["function"] = "function"
    function: Function


class FunctionName(Body):
    name: str


class NamedTool(Body):
    type: Literal["function"] = "function"
    function: FunctionName


class AllowedTools(Body):
    mode: Literal["auto", "required"] = "auto"
    tools: Items[NamedTool]


class ToolChoice(Body):
    type: Literal["none", "auto", "required", "function", "allowed_tools"] = "function"
    function: FunctionName | None = None
    allowed_tools: AllowedTools | None = None

    @model_validator(mode="after")
    def _check_type(self) -> Self:
        for name in ("function", "allowed_tools"):
            if self.type == name and getattr(self, name) is None:
                raise ValueError(f'type is "{self.type}", so {name} is required')
            if self.type != name and getattr(self, name) is not None:
                raise ValueError(f'type is "{self.type}", so {name} has no place')
        return self

    def mode_and_names(self) -> tuple[str, list[str] | None]:
        """Returns whether a call is forbidden, allowed or required, and the tools to which the choice is narrowed."""
        if self.allowed_tools:
            return self.allowed_tools.mode, [each.function.name for each in self.allowed_tools.tools]
        if self.function:
            return "required", [self.function.name]
        return self.type, None


def _as_choice(choice: Any) -> Any:
    if choice in ("none", "auto", "required"):
        return {"type": choice}
    if not isinstance(choice, dict):
        raise PydanticCustomError("union", 'must be "none", "auto", "required" or an object that names a function')
    return choice


ToolChoiceOrMode = Annotated[
    ToolChoice, BeforeValidator(_as_choice, json_schema_input_type=Literal["none", "auto", "required"] | ToolChoice)
]


class CalledFunction(Body):
    ignored = frozenset({"parsed_arguments"})

    name: str
    arguments: str | dict[str, Any] = ""


class PastCall(Body):
    ignored = frozenset({"index"})

    id: str = ""
    type: Literal["function"] = "function"
    function: CalledFunction
