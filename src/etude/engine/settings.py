"""The `model` and `hardware` sections of a recipe."""

from typing import Any, Literal, Self

from pydantic import Field, PositiveFloat, PositiveInt, model_validator

from etude.core.settings import Settings


class ModelSettings(Settings):
    name: str = Field("HuggingFaceTB/SmolLM2-135M-Instruct", min_length=1)
    adapter: str | None = None
    quantization: Literal["4bit"] | None = None
    train: Literal["lora", "full"] = "lora"
    lora_rank: PositiveInt = 16
    lora_alpha: PositiveInt = 32
    lora_layers: PositiveInt | Literal["all"] = 8
    lora_modules: list[str] | None = Field(None, min_length=1)
    choices: Literal["trie", "sum", "per_word"] = "trie"
    template_args: dict[str, Any] = Field(default_factory=dict)
    max_context: int | None = Field(None, ge=2)

    @model_validator(mode="after")
    def _can_be_quantized(self) -> Self:
        if self.quantization and self.train == "full":
            raise ValueError("a 4-bit model trains through an adapter, so it needs model.train=lora")
        return self


class HardwareSettings(Settings):
    device: str = Field("auto", pattern=r"^(auto|cpu|mps|cuda(:\d+)?)$")
    precision: Literal["auto", "fp32", "bf16"] = "auto"
    threads: PositiveInt | None = None
    path: Literal["auto", "blocks", "plain"] = "auto"
    pack_tokens: PositiveInt | None = None
    recompute: bool = False
    cache_gb: PositiveFloat | None = None
