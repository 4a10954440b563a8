"""The server's config: the Ray Serve application's `args`, validated. docs/configuration.md describes each key."""

import re
from collections import Counter
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, JsonValue, ValidationError, field_validator, model_validator

from endstop.protocol.constraints import JsonStyle, OnBudget
from endstop.protocol.errors import ConfigError
from endstop.protocol.messages import DEFAULT_TENANT
from endstop.protocol.validation import describe, one_message

Count = Annotated[int, Field(ge=1)]
Seconds = Annotated[float, Field(gt=0, le=7 * 86400)]
Delay = Annotated[float, Field(ge=0, le=7 * 86400)]
CountOrAuto = Annotated[Count | Literal["auto"], one_message('must be a positive integer or "auto"')]
BoolOrAuto = Annotated[bool | Literal["auto"], one_message('must be true, false or "auto"')]

MAX_OPEN_REQUESTS = 1 << 16
_GGUF_FILE = "a GGUF file"
_NO_DRAFT_MODEL = (None, "ngram", "[ngram]", "ngram_gpu", "suffix")  # as the `model` of a `speculative_config`

# The vLLM arguments that `engine_args` may not set, each with the advice or the reason that its error gives.
_RESERVED_ARGS = {
    **{key: f"set the model's own {key}" for key in ("revision", "dtype", "max_model_len", "tensor_parallel_size")},
    "model": "set the model's id",
    "served_model_name": "set the model's name",
    "block_size": "set the model's page_size",
    "num_gpu_blocks_override": "set the model's kv_cache_tokens",
    "enable_prefix_caching": "set the model's prefix_cache",
    "runner": "set the model's task",
    "convert": "set the model's task",
    "pooler_config": "set the model's pooling",
    "mm_processor_kwargs": "set the model's processor_args",
    "data_parallel_size": "add replicas with autoscaling",
    "prefill_context_parallel_size": "its GPUs would not be reserved",
    "distributed_executor_backend": "a replica's workers are its own child processes",
    "trust_remote_code": "set the model's own trust_remote_code",
    **dict.fromkeys(("tokenizer", "skip_tokenizer_init", "generation_config"), "preprocess sees to that"),
    **dict.fromkeys(("scheduler_cls", "ec_transfer_config", "stream_interval"), "Endstop needs it for itself"),
}


class _Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, strict=True)


class Scaling(_Section):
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


class Autoscaling(Scaling):
    """A model's autoscaling. It follows the engine's load, where 1 is full, and may go down to no replicas."""

    min_replicas: Annotated[int, Field(ge=0)] = 1
    target_load: Annotated[float, Field(gt=0, allow_inf_nan=False)] = 0.8


class StageAutoscaling(Scaling):
    """A stage's autoscaling, which follows the number of open requests on each replica."""

    target_requests: Count | None = None


class Stages(_Section):
    """The autoscaling of each stage around the models. The registry has none, since there is one for the cluster."""

    ingress: StageAutoscaling = StageAutoscaling()
    preprocess: StageAutoscaling = StageAutoscaling()
    postprocess: StageAutoscaling = StageAutoscaling()


class EngineArgs(_Section):
    """A model's `engine_args`. The first seven fields are the native engine's, and any other key is for vLLM.

    The first four go to vLLM too if they are set. If not, it uses its own defaults, but for `max_loras`.
    `max_chunk_interval_s` holds on either engine, and so does a `speculative_config` that only names a draft model.
    """

    model_config = ConfigDict(extra="allow")

    max_num_batched_tokens: Count | None = None
    max_num_seqs: Count = 64
    max_loras: Count = 8
    enforce_eager: bool = False
    fused: bool = True
    prompt_lookup: BoolOrAuto = "auto"
    max_chunk_interval_s: Annotated[float, Field(ge=0, le=60)] = 0.25
    pipeline_parallel_size: Count = 1
    speculative_config: dict[str, Any] | None = None
    hf_overrides: dict[str, JsonValue] = {}

    @model_validator(mode="after")
    def _check_reserved(self) -> Self:
        for key in self.model_extra or ():
            if key in _RESERVED_ARGS:
                raise ValueError(f"{key} is not passed to vLLM; {_RESERVED_ARGS[key]}")
        return self

    @property
    def draft_model(self) -> str | None:
        """The id of the model that `speculative_config` names, if it names one and not a method."""
        model = (self.speculative_config or {}).get("model")
        return None if model in _NO_DRAFT_MODEL else str(model)

    @property
    def has_plain_draft_model(self) -> bool:
        """Whether `speculative_config` asks for a draft model and nothing more, which the native engine can do too."""
        speculation = self.speculative_config or {}
        return (
            self.draft_model is not None
            and speculation.get("method", "draft_model") == "draft_model"
            and speculation.keys() <= {"model", "method", "num_speculative_tokens"}
        )


