"""FSDP2: each rank holds some rows of each weight, and a layer is whole only while it runs.

A model comes as memory maps of its files, and is cast and cut a layer at a time, so that no rank holds all of
it. Adapters and value heads are small, and stay whole on every rank.
"""

import sys
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple, TypeVar, cast

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor
from transformers import PreTrainedModel

from etude.engine.device.hardware import Hardware
from etude.engine.forward.packing import Ids
from etude.engine.forward.runner import ModelRunner, Packs, Positions
from etude.engine.forward.sequence import RunningSequence
from etude.engine.logprobs.chunked import Columns
from etude.engine.model.layers import decoder_layers
from etude.engine.model.roles import Roles, Weights
from etude.engine.parallel.ranks import Ranks

T = TypeVar("T")


class _Root(nn.Module):
    """FSDP needs one module that every pass goes through, and the runners call the model's parts."""

    def __init__(self, model: PreTrainedModel) -> None:
        super().__init__()
        self.model = model

    def forward(self, work: Callable[[], T]) -> T:
        return work()


class Shards:
    """`weights` has those of each role that are sharded.

    In `roles.trained` it puts this rank's rows as ordinary tensors, for an ordinary optimiser.
    """

    def __init__(self, roles: Roles, hardware: Hardware, ranks: Ranks) -> None:
        self._roles = roles
        mesh = init_device_mesh(hardware.device.type, (ranks.size,))
        trained = {weight for weights in roles.trained.values() for weight in weights.values()}
        self.roots = {model: _shard(model, trained, mesh, hardware) for model in roles.models()}
        self.weights: dict[str, Weights] = {}
        for role, weights in roles.trained.items():
            with roles.use(role) as model:
                self.weights[role] = {n: w for n, w in model.named_parameters() if n in weights}
            weights.update(
                {n: nn.Parameter(cast(DTensor, w.detach()).to_local()) for n, w in self.weights[role].items()}
            )

    def gathering(self, model: PreTrainedModel, work: Callable[[], T]) -> T:
        """Do `work`, which makes any number of passes through `model`, and the same ones on every rank."""
        root = cast(FSDPModule, self.roots[model])
        root.set_reshard_after_backward(False, recurse=False)
        results: list[T] = []
        self.roots[model](lambda: results.append(work()))
        root.set_reshard_after_backward(True, recurse=False)
        # A pass that was given up leaves its layer whole.
        for module in (*decoder_layers(model), root):
            cast(FSDPModule, module).reshard()
        return results[0]

    def hand_over_gradients(self, role: str) -> None:
        for name, weight in self.weights.get(role, {}).items():
            if isinstance(weight.grad, DTensor):
                self._roles.trained[role][name].grad, weight.grad = weight.grad.to_local(), None


def _shard(model: PreTrainedModel, trained: set[nn.Parameter], mesh: DeviceMesh, hardware: Hardware) -> _Root:
    adapters = {weight for name, weight in model.named_parameters() if ".lora_" in name}
    policy = MixedPrecisionPolicy(hardware.dtype, torch.float32, cast_forward_inputs=False)
    root = _Root(model)
    for weight in adapters:
        weight.data = weight.data.to(hardware.device)
    for module in (*decoder_layers(model), root):
        whole = [w for w in module.parameters() if w not in adapters and not isinstance(w, DTensor)]
        for weight in whole:
            dtype = torch.float32 if weight in trained else hardware.dtype
            weight.data = weight.data.to(hardware.device, dtype if weight.is_floating_point() else None)
        # The root has the output head, which is read after its pass.
        fully_shard(
            module,
            mesh=mesh,
            reshard_after_forward=module is not root,
            mp_policy=policy,
            ignored_params=adapters,
        )
        for weight in whole:  # FSDP has copied this rank's rows, but the roles still refer to these.
            weight.data = weight.new_empty(0)
        # Each example's weight already holds the whole update's denominator.
        sharded = cast(FSDPModule, module)
        sharded.set_gradient_divide_factor(1.0)
        sharded.set_force_sum_reduction_for_comms(True)
    return root


class _Kind(NamedTuple):
    backward: bool
    hidden: bool


class ShardedRunner(ModelRunner):
    """A pass needs every rank. So they agree on the kind of each, and a rank with none runs an empty one.

    Each pack is one pass through `inner`, and repeats any prefix that it shares. It cannot sample.
    """

    name = "sharded"
    capacity = 0

    def __init__(self, inner: ModelRunner, shards: Shards, ranks: Ranks) -> None:
        self.pack_tokens = inner.pack_tokens
        self._inner, self._roots, self.ranks = inner, shards.roots, ranks

    @property
    def computed(self) -> int:
        return self._inner.computed

    def packs(self, sequences: Sequence[Ids]) -> list[list[int]]:
        self._inner.pack_tokens = self.pack_tokens
        return self._inner.packs(sequences)

    def states(self, model: PreTrainedModel, sequences: Sequence[Ids], positions: Positions) -> Packs:
        return self._passes(model, sequences, positions, hidden=False)

    def hidden(self, model: PreTrainedModel, sequences: Sequence[Ids], positions: Positions) -> Packs:
        return self._passes(model, sequences, positions, hidden=True)

    def finish(self, model: PreTrainedModel) -> None:
        """Keep the other ranks company until they are done too."""
        self._wait_for(None, model)
        cast(FSDPModule, self._roots[model]).reshard()

    def logits(self, model: PreTrainedModel, states: Tensor, columns: Columns) -> Tensor:
        return self._inner.logits(model, states, columns)

    def extend(
        self, model: PreTrainedModel, sequences: Sequence[RunningSequence], weights: Hashable, growing: bool
    ) -> Tensor:
        raise NotImplementedError("a sharded model cannot sample")

    def _passes(
        self,
        model: PreTrainedModel,
        sequences: Sequence[Ids],
        positions: Positions,
        hidden: bool,
    ) -> Packs:
        for pack in self.packs(sequences):
            self._wait_for(_Kind(torch.is_grad_enabled(), hidden), model)
            order, states = self._pass(
                model, [sequences[i] for i in pack], [positions[i] for i in pack], hidden
            )
            yield [pack[n] for n in order], states

    def _wait_for(self, own: _Kind | None, model: PreTrainedModel) -> None:
        while (kind := min(filter(None, self.ranks.everyone(own)), default=None)) != own:
            assert kind
            with torch.set_grad_enabled(kind.backward):
                _, states = self._pass(model, [(0,)], [[0]], kind.hidden)
                if kind.backward:
                    (0 * (states if kind.hidden else self.logits(model, states, None)).sum()).backward()

    def _pass(
        self,
        model: PreTrainedModel,
        sequences: Sequence[Ids],
        positions: Positions,
        hidden: bool,
    ) -> tuple[list[int], Tensor]:
        self._inner.pack_tokens = sys.maxsize
        packs = (self._inner.hidden if hidden else self._inner.states)(model, sequences, positions)
        return self._roots[model](lambda: next(packs))
