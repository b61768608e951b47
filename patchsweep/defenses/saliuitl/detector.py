"""A trained attack detector, its threshold, and its file."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from patchsweep import layout
from patchsweep.defenses.saliuitl.ensemble import Ensemble
from patchsweep.defenses.saliuitl.network import detector_network, normalised
from patchsweep.errors import InputError
from patchsweep.files import read_about, write_tensors
from patchsweep.victims.base import Victim
from patchsweep.victims.preprocessing import Preprocessing
from patchsweep.victims.tap import Tap, tap_of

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
        """In float64, since a good detector's would round to 0 and 1 and so lose their order."""
        with torch.no_grad():
            return self.network(normalised(curves).double()).sigmoid()

    def scores_of(self, tap: Tap, images: Tensor) -> Tensor:
        """Score images for the price of the victim's layers up to the feature map."""
        return self.scores(self.ensemble.curves(tap.maps(images.to(tap.victim.device)).cpu().numpy()))

    def threshold(self, false_alarm_rate: float, kind: str = CLEAN) -> float:
        """A new clean image exceeds the k-th highest of n clean scores with probability k / (n + 1).

        The images of one photograph are not independent, so together they count as one (Lee et al., 2023).
        """
        ranked, order = self.validation[kind].sort(descending=True)
        ranks = self.validation.get(SHARE, torch.ones_like(ranked))[order].double().cumsum(dim=0)
        allowed_above = false_alarm_rate * (float(ranks[-1]) + 1) - 1
        return float(ranked[min(int((ranks <= allowed_above + 1e-9).sum()), len(ranked) - 1)])

    def tap_for(self, victim: Victim, layer: str | None, ensemble: Ensemble) -> Tap:
        """The victim's feature map, if all of this is what the detector was trained with. No `layer` means its own."""
        made = self.about
        if made["weights"] != victim.weights_digest:
            raise InputError(
                f"The detector was trained for the weights of {made['victim']}, and {victim.name} has others. "
                "Use that victim, or train a detector for this one."
            )
        settings = {"defense.layer": (made["layer"], layer or made["layer"])}
        preprocessing = asdict(Preprocessing.of(made["preprocessing"]))
        settings |= {
            f"victim.{key}": (value, getattr(victim.preprocessing, key)) for key, value in preprocessing.items()
        }
        settings |= {f"defense.{key}": (value, getattr(ensemble, key)) for key, value in self.ensemble}
        for key, (trained, wanted) in settings.items():
            if trained != wanted:
                trained, wanted = (_typed(value[1:] if key.endswith("size") else value) for value in (trained, wanted))
                raise InputError(
                    f"The detector was trained with {key}={trained}, not {wanted}. Set that, or train another."
                )
        response = torch.tensor(made["response"])
        # The margin allows for another device's rounding.
        if (victim.response() - response).abs().max() > 1e-3 * response.abs().max():
            raise InputError(
                f"{victim.name} has the weights that the detector was trained for, but gives other outputs, as after "
                "a change to its forward or its activations. Use the model as it was, or train another detector."
            )
        return tap_of(victim, made["layer"])

    def save(self, path: Path) -> None:
        weights = {name: value.float() for name, value in self.network.state_dict().items()}
        write_tensors(path, weights | self.validation, self.about)

    @staticmethod
    def load(path: Path) -> "Detector":
        about = read_about(path)
        try:
            weights = load_file(path)
            validation = {name: weights.pop(name) for name in (CLEAN, ATTACKED)}
            validation |= {name: weights.pop(name) for name in (WHOLE, SHARE) if name in weights}
            with torch.device("meta"):
                network = detector_network(len(about["ensemble"]["attributes"]))
            network.load_state_dict(weights, assign=True)
        except Exception as error:  # A missing, damaged or foreign file fails in many ways.
            raise InputError(
                f"{path} is not a saved defense. Give the detector.safetensors that task=train_detector writes."
            ) from error
        return Detector(network.double().eval(), validation, about)


def load_saved(path: Path) -> Detector:
    """A file that also says how the defense was operated, which the store's own copy does not."""
    detector = Detector.load(path)
    if "recovery" not in detector.about:
        raise InputError(f"{path} is the store's own copy. Give the {layout.DETECTOR} in the folder of a run.")
    return detector


def made_for(tap: Tap, ensemble: Ensemble) -> dict[str, Any]:
    """What a detector is tied to. Unlike the victim's fingerprint, none of it changes with timm's version."""
    return {
        "weights": tap.victim.weights_digest,
        "preprocessing": asdict(tap.victim.preprocessing),
        "layer": tap.layer,
        "ensemble": ensemble.model_dump(mode="json"),
    }


def _typed(value: Any) -> str:
    return f"[{','.join(map(str, value))}]" if isinstance(value, tuple) else str(value)