class AdapterConfig(_Section):
    """One entry of a model's `adapters`: a LoRA adapter that PEFT saved."""

    name: Annotated[str, Field(min_length=1)]
    id: Annotated[str, Field(min_length=1)]
    revision: str | None = None
    check_base: bool = True


class ModelConfig(_Section):
    """One entry of `models`: a checkpoint, and how to run and scale it."""

    id: Annotated[str, Field(min_length=1)]
    name: str = ""  # the id, unless given
    revision: str | None = None
    trust_remote_code: bool = False
    task: Literal["auto", "generate", "embed", "classify", "rerank"] = "auto"
    pooling: Literal["last", "mean", "cls"] | None = None
    engine: Literal["auto", "native", "vllm"] = "auto"
    device: Literal["auto", "cpu", "cuda"] = "auto"
    dtype: Literal["auto", "float32", "float16", "bfloat16", "int8", "int4"] = "auto"
    kv_dtype: Literal["auto", "float16", "float32"] = "auto"
    prefix_cache: bool = True
    page_size: Count = 16
    kv_cache_tokens: CountOrAuto = "auto"
    max_model_len: Count | None = None
    chat_template: str | None = None
    tool_format: Literal["auto", "hermes", "llama3", "mistral", "mistral_args"] = "auto"
    reasoning: BoolOrAuto = "auto"
    json_style: JsonStyle = "flexible"  # this and the next two are defaults for the request fields of the same names
    show_schema: bool = True
    on_budget: OnBudget = "close"
    truncate_inputs: bool = True
    processor_args: dict[str, JsonValue] = {}
    threads: CountOrAuto = "auto"
    gpus: Annotated[float, Field(ge=0.01, allow_inf_nan=False)] | None = None
    accelerator_type: Annotated[str, Field(min_length=1)] | None = None
    tensor_parallel_size: Count = 1
    step_timeout_s: Seconds = 120
    adapters: list[AdapterConfig] = []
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
        for key in ("gpus", "accelerator_type"):
            if (value := getattr(self, key)) and self.device == "cpu":
                raise ValueError(f"{key} is {value}, but device is cpu")
        if self.gpus and self.gpus != self.num_workers and max(self.gpus, self.num_workers) > 1:
            raise ValueError(
                f"gpus is {self.gpus:g}, but the model is split over {self.num_workers}. "
                "Set tensor_parallel_size to the number of GPUs for each replica, and leave gpus out"
            )
        return self

    @model_validator(mode="after")
    def _check_engine(self) -> Self:
        if (need := self.cpu_only_setting) and self.needs_gpu:
            remedy = "set engine_args.quantization or kv_cache_dtype"
            if need == _GGUF_FILE:
                remedy = "serve the checkpoint that it was made from"
            raise ValueError(f"{need} is for the native engine on a CPU. For vLLM, {remedy}")
        is_native = self.engine == "native" or (self.engine == "auto" and not self.takes_gpu(True))
        if is_native and (need := self.vllm_only_setting):
            raise ValueError(f"the native engine does not know {need}. Check its spelling, or set engine to vllm")
        return self

    @property
    def num_workers(self) -> int:
        """The number of GPUs that one replica's model is split over."""
        return self.tensor_parallel_size * self.engine_args.pipeline_parallel_size

    @property
    def needs_gpu(self) -> bool:
        """Whether a replica asks Ray for a GPU even if the cluster has none yet."""
        implies_gpu = self.gpus or self.accelerator_type or self.engine == "vllm" or self.num_workers > 1
        return self.device == "cuda" or (self.device == "auto" and bool(implies_gpu))

    def takes_gpu(self, is_gpu_available: bool) -> bool:
        """Returns whether a replica uses a GPU, because it needs one or because `device: auto` finds one."""
        return self.needs_gpu or (is_gpu_available and self.device == "auto" and not self.cpu_only_setting)

    @property
    def vllm_args(self) -> dict[str, Any]:
        """The `engine_args` that were set, less those that only the native engine knows."""
        return self.engine_args.model_dump(
            exclude_unset=True, exclude={"fused", "prompt_lookup", "max_chunk_interval_s"}
        )

    @property
    def vllm_only_setting(self) -> str | None:
        """The first setting that the native engine cannot honour, or None."""
        if self.engine == "vllm":
            return "engine: vllm"
        if self.tensor_parallel_size > 1:
            return "tensor_parallel_size"
        shared = ["max_num_batched_tokens", "max_num_seqs", "max_loras", "enforce_eager"]
        if self.engine_args.has_plain_draft_model:
            shared.append("speculative_config")
        foreign = (key for key in self.vllm_args if key not in shared)
        return next((f"engine_args.{key}" for key in foreign), None)

    @property
    def cpu_only_setting(self) -> str | None:
        """The first setting that only the native engine's fused CPU kernels honour, or None."""
        if any(name.lower().endswith(".gguf") for name in (self.id, self.engine_args.draft_model or "")):
            return _GGUF_FILE
        if self.dtype in ("int8", "int4"):
            return f"dtype: {self.dtype}"
        if self.kv_dtype != "auto":
            return f"kv_dtype: {self.kv_dtype}"
        return None

    @property
    def deployment_name(self) -> str:
        ascii_name = self.name.encode("ascii", "backslashreplace").decode()
        return "model-" + re.sub(r"[^A-Za-z0-9._-]", "-", ascii_name)


