"""The weights behind each role: adapters on one frozen model, or whole copies for full fine-tuning."""

import copy
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import cache
from pathlib import Path
from typing import Protocol

import torch
from peft import LoraConfig, PeftModel, get_peft_model, get_peft_model_state_dict
from safetensors.torch import save_file
from transformers import PreTrainedModel

from etude.core.policy import ACTOR
from etude.core.update import Role
from etude.engine.model.adapter_switch import AdapterSwitch
from etude.engine.model.hub import cached_if_offline, cached_snapshot
from etude.engine.model.layers import decoder_layers
from etude.engine.model.lora_targets import lora_config
from etude.engine.settings import ModelSettings
from etude.utils.errors import RunError, UsageError, describe

Weights = dict[str, torch.nn.Parameter]


class Roles(Protocol):
    """`trained` maps each trained role to its weights, which are fp32, by their names in a checkpoint."""

    trained: dict[str, Weights]

    def use(self, role: str) -> AbstractContextManager[PreTrainedModel]:
        """The Transformers model, acting as `role` until the block ends."""

    def models(self) -> list[PreTrainedModel]:
        """The distinct models that `use` may give."""

    def frozen_layers(self) -> int:
        """How many of the lowest layers give the same output for every role and weight version."""

    def merged(self) -> PreTrainedModel:
        """The actor as a plain Transformers model. The roles cannot be used afterwards."""


def build_roles(
    model: PreTrainedModel, settings: ModelSettings, roles: Sequence[Role], seed: int, to_shard: bool = False
) -> Roles:
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        if settings.train == "full":
            return Copies(model, settings, roles, to_shard)
        return Adapters(model, settings, roles, to_shard)


def load_weights(weights: Weights, saved: Mapping[str, torch.Tensor]) -> None:
    if {k: v.shape for k, v in weights.items()} != {k: v.shape for k, v in saved.items()}:
        raise RunError("The checkpoint's weights do not fit the model and adapter that the recipe describes.")
    with torch.no_grad():
        for name, weight in weights.items():
            weight.copy_(saved[name])


class Copies:
    def __init__(
        self, model: PreTrainedModel, settings: ModelSettings, roles: Sequence[Role], to_shard: bool = False
    ) -> None:
        """With `to_shard`, the copies share the model's memory until sharding gives each its own rows."""
        if settings.adapter:
            model = _open_adapter(model, settings.adapter, ACTOR).merge_and_unload()
        changes = any(role.trained for role in roles)
        copied = _aliased if to_shard else copy.deepcopy
        untrained = cache(lambda: (copied(model) if changes else model).requires_grad_(False))
        self._models = {
            role.name: (model if role.name == ACTOR else copied(model)).requires_grad_(True)
            if role.trained
            else untrained()
            for role in roles
        }
        self.trained = {r.name: dict(self._models[r.name].named_parameters()) for r in roles if r.trained}

    @contextmanager
    def use(self, role: str) -> Iterator[PreTrainedModel]:
        yield self._models[role]

    def models(self) -> list[PreTrainedModel]:
        return list(dict.fromkeys(self._models.values()))

    def frozen_layers(self) -> int:
        return 0

    def merged(self) -> PreTrainedModel:
        return self._models[ACTOR]


def _aliased(model: PreTrainedModel) -> PreTrainedModel:
    return copy.deepcopy(
        model, {id(weight): torch.nn.Parameter(weight.data) for weight in model.parameters()}
    )


