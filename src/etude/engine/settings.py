"""The `model`, `optim` and `hardware` sections of a recipe."""

import math
import re
from typing import Annotated, Any, Literal, Self

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    field_validator,
    model_validator,
)

from etude.core.fields import ModelName
from etude.core.settings import Settings

MAX_PROCESSES, MAX_STALENESS = 4096, 8
MAX_LORA_RANK, MAX_THREADS = 4096, 1024
# A model up to this hidden size is one that a CPU trains.
SMALL_WIDTH = 576
# There an adapter on the top layers alone lets the rest be computed once, and learns more in a minute.
SMALL_LORA_LAYERS = 8
Beta = Annotated[float, Field(ge=0, lt=1)]


class ModelSettings(Settings):
    name: ModelName = Field(
        default="HuggingFaceTB/SmolLM2-135M-Instruct",
        min_length=1,
        description="A name on the Hugging Face Hub, a model's folder or an adapter's folder",
    )
    revision: str | None = Field(
        default=None, description="A commit, tag or branch on the Hub. A run records the commit"
    )
    trust_remote_code: bool = Field(default=False, description="Lets the model run Python code of its own")
    adapter: ModelName | None = Field(
        default=None, description="A LoRA adapter to start from. It keeps its shape, and is the KL reference"
    )
    quantization: Literal["4bit"] | None = Field(
        default=None, description="Holds the frozen model in NF4 (QLoRA). It needs the extra `4bit`"
    )
    train: Literal["lora", "full"] = Field(default="lora", description="An adapter, or all weights")
    lora_rank: int = Field(default=16, ge=1, le=MAX_LORA_RANK, description="LoRA's rank")
    lora_alpha: PositiveInt = Field(default=32, description="LoRA's scale is this over the rank")
    lora_layers: PositiveInt | Literal["auto", "all"] = Field(
        default="auto",
        description="How many top layers get adapters. `auto` is all, but 8 for RL on a small model",
    )
    lora_modules: list[str] | None = Field(
        default=None,
        min_length=1,
        description="The modules to adapt, such as `q_proj`. By default all linear ones, and `experts`",
    )
    lora_experts: bool = Field(
        default=True, description="Adapts the routed experts too. Those that a token visits share the rank"
    )
    load_as: Literal["checkpoint", "causal_lm"] = Field(
        default="checkpoint",
        description="A multimodal model loads whole, or for text alone if Transformers has such a class",
    )
    train_connector: bool = Field(
        default=False, description="Also trains what maps the vision encoder's output into the language model"
    )
    choices: Literal["trie", "sum", "per_word"] = Field(
        default="trie",
        description="A listed choice is picked token by token, or whole by its log-probability",
    )
    image_size: PositiveInt | None = Field(
        default=None, description="The longest edge that an image may have. By default the model's"
    )
    image_tiles: bool = Field(
        default=True,
        description="SmolVLM sees an image that is larger than a tile in several, and not in one",
    )
    chat_format: Literal["template", "plain"] = Field(
        default="template",
        description="Tools and calls in the template's own form, or in the plain one of earlier runs",
    )
    template_args: dict[str, Any] = Field(
        default_factory=dict, description="Arguments of the chat template, such as `enable_thinking`"
    )
    max_context: int | None = Field(
        default=None, ge=2, description="Tokens in a prompt and its reply. By default the model's limit"
    )

    def adapted_layers(self, depth: int, width: int) -> int:
        """How many of the top layers get an adapter."""
        if self.lora_layers == "auto":
            return min(depth, SMALL_LORA_LAYERS) if width <= SMALL_WIDTH else depth
        return depth if self.lora_layers == "all" else min(depth, self.lora_layers)

    @model_validator(mode="after")
    def _can_be_quantized(self) -> Self:
        if self.quantization and self.train == "full":
            raise ValueError("a 4-bit model trains through an adapter, so it needs model.train=lora")
        return self


