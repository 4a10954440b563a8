"""The application's `args`, validated. docs/configuration.md describes each key."""

import re
from collections import Counter
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator, model_validator

from endstop.errors import ConfigError
from endstop.models.checkpoint import Checkpoint, local_path
from endstop.registry.workers import COMPILE_LIMITS
from endstop.validation import describe, one_message

Count = Annotated[int, Field(ge=1)]
CountOrAuto = Annotated[Count | Literal["auto"], one_message('must be a positive integer or "auto"')]


class _Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, strict=True)


class Autoscaling(_Section):
    min_replicas: Annotated[int, Field(ge=0)] = 1
    max_replicas: CountOrAuto = "auto"

    @model_validator(mode="after")
    def _check_order(self) -> Self:
        if self.max_replicas != "auto" and self.max_replicas < self.min_replicas:
            raise ValueError(f"max_replicas is {self.max_replicas}, below min_replicas of {self.min_replicas}")
        return self


class EngineArgs(_Section):
    max_num_batched_tokens: Count = 256
    max_num_seqs: Count = 64
    fused: bool = True


class ModelConfig(_Section):
    id: Annotated[str, Field(min_length=1)]
    name: str = ""  # the id, unless given
    revision: str | None = None
    task: Literal["auto", "generate"] = "auto"
    engine: Literal["auto", "native"] = "auto"
    device: Literal["auto", "cpu", "cuda"] = "auto"
    dtype: Literal["auto", "float32", "float16", "bfloat16"] = "auto"
    prefix_cache: bool = True
    page_size: Count = 16
    kv_cache_tokens: CountOrAuto = "auto"
    max_model_len: Count | None = None
    chat_template: str | None = None
    threads: CountOrAuto = "auto"
    gpus: Annotated[float, Field(gt=0, le=1)] | None = None
    tensor_parallel_size: Literal[1] = 1
    engine_args: EngineArgs = EngineArgs()
    autoscaling: Autoscaling = Autoscaling()

    @model_validator(mode="before")
    @classmethod
    def _name_after_id(cls, data: Any) -> Any:
        if isinstance(data, dict) and isinstance(data.get("id"), str) and data.get("name") in (None, ""):
            return data | {"name": data["id"]}
        return data

    @model_validator(mode="after")
    def _check_device(self) -> Self:
        if self.gpus and self.device == "cpu":
            raise ValueError(f"gpus is {self.gpus}, but device is cpu")
        return self

    @property
    def checkpoint(self) -> Checkpoint:
        return Checkpoint(self.id, self.revision)

    @property
    def deployment_name(self) -> str:
        ascii_name = self.name.encode("ascii", "backslashreplace").decode()
        return "model-" + re.sub(r"[^A-Za-z0-9._-]", "-", ascii_name)


class ServerConfig(_Section):
    version: Literal[1] = 1
    cache_dir: str = "~/.cache/endstop"
    max_body_bytes: Count = 8 << 20
    compile_timeout_s: Annotated[float, Field(gt=0, le=3600)] = COMPILE_LIMITS.cpu_s
    compile_memory_bytes: Annotated[int, Field(ge=1 << 29)] | None = COMPILE_LIMITS.memory_bytes
    models: Annotated[list[ModelConfig], Field(min_length=1)]

    @field_validator("models")
    @classmethod
    def _check_names(cls, models: list[ModelConfig]) -> list[ModelConfig]:
        name, count = Counter(model.deployment_name for model in models).most_common(1)[0]
        if count > 1:
            rivals = " and ".join(repr(model.name) for model in models if model.deployment_name == name)
            raise ValueError(f"{rivals} would share the deployment {name}; give each a name of its own")
        return models

    @property
    def cache_path(self) -> Path:
        return local_path(self.cache_dir)

    @property
    def deployment_names(self) -> list[str]:
        return ["ingress", "preprocess", "postprocess", "registry", *(model.deployment_name for model in self.models)]


def parse_config(args: object) -> ServerConfig:
    try:
        return ServerConfig.model_validate(args)
    except ValidationError as error:
        problems = " ".join(describe(problem, "args", "is not a known key")[1] for problem in error.errors())
        raise ConfigError(f"Bad config: {problems}") from None