class Adapters:
    def __init__(
        self, model: PreTrainedModel, settings: ModelSettings, roles: Sequence[Role], to_shard: bool = False
    ) -> None:
        self._model = model
        self._base_name = settings.name
        snapshot = cached_snapshot(settings.name, settings.revision)
        self._base_revision = snapshot.name if snapshot else None
        self._speakers = {role.speaker: role.name for role in roles if role.speaker and role.trained}
        teachers = {role.name: role.adapter for role in roles if role.adapter}
        roles = [role for role in roles if not role.adapter]
        # Without a starting adapter, an untrained role is the bare model.
        self._bare = {role.name for role in roles if not role.trained and not settings.adapter}
        others = [role.name for role in roles if role.name != ACTOR and role.name not in self._bare]
        if settings.adapter:
            self._peft = _open_adapter(model, settings.adapter, ACTOR)
            for role in (role for role in roles if role.name in others):
                own = Path(settings.adapter, role.speaker or "")
                source = str(own) if own.is_dir() else settings.adapter
                with cached_if_offline(source) as snapshot:
                    self._peft.load_adapter(str(snapshot or source), role.name, is_trainable=True)
        else:
            config = lora_config(model, settings)
            self._peft = get_peft_model(model, copy.deepcopy(config), adapter_name=ACTOR)
            for name in others:
                self._peft.add_adapter(name, copy.deepcopy(config))
        self.trained = {role.name: self._weights_of(role.name) for role in roles if role.trained}
        for name, folder in teachers.items():
            self._peft.load_adapter(folder, name)
        self._adapted = [*self.trained.values(), *map(self._weights_of, teachers)]
        self._peft.set_adapter(ACTOR)
        self._peft.eval()
        self._switch = AdapterSwitch(self._peft, to_shard)

    def _weights_of(self, role: str) -> Weights:
        self._peft.set_adapter(role)
        weights = {n.replace(f".{role}", ""): w for n, w in self._peft.named_parameters() if w.requires_grad}
        for weight in weights.values():
            weight.data = weight.data.float()
        return weights

    @contextmanager
    def use(self, role: str) -> Iterator[PreTrainedModel]:
        if role == ACTOR:
            yield self._model
        else:
            with self.bare() if role in self._bare else self._switch.to(role):
                yield self._model

    def models(self) -> list[PreTrainedModel]:
        return [self._model]

    def frozen_layers(self) -> int:
        layers = decoder_layers(self._model)
        depth = {id(weight): n for n, layer in enumerate(layers) for weight in layer.parameters()}
        return min(depth.get(id(w), 0) for weights in self._adapted for w in weights.values())

    def merged(self) -> PreTrainedModel:
        return self._peft.merge_and_unload(adapter_names=[ACTOR])

    def bare(self) -> AbstractContextManager[None]:
        return self._switch.off()

    def has_adapter(self, role: str) -> bool:
        return role not in self._bare

    def save_adapters(self, folder: Path) -> None:
        """The actor's, and in a folder below it each speaker's own."""
        for speaker, role in {"": ACTOR, **self._speakers}.items():
            self.save_adapter(folder / speaker, role)

    def save_adapter(self, folder: Path, role: str = ACTOR) -> None:
        """In PEFT's format."""
        config = copy.deepcopy(self._peft.peft_config[role])
        config.base_model_name_or_path, config.inference_mode = self._base_name, True
        config.revision = self._base_revision
        config.save_pretrained(str(folder))
        state = get_peft_model_state_dict(self._peft, adapter_name=role, save_embedding_layers=False)
        tensors = {name: tensor.detach().cpu().contiguous() for name, tensor in state.items()}
        save_file(tensors, folder / "adapter_model.safetensors", metadata={"format": "pt"})


def _open_adapter(model: PreTrainedModel, adapter: str, name: str) -> PeftModel:
    try:
        with cached_if_offline(adapter) as snapshot:
            peft = PeftModel.from_pretrained(
                model, str(snapshot or adapter), adapter_name=name, is_trainable=True
            )
    except (OSError, ValueError, RuntimeError) as error:
        reason = " ".join(describe(error).splitlines()[:2])
        raise UsageError(f"Could not put the adapter {adapter!r} on the model: {reason}") from error
    if not isinstance(peft.peft_config[name], LoraConfig):
        raise UsageError(f"The adapter {adapter!r} is not a LoRA adapter.")
    return peft
