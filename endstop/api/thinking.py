"""The many ways in which clients turn a model's thinking on and off, and their lowering to template variables."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator

from endstop.api.fields import Body, renamed

ReasoningEffort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]


class ThinkingSettings(Body):
    """OpenAI's and OpenRouter's `reasoning`, or Anthropic's `thinking`."""

    ignored = frozenset({"summary", "generate_summary", "display"})  # the thinking itself is returned

    type: Literal["enabled", "disabled", "adaptive", "auto"] | None = None
    enabled: bool | None = None
    effort: ReasoningEffort | None = None

    @property
    def is_on(self) -> bool | None:
        return self.type != "disabled" if self.type else self.enabled


def _as_settings(value: Any) -> Any:
    if isinstance(value, bool):
        return {"enabled": value}
    if value in ("on", "off", "enabled", "disabled"):
        return {"enabled": value in ("on", "enabled")}
    return {"effort": value} if isinstance(value, str) else value


Thinking = Annotated[
    ThinkingSettings, BeforeValidator(_as_settings, json_schema_input_type=bool | ReasoningEffort | ThinkingSettings)
]


class ThinkingFields(Body):
    """The fields that say whether a model is to think, and how hard. A switch overrules an effort."""

    enable_thinking: bool | None = None
    thinking: Thinking = ThinkingSettings()
    reasoning: Thinking = ThinkingSettings()
    reasoning_effort: ReasoningEffort | None = None
    chat_template_kwargs: dict[str, Any] = {}

    @classmethod
    def _respelt(cls, data: dict[str, Any]) -> dict[str, Any]:
        return renamed(super()._respelt(data), {"think": "thinking"})  # Ollama's

    def template_variables(self, effort: ReasoningEffort | None = None, default: bool | None = None) -> dict[str, Any]:
        """Returns the client's own variables for the chat template, over those by which templates know of thinking."""
        effort = self.reasoning_effort or self.reasoning.effort or self.thinking.effort or effort
        switches = [self.chat_template_kwargs.get(name) for name in ("enable_thinking", "thinking")]
        switches += [self.enable_thinking, self.thinking.is_on, self.reasoning.is_on, default]
        if effort:
            switches.append(effort != "none")
        is_on = next((each for each in switches if isinstance(each, bool)), None)
        variables: dict[str, Any] = {} if is_on is None else {"enable_thinking": is_on, "thinking": is_on}
        if effort:
            variables["reasoning_effort"] = effort
        return variables | self.chat_template_kwargs
