"""Turns pydantic's errors into sentences that name the field, the value and the rule."""

import json
import re
from typing import Any

from pydantic import ValidationError, ValidatorFunctionWrapHandler, WrapValidator
from pydantic_core import ErrorDetails, PydanticCustomError

_MAX_QUOTED = 60


def one_message(rule: str) -> WrapValidator:
    """For a union: one rule in place of an error for each alternative."""

    def validate(value: Any, handler: ValidatorFunctionWrapHandler) -> Any:
        try:
            return handler(value)
        except ValidationError:
            raise PydanticCustomError("union", rule) from None

    return WrapValidator(validate)


def quote(value: object) -> str:
    text = json.dumps(value, ensure_ascii=False, default=str)
    return text if len(text) <= _MAX_QUOTED else text[:_MAX_QUOTED] + "..."


def describe(problem: ErrorDetails, root: str) -> tuple[str | None, str]:
    """The field's path, such as `messages[0].role`, and a sentence. `root` names the whole document."""
    path = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in problem["loc"] if part != "[key]")
    param = path.removeprefix(".") or None
    subject = param or root
    match problem["type"]:
        case "missing":
            return param, f"{subject} is required."
        case "missing_field":  # one that only its siblings make necessary
            return f"{param}.{problem['msg']}", f"{param}.{problem['msg']} is required."
        case "refused_field":
            return f"{path}.{problem['ctx']['name']}".removeprefix("."), f"{path}.{problem['msg']}.".removeprefix(".")
        case "extra_forbidden":
            return param, f"{subject} is not a known key."
        case "value_error":
            return param, f"{subject}: {problem['ctx']['error']}."
        case "model_type" | "dict_type":
            rule = "must be an object"
        case _:
            rule = re.sub(r"^\w+ should", "must", problem["msg"]).replace(" after validation", "")
    return param, f"{subject} is {quote(problem['input'])}, but {rule}."
