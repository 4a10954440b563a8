"""Turns text and conversations into token ids."""

import inspect
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from endstop.models.tokenizers.control_tokens import ControlTokens
from endstop.models.tokenizers.loading import load_tokenizer
from endstop.protocol.errors import ConfigError, RequestError


class PromptEncoder:
    """Renders a model's chat template, and tokenises prompts."""

    def __init__(
        self, folder: Path, chat_template: str | None = None, processor_template: Any = None, trusts_code: bool = False
    ) -> None:
        """Uses the config's `chat_template` if there is one, or else the processor's, or else the tokenizer's."""
        self._tokenizer = tokenizer = load_tokenizer(folder, trusts_code)
        self._bos_id = tokenizer.bos_token_id
        self._adds_bos = tokenizer.encode("")[:1] == [self._bos_id]
        if chat_template is not None:
            tokenizer.chat_template = _checked_template(chat_template)
        elif processor_template:
            tokenizer.chat_template = processor_template
        self._template: str | None = tokenizer.get_chat_template() if tokenizer.chat_template else None
        # Some checkpoints have a second template for tools.
        self.source: str = tokenizer.get_chat_template(tools=[{}]) if self._template else ""
        self.control_tokens = ControlTokens(tokenizer.backend_tokenizer, self.source + (self._template or ""))
        # A request's template variables may not have these names. They are arguments of `apply_chat_template` itself,
        # and one of them would replace the template.
        self._reserved = {*inspect.signature(tokenizer.apply_chat_template).parameters, "messages", "conversations"}
        self._reserved -= {"documents"}

    def encode(self, text: str, add_special_tokens: bool) -> list[int]:
        if self.control_tokens.is_escaped(text):
            token_ids = self.control_tokens.encode(text, add_special_tokens)
        else:
            token_ids = self._tokenizer.encode(text, add_special_tokens=add_special_tokens, verbose=False)
        if add_special_tokens and self._adds_bos and token_ids[:2] == [self._bos_id] * 2:
            return token_ids[1:]  # the text began with a BOS of its own
        return token_ids

    def render(
        self,
        messages: list[dict[str, Any]],
        add_generation_prompt: bool,
        continue_final_message: bool,
        variables: Mapping[str, Any],
        tools: Sequence[Any] | None = None,
        param: str = "messages",
    ) -> str:
        """Applies the chat template. `tools` is None unless the conversation involves any; errors name `param`."""
        if self._template is None:
            raise RequestError(
                "This model has no chat template, so it cannot take messages. "
                "Send plain text as a prompt or an input, or set chat_template in the model's config.",
                param,
                "no_chat_template",
            )
        if reserved := sorted(self._reserved & variables.keys()):
            raise RequestError(f"chat_template_kwargs cannot set {reserved[0]}.", "chat_template_kwargs")
        uses_tool_template = tools is not None and self.source != self._template
        if not uses_tool_template:
            tools = tools or None
        try:
            return str(
                self._tokenizer.apply_chat_template(
                    messages,
                    tools=tools,
                    chat_template=self.source if uses_tool_template else self._template,
                    tokenize=False,
                    add_generation_prompt=add_generation_prompt,
                    continue_final_message=continue_final_message,
                    **variables,
                )
            )
        except Exception as error:  # a template is a program, and may fail in any way on what it is given
            cause = self.control_tokens.unescape(str(error)).partition("\n")[0]
            raise RequestError(f"The model's chat template refused the messages: {cause}", param) from error


def _checked_template(setting: str) -> str:
    """Returns a chat template's source, checked to compile. `setting` is Jinja source, or the path of a file of it."""
    from transformers.utils.chat_template_utils import render_jinja_template

    try:
        source = setting if "{" in setting else Path(setting).expanduser().read_text(encoding="utf-8-sig")
        render_jinja_template([], chat_template=source)  # with no conversation, it only compiles
    except Exception as error:
        raise ConfigError(f"chat_template is neither a Jinja template nor a file of one: {error}") from error
    return source
