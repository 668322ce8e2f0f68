"""The networks that turn a critic's features into values."""

import torch
from torch import Tensor, nn

from etude.core.value import Head

WIDTH = 128
MAX_DEVIATIONS = 6.0
CALIBRATION = ("mean", "scale")


class ValueHeads(nn.Module):
    """Features are two states side by side: at the end of the prompt, and at the place that is read.

    A language model's states are mostly a constant, on which a small network learns slowly. So they are
    standardised, by the features of the first update. Until then every value is 0.
    """

    def __init__(self, head: Head, state_size: int) -> None:
        super().__init__()
        size = 2 * state_size
        self.banks = nn.ModuleDict(
            {
                kind: nn.ModuleList(_network(size, head.layer_norm) for _ in range(head.twins))
                for kind in head.kinds
            }
        )
        self.mean = nn.Parameter(torch.zeros(2, size), requires_grad=False)
        self.scale = nn.Parameter(torch.zeros(2, size), requires_grad=False)
        self._twins = head.twins

    @property
    def calibrated(self) -> bool:
        return bool(self.scale.any())

    @torch.no_grad()
    def calibrate(self, features: Tensor, is_q: Tensor) -> None:
        if not features.isfinite().all():
            return
        for row, chosen in enumerate((~is_q, is_q)):
            sample = features[chosen] if chosen.any() else features
            # A batch of one state says nothing of how states vary.
            floor = 0.02 * sample.square().mean().sqrt() + 1e-6
            self.mean[row] = sample.mean(0)
            self.scale[row] = 1 / sample.std(0, correction=0).clamp(min=floor)

    def forward(self, features: Tensor, is_q: Tensor) -> Tensor:
        """A column for each twin."""
        values = features.new_zeros(len(features), self._twins)
        for kind, twins in self.banks.items():
            row = int(kind == "q")
            places = (is_q == row).nonzero()[:, 0]
            x = (features.index_select(0, places) - self.mean[row]) * self.scale[row]
            x = x.clamp(-MAX_DEVIATIONS, MAX_DEVIATIONS)
            values = values.index_copy(0, places, torch.cat([twin(x) for twin in twins.children()], dim=1))
        return values


def _network(size: int, layer_norm: bool) -> nn.Module:
    last = nn.Linear(WIDTH, 1)
    nn.init.zeros_(last.weight)
    nn.init.zeros_(last.bias)
    norm = nn.LayerNorm(WIDTH, elementwise_affine=False) if layer_norm else nn.Identity()
    activation = nn.Sequential(norm, nn.ReLU())
    return nn.Sequential(nn.Linear(size, WIDTH), activation, nn.Linear(WIDTH, WIDTH), activation, last)