class OptimSettings(Settings):
    """`max_kl` and `min_minibatch` do not bind imitation."""

    schedule: Literal["constant", "linear", "cosine"] = Field(
        default="constant", description="How the learning rate decays towards 0 over a stage's steps"
    )
    warmup_steps: NonNegativeInt = Field(
        default=10, description="Optimiser steps of each role over which its rate rises linearly"
    )
    weight_decay: NonNegativeFloat = Field(default=0.0, description="AdamW's, on every trained weight")
    betas: tuple[Beta, Beta] = Field(default=(0.9, 0.999), description="AdamW's")
    max_kl: NonNegativeFloat = Field(
        default=0.02, description="How far one update may move the policy, in nats a decision. 0 is no bound"
    )
    min_minibatch: PositiveInt = Field(
        default=16, description="The fewest episodes or pairs in an update, if the step has that many"
    )

    def rate_share(self, updates_done: int, progress: float) -> float:
        """`progress` is the share of the stage's steps that are done."""
        decay = {"constant": 1.0, "linear": 1 - progress, "cosine": (1 + math.cos(math.pi * progress)) / 2}
        return decay[self.schedule] * min(1.0, (updates_done + 1) / max(self.warmup_steps, 1))


class HardwareSettings(Settings):
    device: str = Field(
        "auto",
        pattern=r"^(auto|cpu|mps|cuda(:\d+)?)$",
        description="`cpu`, `mps`, `cuda` or `cuda:N`. `auto` is CUDA, else the CPU",
    )
    precision: Literal["auto", "fp32", "bf16"] = Field(
        "auto", description="`auto` is `bf16` on GPUs and x86 processors with instructions for it"
    )
    threads: int | None = Field(
        None, ge=1, le=MAX_THREADS, description="CPU threads. By default PyTorch's choice"
    )
    path: Literal["auto", "blocks", "stock", "plain"] = Field(
        "auto",
        description="`blocks` is without Flex or Triton, `stock` without trees, and `plain` the reference",
    )
    pack_tokens: PositiveInt | None = Field(
        None, description="Tokens in a micro-batch: 1024, or by free memory on a GPU. It halves on demand"
    )
    recompute: bool = Field(False, description="Activation checkpointing, which saves memory")
    cache_gb: PositiveFloat | None = Field(
        None, description="The KV cache's size in GiB. By default it follows the free memory"
    )
    learners: int = Field(1, ge=1, le=MAX_PROCESSES, description="Training processes, each with a device")
    shard: bool = Field(False, description="Divide the model among the learners, with FSDP2")
    rollout_workers: int = Field(0, ge=0, le=MAX_PROCESSES, description="Ray actors that play the episodes")
    address: str | None = Field(
        None, description="A Ray cluster: `auto` or `HOST:PORT`. Without it, Ray is started for the run"
    )
    servers: list[str] = Field(
        default_factory=list, description="Inference servers that sample: `vllm@URL` or `sglang@URL`"
    )
    staleness: int = Field(
        0,
        ge=0,
        le=MAX_STALENESS,
        description="Asynchronous rollouts: how many steps sampling may run ahead of the updates",
    )

    @property
    def samples_apart(self) -> bool:
        """Whether episodes are played with other weights than the learners' own."""
        return bool(self.rollout_workers or self.servers or self.staleness)

    @model_validator(mode="after")
    def _has_places(self) -> Self:
        if self.learners > 1 and (self.device == "mps" or ":" in self.device):
            raise ValueError("each learner takes a device of its own, so device must be auto, cpu or cuda")
        if self.address and self.learners == 1 and not self.rollout_workers:
            raise ValueError("nothing would run at that address: set rollout_workers or learners")
        return self

    @field_validator("servers", mode="before")
    @classmethod
    def _listed(cls, servers: object) -> Any:
        return list(filter(None, map(str.strip, servers.split(",")))) if isinstance(servers, str) else servers

    @field_validator("servers")
    @classmethod
    def _addresses(cls, servers: list[str]) -> list[str]:
        if not all(re.fullmatch(r"(vllm|sglang)@https?://[^\s@/]+(/\S*)?", server) for server in servers):
            raise ValueError("write each as vllm@URL or sglang@URL, and put a key in ETUDE_API_KEY")
        return list(dict.fromkeys(servers))
