"""The types that the config's sections have in common."""

import hashlib
import json
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

from endstop.protocol.validation import one_message

Count = Annotated[int, Field(ge=1)]
Seconds = Annotated[float, Field(gt=0, le=7 * 86400)]
Delay = Annotated[float, Field(ge=0, le=7 * 86400)]
CountOrAuto = Annotated[Count | Literal["auto"], one_message('must be a positive integer or "auto"')]
BoolOrAuto = Annotated[bool | Literal["auto"], one_message('must be true, false or "auto"')]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, strict=True)


class Scaling(Section):
    """The replica bounds and the delays that models and stages have in common."""

    min_replicas: Count = 1
    max_replicas: CountOrAuto = "auto"
    upscale_delay_s: Delay = 10
    downscale_delay_s: Delay = 600

    @model_validator(mode="after")
    def _check_order(self) -> Self:
        if self.max_replicas != "auto" and self.max_replicas < self.min_replicas:
            raise ValueError(f"max_replicas is {self.max_replicas}, below min_replicas of {self.min_replicas}")
        return self


def digest(*settings: Any) -> str:
    """Returns a short name for some JSON values, by which two processes can tell whether they have the same."""
    return hashlib.sha256(json.dumps(settings, sort_keys=True).encode()).hexdigest()[:16]
