"""A patch as a MAITE Augmentation, and a defended model as a MAITE Model. Neither needs the maite package."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from torchvision.transforms.functional import pil_to_tensor

from patchsweep.data.given import as_picture, as_tensor
from patchsweep.defenses.base import DefendedModel
from patchsweep.defenses.none import Undefended
from patchsweep.errors import InputError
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

    A defended classifier gives a label and no scores, so its output is one-hot.
    """

    def __init__(self, defended: DefendedModel) -> None:
        self.defended, self.victim = defended, defended.victim
        name = f"{self.victim.name}, defense {defended.defense.name}"
        self.metadata: Any = {"id": name, "index2label": dict(enumerate(self.victim.classes.names))}

    def prepared(self, image: Any) -> Tensor:
        picture = as_picture(image, 0).convert("RGB")
        is_sized = picture.size[::-1] == self.victim.image_size
        return (pil_to_tensor(picture) if is_sized else torch.from_numpy(self.victim.preprocessing(picture))) / 255

    def __call__(self, batch: Sequence[Any], /) -> list[Any]:
        victim, images = self.victim, torch.stack([*map(self.prepared, batch)]).to(self.victim.device)
        if victim.task is CLASSIFICATION and isinstance(self.defended, Undefended):
            return list(victim.outputs(images).softmax(dim=1).cpu().numpy())
        predictions = self.defended(images).recovered
        if victim.task is CLASSIFICATION:
            return [functional.one_hot(label, len(victim.classes)).float().numpy() for label in predictions]
        return [
            Detections(
                victim.preprocessing.in_photograph(boxes[:, CORNERS], *as_picture(image, 0).size[::-1]).numpy(),
                boxes[:, CLASS].long().numpy(),
                boxes[:, SCORE].numpy(),
            )
            for image, boxes in zip(batch, predictions, strict=True)
        ]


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
