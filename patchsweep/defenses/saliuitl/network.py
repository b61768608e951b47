"""The attack detector: a 1D CNN over the attribute curves."""

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from patchsweep.runtime.supervised import Supervised

CHANNELS, LENGTH, HIDDEN = 12, 12, 576


def detector_network(attributes: int) -> nn.Module:
    """Return a network from (N, attributes, T) curves to (N,) logits."""

    def block(inputs: int) -> list[nn.Module]:
        return [nn.Conv1d(inputs, CHANNELS, 2), nn.AdaptiveAvgPool1d(LENGTH), nn.ReLU(), nn.BatchNorm1d(CHANNELS)]

    dense = [nn.Linear(CHANNELS * LENGTH, HIDDEN), nn.ReLU(), nn.Linear(HIDDEN, HIDDEN), nn.ReLU()]
    return nn.Sequential(
        *block(attributes), *block(CHANNELS), nn.Flatten(), *dense, nn.Linear(HIDDEN, 1), nn.Flatten(0)
    )


def normalised(curves: np.ndarray | Tensor) -> Tensor:
    """Divide each curve by its maximum, and map it to [−1, 1]. One that is zero throughout becomes −1."""
    values = torch.as_tensor(curves)
    highest = values.amax(dim=-1, keepdim=True)
    return (2 * values / torch.where(highest > 0, highest, 1) - 1).float()


class DetectorTraining(Supervised):
    def loss_and_classes(self, outputs: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        return functional.binary_cross_entropy_with_logits(outputs, labels.float()), outputs > 0
