"""The config's top-level keys, and the function that validates the whole."""

import re
from collections import Counter
from typing import Annotated, Literal, Self

from pydantic import Field, ValidationError, field_validator, model_validator

from endstop.config.fields import Count, Delay, Scaling, Seconds, Section
from endstop.config.model import ModelConfig
from endstop.protocol.errors import ConfigError
from endstop.protocol.messages import DEFAULT_TENANT
from endstop.protocol.validation import describe

MAX_OPEN_REQUESTS = 1 << 16
REGISTRY_KEYS = {"cache_dir", "compile_timeout_s", "compile_memory_bytes", "responses"}  # read once, as it starts


class StageAutoscaling(Scaling):
    """A stage's autoscaling, which follows the number of open requests on each replica."""

    target_requests: Count | None = None


class Stages(Section):
    """The autoscaling of each stage around the models. The registry has none, since there is one for the cluster."""

    ingress: StageAutoscaling = StageAutoscaling()
    preprocess: StageAutoscaling = StageAutoscaling()
    postprocess: StageAutoscaling = StageAutoscaling()


class ImageConfig(Section):
    """The hosts that image URLs may name, and the limits on a request's images."""

    allowed_hosts: list[str] = []
    max_count: Annotated[int, Field(ge=0)] = 16  # this and max_pixels are totals for a request
    max_pixels: Annotated[int, Field(ge=1, le=89_000_000)] = 52_000_000  # Pillow warns of a bomb past the bound
    max_download_bytes: Count = 20 << 20
    timeout_s: Annotated[float, Field(gt=0, le=3600)] = 10

    @field_validator("allowed_hosts")
    @classmethod
    def _check_hosts(cls, hosts: list[str]) -> list[str]:
        for host in hosts:
            if not re.fullmatch(r"([A-Za-z0-9_.-]+|\[[0-9A-Fa-f:.]+\])(:\d+)?", host):
                raise ValueError(f"{host!r} is not a host or host:port, in ASCII and with no scheme, path or wildcard")
        return [host.lower() for host in hosts]


class ResponsesConfig(Section):
    """How long responses can be named by later requests, and the room that they get. No room turns a tier off."""

    disk_bytes: Annotated[int, Field(ge=0)] = 1 << 30  # for `store: true`
    disk_ttl_s: Annotated[float, Field(gt=0, le=3650 * 86400)] = 30 * 86400
    memory_bytes: Annotated[int, Field(ge=0)] = 256 << 20  # for a request that leaves `store` out
    memory_ttl_s: Seconds = 3600


class TenantConfig(Section):
    """One entry of `tenants`: a team, with its keys, its rights and its limits."""

    name: Annotated[str, Field(pattern=r"^[A-Za-z0-9][A-Za-z0-9._-]{0,63}$")]
    api_key_env: str | None = None
    api_key_file: Annotated[str, Field(min_length=1)] | None = None
    weight: Annotated[float, Field(ge=1e-3, le=1e6)] = 1
    tokens_per_minute: Count | None = None
    max_open_requests: Count | None = None
    models: list[str] | None = None  # None is all of them
    admin: bool = False

    @model_validator(mode="after")
    def _check_names(self) -> Self:
        if self.name == DEFAULT_TENANT:
            raise ValueError(f"the name {DEFAULT_TENANT} belongs to the keys in ENDSTOP_API_KEY. Choose another")
        if (self.api_key_env is None) == (self.api_key_file is None):
            raise ValueError("give either api_key_env or api_key_file, to say where its keys are")
        # The value is not quoted, since it may be a key that was put here by mistake.
        if self.api_key_env is not None and not re.fullmatch(r"[A-Z_][A-Z0-9_]*", self.api_key_env):
            raise ValueError("api_key_env must be the name of an environment variable, in capitals, and not a key")
        return self

    @property
    def key_source(self) -> str:
        return self.api_key_env or "its api_key_file"  # the path too may be a key


class IngressConfig(Section):
    """The top-level keys that the HTTP routes need."""

    max_body_bytes: Count = 8 << 20
    max_open_requests: Annotated[int, Field(ge=1, le=MAX_OPEN_REQUESTS)] = 2048
    max_queued_requests: Count = 1024
    max_resumes: Annotated[int, Field(ge=0)] = 3
    request_timeout_s: Seconds = 3600
    reader_timeout_s: Seconds = 60
    drain_delay_s: Delay = 0
    drain_timeout_s: Delay = 20
    cors_origins: list[str] = []
    require_api_key: bool = False
    log_requests: bool = False
    strict_fields: bool = False
    playground: bool = True
    responses: ResponsesConfig = ResponsesConfig()
    tenants: list[TenantConfig] = []

    @field_validator("tenants")
    @classmethod
    def _check_tenants(cls, tenants: list[TenantConfig]) -> list[TenantConfig]:
        for name, count in Counter(tenant.name for tenant in tenants).items():
            if count > 1:
                raise ValueError(f"{count} have the name {name}. For several keys, put commas between them instead")
        return tenants

    @field_validator("cors_origins")
    @classmethod
    def _check_origins(cls, origins: list[str]) -> list[str]:
        for origin in origins:
            if not re.fullmatch(r"\*|[a-z][a-z0-9+.-]*://[^/\s*]+", origin):
                raise ValueError(f"{origin!r} is neither * nor an origin, such as https://example.com with no path")
        return [origin.lower() for origin in origins]


class ServerConfig(IngressConfig):
    """The whole config."""

    version: Literal[1] = 1
    cache_dir: str = "~/.cache/endstop"
    weight_cache_bytes: Annotated[int, Field(ge=0)] = 20 << 30
    compile_timeout_s: Annotated[float, Field(gt=0, le=3600)] = 10
    compile_memory_bytes: Annotated[int, Field(ge=1 << 29)] | None = 2 << 30
    images: ImageConfig = ImageConfig()
    autoscaling: Stages = Stages()
    models: Annotated[list[ModelConfig], Field(min_length=1)]

    @field_validator("models")
    @classmethod
    def _check_names(cls, models: list[ModelConfig]) -> list[ModelConfig]:
        name, count = Counter(model.deployment_name for model in models).most_common(1)[0]
        if count > 1:
            clashing = " and ".join(repr(model.name) for model in models if model.deployment_name == name)
            raise ValueError(f"{clashing} would share the deployment {name}; give each a name of its own")
        return models

    @model_validator(mode="after")
    def _check_served_names(self) -> Self:
        names = [model.name for model in self.models]
        names += [adapter.name for model in self.models for adapter in model.adapters]
        name, count = Counter(names).most_common(1)[0]
        if count > 1:
            raise ValueError(f"{count} models or adapters have the name {name!r}; give each a name of its own")
        for tenant in self.tenants:
            for name in tenant.models or ():
                if name not in names:
                    raise ValueError(f"the tenant {tenant.name} names {name!r}, but the models are {', '.join(names)}")
        return self

    @property
    def pools(self) -> list[ModelConfig]:
        """The config of each deployment that runs a model: every model's own, and its prefill pool's."""
        return [pool for model in self.models for pool in (model, model.prefill_pool) if pool]

    @property
    def deployment_names(self) -> list[str]:
        return ["ingress", "preprocess", "postprocess", "registry", *(pool.deployment_name for pool in self.pools)]


def parse_config(args: object) -> ServerConfig:
    """Returns the validated config. Raises a `ConfigError` that lists every problem."""
    try:
        return ServerConfig.model_validate(args)
    except ValidationError as error:
        problems = " ".join(describe(problem, "args")[1] for problem in error.errors())
        raise ConfigError(f"Bad config: {problems}") from None
