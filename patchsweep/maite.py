"""A patch as a MAITE Augmentation, and a defended model as a MAITE Model. Neither needs the maite package."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from torchvision.transforms.functional import pil_to_tensor

from patchsweep.data.annotations import class_of
from patchsweep.data.given import as_picture, as_tensor
from patchsweep.defenses.base import DefendedModel
from patchsweep.defenses.none import Undefended
from patchsweep.errors import InputError, some_of
from patchsweep.runtime.hashing import random_stream
from patchsweep.tasks import CLASSIFICATION, DETECTION
from patchsweep.transforms.boxes import CLASS, CORNERS, SCORE
from patchsweep.transforms.patch import Patch, to_bytes
from patchsweep.transforms.placement import DRAWS_PER_PLACEMENT, place
from patchsweep.transforms.ranges import Support


@dataclass(frozen=True)
class Detections:
    """MAITE's ObjectDetectionTarget. Boxes are left, top, right and bottom in the given image's pixels."""

    boxes: np.ndarray
    labels: np.ndarray
    scores: np.ndarray


class Model:
    """Takes (3, H, W) images of any size, as bytes or as floats in [0, 1], and prepares them as a sweep does.

    A defended classifier gives a label and no scores, so its output is one-hot. With a data set's `index2label`,
    outputs have that set's numbers, matched by name. The victim's other classes then share one last score, or their
    boxes are left out.
    """

    def __init__(self, defended: DefendedModel, index2label: Mapping[int, str] | None = None) -> None:
        if not isinstance(defended, DefendedModel):
            raise InputError(
                'Model takes what fit_defense or load_defense returns. For no defense, give defense="none".'
            )
        self.defended, self.victim = defended, defended.victim
        classes = self.victim.classes
        names = dict(index2label or enumerate(classes.names))
        own = {number: class_of(name, classes.index) if index2label else number for number, name in names.items()}
        if unknown := [names[number] for number, index in own.items() if index is None]:
            raise InputError(f"The victim has no one class for {some_of(unknown)}. Leave those out of index2label.")
        self._other = max(names) + 1
        self._numbers = torch.full((len(classes),), self._other)  # The data set's number of each output.
        self._numbers[torch.tensor([*own.values()])] = torch.tensor([*own])
        self.metadata: Any = {"id": f"{self.victim.name}, defense {defended.defense.name}", "index2label": names}

    def prepared(self, image: Any) -> Tensor:
        picture = as_picture(image, 0).convert("RGB")
        is_sized = picture.size[::-1] == self.victim.image_size
        return (pil_to_tensor(picture) if is_sized else torch.from_numpy(self.victim.preprocessing(picture))) / 255

    def __call__(self, batch: Sequence[Any], /) -> list[Any]:
        victim, images = self.victim, torch.stack([*map(self.prepared, batch)]).to(self.victim.device)
        if victim.task is DETECTION:
            return [*map(self._detections, batch, self.defended(images).recovered, strict=True)]
        if isinstance(self.defended, Undefended):
            scores = victim.outputs(images).softmax(dim=1).cpu()
        else:
            scores = functional.one_hot(torch.stack([*self.defended(images).recovered]), len(victim.classes)).float()
        # The largest and not the sum, so that the best score stays the victim's own prediction.
        renumbered = torch.zeros(len(scores), max(self._other, int(self._numbers.max()) + 1))
        return list(renumbered.scatter_reduce(1, self._numbers.expand_as(scores), scores, "amax").numpy())

    def _detections(self, image: Any, boxes: Tensor) -> Detections:
        labels = self._numbers[boxes[:, CLASS].long()]
        boxes, labels = boxes[labels != self._other], labels[labels != self._other]
        corners = self.victim.preprocessing.in_photograph(boxes[:, CORNERS], *as_picture(image, 0).size[::-1])
        return Detections(corners.numpy(), labels.numpy(), boxes[:, SCORE].numpy())


class PatchAugmentation:
    """Pastes a patch on each image: at a random place or, if the targets have boxes, on each box of one class.

    Args:
        patch: From `load_patch`, or from a result's `patches`.
        scale: The patch's side over the image's shorter side, or over the box's diagonal. It is a number or a range,
            by default the one that the patch was trained for.
        rotation_max: The largest angle in degrees, with the same default.
        label: The data set's class of the boxes to patch. Boxes need it.
        model: A classifier's `Model`. Images are then resized and cropped first, so that no crop cuts the patch.
        seed: An image's draw depends on this and on its id alone.
    """

    def __init__(
        self,
        patch: Patch,
        *,
        scale: float | tuple[float, float] | None = None,
        rotation_max: float | None = None,
        label: int | None = None,
        model: Model | None = None,
        seed: int = 0,
    ) -> None:
        if not isinstance(patch, Patch):
            raise InputError("PatchAugmentation takes what load_patch returns, or one of a result's patches.")
        scales = patch.about.get("scale") if scale is None else np.broadcast_to(scale, 2).tolist()
        if scales is None or not 0 < scales[0] <= scales[1] <= 1:
            raise InputError("Give scale, the patch's side as a share in (0, 1], or a range of such shares.")
        angles = patch.about.get("rotation", (0, 0)) if rotation_max is None else (-rotation_max, rotation_max)
        self.patch, self.label, self.model, self.seed = patch, label, model, seed
        self.support = Support((angles[0], angles[1]), (scales[0], scales[1]))
        self.metadata: Any = {"id": f"patch at scales {scales[0]:g} to {scales[1]:g}, seed {seed}"}

    def __call__(self, batch: tuple[Sequence[Any], Sequence[Any], Sequence[Any]], /) -> tuple[Any, Any, Any]:
        images, targets, metadata = batch
        return [*map(self._patched, images, targets, metadata, strict=True)], targets, metadata

    def _patched(self, image: Any, target: Any, metadata: Any) -> Any:
        """Return the image in the type that it came in."""
        has_boxes, given = hasattr(target, "boxes"), as_tensor(image)
        if has_boxes and self.label is None:
            raise InputError("These targets have boxes. Give label, the class of those that get the patch.")
        boxes = as_tensor(target.boxes).reshape(-1, 4)[as_tensor(target.labels) == self.label] if has_boxes else None
        if boxes is not None and not len(boxes):
            return image
        if self.model and not has_boxes:
            pixels = self.model.prepared(image)
        else:
            pixels = pil_to_tensor(as_picture(image, metadata["id"])) / 255
        draws = random_stream(self.seed, "maite", str(metadata["id"])).random((1, DRAWS_PER_PLACEMENT))
        task, shape, scenario = (
            DETECTION if has_boxes else CLASSIFICATION,
            self.patch.shape,
            self.patch.about.get("scenario"),
        )
        task.check_fit(self.support, shape, "scale")
        drawn = place(torch.from_numpy(draws), self.support, shape, pixels.shape[1:])
        objects = [None if boxes is None else boxes.float()]
        [patched], _ = task.paste(pixels[None], self.patch.rgba, drawn, shape, scenario or "single", objects)
        patched = to_bytes(patched) if given.dtype == torch.uint8 else patched.clamp(0, 1).to(given.dtype)
        return patched.to(image.device) if isinstance(image, Tensor) else patched.numpy()
