"""A trained attack detector, its threshold, and its file."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from patchsweep.defenses.autoencoding import with_weights
from patchsweep.defenses.saliuitl.ensemble import Ensemble
from patchsweep.defenses.saliuitl.network import detector_network, normalised
from patchsweep.errors import InputError
from patchsweep.runtime import layout
from patchsweep.runtime.files import read_about
from patchsweep.victims.base import Victim
from patchsweep.victims.features import FeatureExtractor
from patchsweep.victims.record import check_same, check_same_victim, identity_of

CLEAN, ATTACKED = "validation.clean", "validation.attacked"
# Since format 5: each clean picture's highest score over the crops that cover it, and its share of its photograph.
WHOLE, SHARE = "validation.whole", "validation.share"


@dataclass(frozen=True, eq=False)
class Detector:
    """`validation` holds the scores of the clean and the attacked validation images; `about`, what it was made for."""

    network: nn.Module
    validation: dict[str, Tensor]
    about: dict[str, Any]

    @property
    def ensemble(self) -> Ensemble:
        return Ensemble.parse(self.about["ensemble"])

    def scores(self, curves: np.ndarray) -> Tensor:
        """Return the scores in float64, since a good detector's would round to 0 and 1 and lose their order."""
        with torch.no_grad():
            return self.network(normalised(curves).double()).sigmoid()

    def scores_of(self, extractor: FeatureExtractor, images: Tensor) -> Tensor:
        """Score images for the price of the victim's layers up to the feature map."""
        return self.scores(self.ensemble.curves(extractor.maps(images.to(extractor.victim.device)).cpu().numpy()))

    def threshold(self, false_alarm_rate: float, kind: str = CLEAN) -> float:
        """Return the k-th highest of n clean scores, which a new clean image exceeds with probability k / (n + 1).

        The images of one photograph are not independent, so together they count as one (Lee et al., 2023).
        """
        ranked, order = self.validation[kind].sort(descending=True)
        ranks = self.validation.get(SHARE, torch.ones_like(ranked))[order].double().cumsum(dim=0)
        allowed_above = false_alarm_rate * (float(ranks[-1]) + 1) - 1
        return float(ranked[min(int((ranks <= allowed_above + 1e-9).sum()), len(ranked) - 1)])

    def check_suits(self, victim: Victim, layer: str | None, ensemble: Ensemble) -> None:
        """Raise InputError unless the detector was trained with all of this. No `layer` means its own."""
        check_same_victim(self.about, victim)
        check_same("defense.layer", self.about["layer"], layer or self.about["layer"])
        for key, value in self.ensemble:
            check_same(f"defense.{key}", value, getattr(ensemble, key))

    def tensors(self) -> dict[str, Tensor]:
        return {name: value.float() for name, value in self.network.state_dict().items()} | self.validation

    @staticmethod
    def of(tensors: dict[str, Tensor], about: dict[str, Any]) -> Detector:
        validation = {name: tensors[name] for name in (CLEAN, ATTACKED)}
        validation |= {name: tensors[name] for name in (WHOLE, SHARE) if name in tensors}
        weights = {name: value for name, value in tensors.items() if name not in validation}
        network = with_weights(partial(detector_network, len(about["ensemble"]["attributes"])), weights)
        return Detector(network.double(), validation, about)

    @staticmethod
    def load(path: Path) -> Detector:
        about = read_about(path)
        try:
            return Detector.of(load_file(path), about)
        except Exception as error:  # A missing, damaged or foreign file fails in many ways.
            raise InputError(
                f"{path} is not a saved defense of Saliuitl's. Give the detector.safetensors that task=train_detector "
                "writes, or use defense=saved."
            ) from error


def load_saved(path: Path) -> Detector:
    """Read a user's file, which unlike the store's copy also says how the defense was operated."""
    detector = Detector.load(path)
    if "recovery" not in detector.about:
        raise InputError(f"{path} is the store's own copy. Give the {layout.DETECTOR} in the folder of a run.")
    return detector


def made_for(extractor: FeatureExtractor, ensemble: Ensemble) -> dict[str, Any]:
    """Return what a detector is tied to."""
    return identity_of(extractor.victim) | {"layer": extractor.layer, "ensemble": ensemble.model_dump(mode="json")}
