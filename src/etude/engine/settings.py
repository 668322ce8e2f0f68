"""The `model` and `hardware` sections of a recipe."""

from typing import Any, Literal

from pydantic import Field, PositiveFloat, PositiveInt

from etude.core.settings import Settings


class ModelSettings(Settings):
    name: str = Field("HuggingFaceTB/SmolLM2-135M-Instruct", min_length=1)
    adapter: str | None = None
    train: Literal["lora", "full"] = "lora"
    lora_rank: PositiveInt = 16
    lora_alpha: PositiveInt = 32
    lora_layers: PositiveInt | Literal["all"] = 8
    lora_modules: list[str] | None = Field(None, min_length=1)
    template_args: dict[str, Any] = Field(default_factory=dict)
    max_context: int | None = Field(None, ge=2)


class HardwareSettings(Settings):
    device: str = Field("auto", pattern=r"^(auto|cpu|mps|cuda(:\d+)?)$")
    precision: Literal["auto", "fp32", "bf16"] = "auto"
    threads: PositiveInt | None = None
    path: Literal["auto", "plain"] = "auto"
    pack_tokens: PositiveInt = 1024
    cache_gb: PositiveFloat | None = None
