"""Changes the adapter that a PEFT model runs with."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from peft import PeftModel
from peft.tuners.tuners_utils import BaseTunerLayer
from peft.utils import AuxiliaryTrainingWrapper

from etude.core.policy import ACTOR

_ACTIVE, _DISABLED = "_active_adapter", "_disable_adapters"


class AdapterSwitch:
    """Outside its blocks the actor's adapter is in use.

    PEFT's own switch visits every module and weight to set `requires_grad`, which takes about as long as a
    round of decoding. Without gradients it is enough to tell the adapted layers. That does not hold for a
    `sharded` model, whose rank may have to join another's backward pass in the middle of a block.
    """

    def __init__(self, peft: PeftModel, sharded: bool = False) -> None:
        self._peft = peft
        self._layers = [vars(module) for module in peft.modules() if isinstance(module, BaseTunerLayer)]
        # The two attributes are private to PEFT, and a module that is trained whole has other rules.
        known = all(_ACTIVE in layer and _DISABLED in layer for layer in self._layers)
        whole = any(isinstance(module, AuxiliaryTrainingWrapper) for module in peft.modules())
        self._plain = known and not whole and not sharded

    @contextmanager
    def to(self, adapter: str) -> Iterator[None]:
        if self._plain and not torch.is_grad_enabled():
            with self._told(_ACTIVE, [adapter]):
                yield
        else:
            self._peft.set_adapter(adapter)
            try:
                yield
            finally:
                self._peft.set_adapter(ACTOR)

    @contextmanager
    def off(self) -> Iterator[None]:
        quick = self._plain and not torch.is_grad_enabled()
        with self._told(_DISABLED, True) if quick else self._peft.disable_adapter():
            yield

    @contextmanager
    def _told(self, attribute: str, value: object) -> Iterator[None]:
        earlier = [layer[attribute] for layer in self._layers]
        for layer in self._layers:
            layer[attribute] = value
        try:
            yield
        finally:
            for layer, own in zip(self._layers, earlier, strict=True):
                layer[attribute] = own
