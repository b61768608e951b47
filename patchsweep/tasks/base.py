"""What attacks, defenses and the evaluator need to know of a victim's task.

A prediction is a class index, or an image's (n, 6) boxes. It is right if it agrees with the clean prediction.
"""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path
from typing import Any, ClassVar, Literal

import numpy as np
import pandas as pd
import pyarrow as pa
from torch import Tensor

from patchsweep.transforms.placement import Placements
from patchsweep.transforms.ranges import Shape, Support
from patchsweep.transforms.scenarios import Scenario
from patchsweep.transforms.threat import ThreatModel

# One prediction per image, on the CPU: (N,) class indices, or N tensors of boxes.
Predictions = Tensor | Sequence[Tensor]
Size = tuple[int, int]
# The truth's lead over the best other class (Carlini and Wagner, 2017), over all others together, which has the
# cross-entropy's direction and does not saturate, or over the wrong class of this rank on the clean image.
SearchLoss = Literal["margin", "log_odds", 1, 2, 3]


class Region(ABC):
    """Where a per-image attack may change pixels. A subclass is a dataclass, whose fields enter the store's key."""

    scenario: Scenario

    @abstractmethod
    def truth(self, clean: Predictions, device: str = "cpu") -> Any:
        """Return what the loss is computed against: the clean classes, or the boxes to hide."""

    @abstractmethod
    def mask(self, clean: Tensor, image_size: Size, random: np.random.Generator) -> Tensor:
        """Draw the (H, W) mask for an image with this clean prediction."""

    @abstractmethod
    def describe(self) -> str:
        """Say where the patches lie, for the report."""

    def at_peak(self, heat: Tensor) -> Tensor | None:
        """Return the mask that covers the most of an (H, W) map, if the attacker may choose the place."""
        return None

    def moved(self, mask: Tensor, clean: Tensor, reach: float, random: np.random.Generator) -> Tensor | None:
        """Return as many pixels at a place up to `reach` image sides away, if the attacker may choose the place."""
        return None


class Task(ABC):
    name: ClassVar[str]
    default_target: ClassVar[str]
    aim: ClassVar[str]  # What a patch does with its target class, as a word for titles.
    scale_unit: ClassVar[str]  # The length that a patch's scale is a share of.
    places_on_objects: ClassVar[bool]  # Whether the target class and the clean prediction decide where patches go.
    prediction_type: ClassVar[pa.DataType]
    column_suffix: ClassVar[str]  # Ends the names of the records' columns of that type.
    # These complete the refusal of an attack or a defense that is made for the other task.
    attack_advice: ClassVar[str]
    defense_advice: ClassVar[str]

    @abstractmethod
    def check_threat(self, threat: ThreatModel, supports: Collection[Support], shape: Shape | None) -> None:
        """Raise InputError unless patches can be placed so. `shape` is a universal patch's."""

    @abstractmethod
    def check_fit(self, support: Support, shape: Shape, scale_key: str) -> None:
        """Raise InputError if a patch of this range would stick out of the image."""

    # Predictions

    @abstractmethod
    def collate(self, predictions: Sequence[Tensor]) -> Predictions: ...

    @abstractmethod
    def to_plain(self, prediction: Tensor) -> Any:
        """Return the prediction as a Python value of `prediction_type`."""

    @abstractmethod
    def from_plain(self, value: Any) -> Tensor: ...

    @abstractmethod
    def outcomes(self, predictions: pa.Array, clean: pa.Array) -> pa.Array:
        """Return integers that equal the clean prediction's own exactly where a prediction agrees with it."""

    @abstractmethod
    def score(self, outcome: pa.Array, clean: pa.Array, label: pa.Array, target: int | None) -> tuple[Any, Any]:
        """Return whether each image counts towards the success rate, and whether the attack fooled the model."""

    def to_arrow(self, predictions: Iterable[Tensor | None]) -> pa.Array:
        return pa.array([None if one is None else self.to_plain(one) for one in predictions], self.prediction_type)

    def agrees(self, prediction: Tensor, clean: Tensor) -> bool:
        new, own = self.outcomes(self.to_arrow([prediction, clean]), self.to_arrow([clean, clean]))
        return new == own

    def margins(self, outputs: Any) -> Tensor | None:
        """Return how far each image's outputs are from giving another prediction, if there is such a distance."""
        return None

    @abstractmethod
    def columns(
        self, predictions: dict[str, pa.Array], labels: pa.Array, objects: Sequence[Tensor | None]
    ) -> dict[str, Any]:
        """Return the counts behind robust accuracy, and the task's own columns of the records.

        The predictions go by their columns' names.
        """

    def metrics(self, records: Path) -> list[tuple[pd.DataFrame, pd.DataFrame]]:
        """Return the task's own metrics, per target and pooled over targets."""
        return []

    # Attacks

    def objects(self, clean: Tensor, target: int | None, threat: ThreatModel) -> Tensor | None:
        """Return the (n, 4) boxes that get patches, or None if a patch may lie anywhere."""
        return None

    def truth(self, clean: Tensor, target: int | None, threat: ThreatModel) -> Tensor:
        """Return what an attack on an image has to take from the prediction: its class, or its patched boxes."""
        return clean if (objects := self.objects(clean, target, threat)) is None else objects

    @abstractmethod
    def is_defeated(self, prediction: Tensor, truth: Tensor, target: int | None = None) -> bool:
        """Say whether an attack has reached all of its aim."""

    def harm(self, prediction: Tensor, truth: Tensor) -> int:
        """Count the parts of the truth that a prediction has lost."""
        return int(self.is_defeated(prediction, truth))

    def can_patch(self, clean: Tensor, target: int | None, threat: ThreatModel) -> bool:
        return (objects := self.objects(clean, target, threat)) is None or len(objects) > 0

    @abstractmethod
    def paste(
        self, images: Tensor, patch: Tensor, drawn: Placements, shape: Shape, scenario: Scenario, objects: list[Any]
    ) -> tuple[Tensor, Placements]:
        """Paste a (4, S, S) patch with the drawn angles and scales. Return the images, and where it lies on each."""

    @abstractmethod
    def patch_bound(self, threat: ThreatModel, image_size: Size, *, is_universal: bool) -> int:
        """Return the side in pixels of an upright square that holds any one patch."""

    @abstractmethod
    def region(self, threat: ThreatModel, image_size: Size, side: int | None, target: int | None, key: str) -> Region:
        """Return the region of a per-image attack. `side` is the setting `key`, if the user gave it."""

    @abstractmethod
    def untargeted_loss(self, outputs: Any, truth: Any, image_size: Size) -> Tensor:
        """Return (N,) losses that fall as the outputs move away from a region's `truth`."""

    @abstractmethod
    def search_loss(self, name: SearchLoss, outputs: Any, truth: Any, clean: Any, image_size: Size) -> Tensor:
        """Return (N,) losses that keep their slope until an image is defeated. `clean` holds the unattacked outputs."""

    @abstractmethod
    def example_truth(self, images: Tensor) -> Any:
        """Return some truth for these images, to try a user's loss on."""

    # Presentation

    @abstractmethod
    def class_indices(self, prediction: Tensor) -> list[int]: ...

    @abstractmethod
    def describe(self, prediction: Tensor, names: Sequence[str]) -> str: ...

    def draw(self, image: Tensor, prediction: Tensor, names: Sequence[str]) -> Tensor:
        """Return a (3, H, W) image on the CPU, with the prediction drawn on it if that has a place."""
        return image.cpu()
