"""Tools, the choice among them, and earlier calls, as chat spells them."""

from collections.abc import Iterator
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, model_validator
from pydantic_core import PydanticCustomError

from endstop.api.fields import Body, Items, renamed
from endstop.api.tools import CustomTool, Function, OfferedTool, lower_call
from endstop.protocol.constraints import TEXT_INPUT_KEY


class ChatTool(Body):
    """A function or a custom tool. Any other type is one that its own server would run, and is left out."""

    ignored = frozenset({"cache_control"})

    type: Literal["function", "custom"] | str = "function"
    function: Function | None = None
    custom: CustomTool | None = None

    @model_validator(mode="after")
    def _check_type(self) -> Self:
        if self.type in ("function", "custom"):
            self._require(self.type)
        if self.function and self.type != "function":
            raise ValueError('it has a function, so its type must be "function"')
        return self

    def offered(self, param: str) -> Iterator[OfferedTool]:
        if self.function:
            yield self.function.offered(f"{param}.function.parameters")
        elif self.custom:
            yield self.custom.offered(f"{param}.custom.format")

    def left_out(self) -> Iterator[str]:
        return super().left_out() if self.function or self.custom else iter([f"type={self.type}"])


class FunctionName(Body):
    name: str


class _NamesTool(Body):
    """A choice names a custom tool just as it does a function."""

    @classmethod
    def _respelt(cls, data: dict[str, Any]) -> dict[str, Any]:
        return renamed(data | {"type": "function"}, {"custom": "function"}) if data.get("type") == "custom" else data


class NamedTool(_NamesTool):
    type: Literal["function"] = "function"
    function: FunctionName


class AllowedTools(Body):
    mode: Literal["auto", "required"] = "auto"
    tools: Items[NamedTool]


class ToolChoice(_NamesTool):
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


def _as_legacy_choice(choice: Any) -> Any:
    return {"function": choice} if isinstance(choice, dict) else _as_choice(choice)


LegacyChoice = Annotated[
    ToolChoice, BeforeValidator(_as_legacy_choice, json_schema_input_type=Literal["none", "auto"] | FunctionName)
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

    @classmethod
    def _respelt(cls, data: dict[str, Any]) -> dict[str, Any]:
        if not isinstance(custom := data.get("custom"), dict):
            return data
        function = {"name": custom.get("name"), "arguments": {TEXT_INPUT_KEY: custom.get("input", "")}}
        return data | {"type": "function", "function": function, "custom": None}

    def lower(self) -> dict[str, Any]:
        return lower_call(self.id, self.function.name, self.function.arguments)
