"""The clean photographs that set the detector's threshold. Its training neither learns from them nor stops by them."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from patchsweep.data.example import Example, load_batch
from patchsweep.data.splits import by_photograph, in_turn
from patchsweep.defenses.saliuitl.detector import SHARE, WHOLE, Detector
from patchsweep.victims.features import FeatureExtractor

# These many back a false-alarm rate of 1%, the lowest that tuning tries.
ENOUGH_PHOTOGRAPHS = 99
MOST_IMAGES_OF_A_PHOTOGRAPH = 12
# Of the training photographs, at most this share makes up for too few validation ones, and this one stops the training.
LENT_SHARE, STOPPING_SHARE = 1 / 3, 1 / 8


@dataclass(frozen=True)
class DetectorSplits:
    """Three sets of images that share no photograph."""

    train: list[Example]
    stopping: list[Example]
    calibration: list[list[Example]]  # By photograph.

    @staticmethod
    def of(train: Sequence[Example], validation: Sequence[Example]) -> DetectorSplits:
        groups, held_out = by_photograph(train), by_photograph(validation)
        kept = len(groups) - max(0, min(ENOUGH_PHOTOGRAPHS - len(held_out), int(LENT_SHARE * len(groups))))
        trained = kept - max(1, int(STOPPING_SHARE * kept))
        calibration = [group[:MOST_IMAGES_OF_A_PHOTOGRAPH] for group in held_out + groups[kept:]]
        return DetectorSplits(in_turn(groups[:trained]), in_turn(groups[trained:kept]), calibration)

    @property
    def calibrating(self) -> list[Example]:
        return [example for group in self.calibration for example in group]

    def picture_scores(self, detector: Detector, extractor: FeatureExtractor) -> dict[str, Tensor]:
        """Return what a scan needs to keep the false-alarm rate while it looks at several crops of each picture."""
        preprocessing, highest = extractor.victim.preprocessing, []
        for example in self.calibrating:
            views = torch.cat([load_batch([example], preprocessing), example.tiles(preprocessing.tiles)])
            highest.append(max(float(detector.scores_of(extractor, part).max()) for part in views.split(16)))
        shares = [1 / len(group) for group in self.calibration for _ in group]
        return {WHOLE: torch.tensor(highest, dtype=torch.float64), SHARE: torch.tensor(shares, dtype=torch.float64)}
