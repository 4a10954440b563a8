"""One entry of the config's `models`."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import ConfigDict, Field, JsonValue, field_validator, model_validator

from endstop.config.fields import BoolOrAuto, Count, CountOrAuto, Scaling, Seconds, Section, digest
from endstop.protocol.constraints import JsonStyle, OnBudget

PREFILL_NEEDS_STORE = "on the native engine, prefill hands its pages over through a kv_store. Give the model one"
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
# Changing these restarts none of a model's replicas, but as far as `engine_key` says.
_KEYS_READ_ELSEWHERE = {
    *("chat_template", "tool_format", "reasoning", "json_style", "show_schema", "on_budget", "truncate_inputs"),
    *("adapters", "autoscaling", "prefill"),
}
# These decide what a request's token ids and images mean.
_KEYS_OF_REQUESTS = {"id", "revision", "trust_remote_code", "task", "pooling", "processor_args"}


class Autoscaling(Scaling):
    """A model's autoscaling. It follows the engine's load, where 1 is full, and may go down to no replicas."""

    min_replicas: Annotated[int, Field(ge=0)] = 1
    target_load: Annotated[float, Field(gt=0, allow_inf_nan=False)] = 0.8


class EngineArgs(Section):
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


class AdapterConfig(Section):
    """One entry of a model's `adapters`: a LoRA adapter that PEFT saved."""

    name: Annotated[str, Field(min_length=1)]
    id: Annotated[str, Field(min_length=1)]
    revision: str | None = None
    check_base: bool = True


class KVStoreConfig(Section):
    """A model's `kv_store`: where its KV pages are kept beyond the pool."""

    dir: Annotated[str, Field(min_length=1)]
    max_bytes: Annotated[int, Field(ge=1 << 20)] = 20 << 30
    memory_bytes: Annotated[int, Field(ge=0)] = 4 << 30

    @field_validator("dir")
    @classmethod
    def _check_dir(cls, path: str) -> str:
        if "://" in path or path.startswith("$"):
            raise ValueError(f"{path!r} must be a folder's path, and no URL or variable. Mount the storage")
        return path


class PrefillConfig(Section):
    """A model's `prefill`: a second pool of replicas, which computes long prompts for the first."""

    min_prompt_tokens: Count = 512
    max_open_requests: Count = 4
    max_num_batched_tokens: Count | None = None
    autoscaling: Autoscaling = Autoscaling()


class ModelConfig(Section):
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
    multi_node: BoolOrAuto = "auto"
    step_timeout_s: Seconds = 120
    kv_store: KVStoreConfig | None = None
    prefill: PrefillConfig | None = None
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
        if self.prefill and not self.kv_store and is_native:
            raise ValueError(PREFILL_NEEDS_STORE)
        return self

    @model_validator(mode="after")
    def _check_sharing(self) -> Self:
        for key in ("kv_store", "prefill"):
            if getattr(self, key) and not self.prefix_cache:
                raise ValueError(f"{key} shares pages, which prefix_cache: false forbids")
            for own in ("kv_transfer_config", "kv_offloading_size"):
                if getattr(self, key) and own in self.vllm_args:
                    raise ValueError(f"{key} sets up vLLM's connectors, and so does engine_args.{own}. Give one")
        if self.prefill is None and "prefill" in self.model_fields_set:
            raise ValueError("prefill is empty. Write prefill: {} for a pool with every default, or leave it out")
        if self.multi_node is True and self.single_node_setting:
            raise ValueError(f"multi_node is true, but a model with {self.single_node_setting} must be on one node")
        if self.multi_node is True and self.num_workers == 1:
            raise ValueError("multi_node is true, but the model is not split. Set tensor_parallel_size")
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
    def single_node_setting(self) -> str | None:
        """The first setting for which vLLM's workers must share a machine, or None."""
        return next((key for key in ("kv_store", "adapters") if getattr(self, key)), None)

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
        return model_deployment_name(self.name)

    @property
    def pool_name(self) -> str:
        """What messages call these replicas."""
        return self.name

    @property
    def prefill_pool(self) -> "PrefillPoolConfig | None":
        if self.prefill is None:
            return None
        given = self.model_dump(exclude_unset=True)
        engine_args = given.get("engine_args", {}) | {"max_num_seqs": self.prefill.max_open_requests}
        if self.prefill.max_num_batched_tokens:
            engine_args["max_num_batched_tokens"] = self.prefill.max_num_batched_tokens
        changes = {"engine_args": engine_args, "autoscaling": self.prefill.autoscaling}
        return PrefillPoolConfig.model_validate(given | changes)

    @property
    def model_key(self) -> str:
        """Names what this model's requests mean. Any replica with the same key can take one, or resume it."""
        return digest(self.model_dump(include=_KEYS_OF_REQUESTS), self.engine_args.hf_overrides)

    @property
    def engine_key(self) -> str:
        """Names the settings that an engine starts with. An engine whose key is unchanged need not restart."""
        is_set = ["page_size" in self.model_fields_set, self.vllm_args]  # if not, vLLM has defaults of its own
        threshold = self.prefill and self.prefill.min_prompt_tokens
        return digest(self.model_dump(exclude=_KEYS_READ_ELSEWHERE), is_set, bool(self.adapters), threshold)


class PrefillPoolConfig(ModelConfig):
    """A model's config as its prefill replicas have it."""

    @property
    def deployment_name(self) -> str:
        return "prefill-" + super().deployment_name.removeprefix("model-")

    @property
    def pool_name(self) -> str:
        return f"{self.name} (prefill)"


def model_deployment_name(model_name: str) -> str:
    ascii_name = model_name.encode("ascii", "backslashreplace").decode()
    return "model-" + re.sub(r"[^A-Za-z0-9._-]", "-", ascii_name)