class ImageConfig(_Section):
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


class ResponsesConfig(_Section):
    """How long responses can be named by later requests, and the room that they get. No room turns a tier off."""

    disk_bytes: Annotated[int, Field(ge=0)] = 1 << 30  # for `store: true`
    disk_ttl_s: Annotated[float, Field(gt=0, le=3650 * 86400)] = 30 * 86400
    memory_bytes: Annotated[int, Field(ge=0)] = 256 << 20  # for a request that leaves `store` out
    memory_ttl_s: Seconds = 3600


class TenantConfig(_Section):
    """One entry of `tenants`: a team, with its keys, its rights and its limits."""

    name: Annotated[str, Field(pattern=r"^[A-Za-z0-9][A-Za-z0-9._-]{0,63}$")]
    api_key_env: str
    weight: Annotated[float, Field(ge=1e-3, le=1e6)] = 1
    tokens_per_minute: Count | None = None
    max_open_requests: Count | None = None
    models: list[str] | None = None  # None is all of them
    admin: bool = False

    @model_validator(mode="after")
    def _check_names(self) -> Self:
        if self.name == DEFAULT_TENANT:
            raise ValueError(f"the name {DEFAULT_TENANT} belongs to the keys in ENDSTOP_API_KEY. Choose another")
        # The value is not quoted, since it may be a key that was put here by mistake.
        if not re.fullmatch(r"[A-Z_][A-Z0-9_]*", self.api_key_env):
            raise ValueError("api_key_env must be the name of an environment variable, in capitals, and not a key")
        return self


class IngressConfig(_Section):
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
    def deployment_names(self) -> list[str]:
        return ["ingress", "preprocess", "postprocess", "registry", *(model.deployment_name for model in self.models)]


def parse_config(args: object) -> ServerConfig:
    """Returns the validated config. Raises a `ConfigError` that lists every problem."""
    try:
        return ServerConfig.model_validate(args)
    except ValidationError as error:
        problems = " ".join(describe(problem, "args")[1] for problem in error.errors())
        raise ConfigError(f"Bad config: {problems}") from None
