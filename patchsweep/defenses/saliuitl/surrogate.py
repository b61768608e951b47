"""A gradient for the detector's score, which its thresholds and its clustering do not have.

The values are the real detector's throughout. Only the backward pass runs through smooth stand-ins.
"""

import torch
from torch import Tensor
from torch.nn import functional

from patchsweep.defenses.saliuitl.detector import Detector
from patchsweep.defenses.saliuitl.ensemble import ATTRIBUTES
from patchsweep.defenses.saliuitl.network import normalised
from patchsweep.runtime.hashing import digest
from patchsweep.victims.base import weights_digest
from patchsweep.victims.features import FeatureExtractor

# Raise this with any change to the code that alters a stealthy patch, so that the old ones are not reused.
METHOD_VERSION = 1
# The widths of a soft threshold and of the soft maximum, over the map's maximum. Sharper thresholds give noisy slopes.
SOFTNESS, PEAK_SOFTNESS = 0.05, 0.03
# The weights of the two slopes: through the detector's network, and down the map's peak.
NETWORK_WEIGHT, PEAK_WEIGHT = 0.25, 3


def soft_attributes(feature_maps: Tensor, thresholds: int, softness: float = SOFTNESS) -> Tensor:
    """Return smooth (N, 4, T) stand-ins for the ATTRIBUTES, of which only relative changes are used."""
    levels = torch.arange(thresholds, device=feature_maps.device).view(-1, 1, 1) / thresholds
    relative = feature_maps / feature_maps.amax(dim=(1, 2), keepdim=True).clamp(min=1e-12)
    active = ((relative[:, None] - levels) / softness).sigmoid()
    up, down, left, right = _neighbours(active)
    vertical, horizontal = up * down, left * right
    # The chance that three of the four neighbours are active, which makes a cell a core cell.
    core = active * (vertical * (left + right) + horizontal * (up + down) - 3 * vertical * horizontal)
    above, _, before, _ = _neighbours(core)
    # Every cluster has a top left corner, and small ones have just one.
    cells, cores, clusters = (part.sum(dim=(2, 3)) + 1 for part in (active, core, core * (1 - above) * (1 - before)))
    extent = (cores / clusters).sqrt()
    return torch.stack([cells, clusters, extent, extent], dim=1)


def _neighbours(cells: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    padded = functional.pad(cells, (1, 1, 1, 1))
    return padded[..., :-2, 1:-1], padded[..., 2:, 1:-1], padded[..., 1:-1, :-2], padded[..., 1:-1, 2:]


class DetectorSurrogate:
    """Maps images to the (N,) scores of the detector, with a gradient that lowers them."""

    def __init__(self, extractor: FeatureExtractor, detector: Detector, threshold: float) -> None:
        self.extractor, self.ensemble, self.network = extractor, detector.ensemble, detector.network
        self.limit = float(torch.logit(torch.tensor(threshold, dtype=torch.float64), 1e-12))
        made_with = [extractor.layer, self.ensemble.model_dump(mode="json"), round(self.limit, 4)]
        self.fingerprint = digest(METHOD_VERSION, weights_digest(self.network), made_with)

    def __call__(self, images: Tensor) -> Tensor:
        logits, pull = self._logits_and_pull(images)
        return (logits.sigmoid() + pull).to(images)

    def penalty(self, attacked: Tensor, clean: Tensor) -> Tensor:
        """Return the score on a scale where the threshold is 1."""
        logits, pull = self._logits_and_pull(attacked)
        return (2 * (logits - self.limit).sigmoid() + pull).to(attacked)

    def _logits_and_pull(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """Return the detector's logits, and zeros that carry the gradient."""
        maps = self.extractor.tracked_maps(images)
        exact = torch.from_numpy(self.ensemble.curves(maps.detach().cpu().numpy()))
        soft = soft_attributes(maps, self.ensemble.thresholds)[:, [*map(ATTRIBUTES.index, self.ensemble.attributes)]]
        logits = self.network(normalised(exact * (soft / soft.detach()).cpu()).double())
        # A score near 1 has next to no slope, so the gradient is that of the cross-entropy about the threshold.
        pull = NETWORK_WEIGHT * functional.softplus(logits - self.limit)
        # The network's slope is local, and can mislead. All thresholds hang on the peak, so a suspect's is lowered too.
        relative = maps.flatten(1) / maps.detach().flatten(1).amax(dim=1, keepdim=True).clamp(min=1e-12)
        peak = PEAK_SOFTNESS * (relative / PEAK_SOFTNESS).logsumexp(dim=1)
        pull = pull + PEAK_WEIGHT * (logits.detach() - self.limit).sigmoid() * peak.cpu()
        return logits.detach(), pull - pull.detach()
