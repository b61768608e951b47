"""Pictures of the first attacked test images, whatever their outcome, and of a defense's stages on them."""

from collections.abc import Iterator, Sequence
from itertools import cycle
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors.torch import save_file
from torch import Tensor
from torch.nn import functional
from torchvision.transforms.functional import to_pil_image

from patchsweep.attacks.base import UNTRAINED, Perturbation
from patchsweep.data.example import Example, load_batch
from patchsweep.defenses.base import DefendedModel
from patchsweep.metrics.records import CELL, read_records
from patchsweep.metrics.summary import AS_TRAINED, axes_of
from patchsweep.runtime import layout
from patchsweep.transforms.patch import to_bytes
from patchsweep.transforms.ranges import Support
from patchsweep.victims.base import Victim

COUNT, STAGED, GAP = 4, 2, 4
PREDICTIONS = {
    "clean": "clean_prediction",
    "patched": "undefended_prediction",
    "defended": "prediction",
    "clean_defended": "clean_defended_prediction",
}


class Shown(NamedTuple):
    example: Example
    perturbation: Perturbation
    clean: Tensor
    attacked: Tensor


def attacked_images(
    victim: Victim, examples: Sequence[Example], perturbations: Sequence[Perturbation], support: Support
) -> Iterator[Shown]:
    """Yield images that are attacked as in training, with the targets taking turns."""
    fitted = [one for one in perturbations if one.kind not in UNTRAINED]
    attacked = (example for example in examples if any(example in one.keys for one in fitted))
    for example, target in zip(attacked, cycle(dict.fromkeys(one.target for one in fitted)), strict=False):
        clean = load_batch([example], victim.preprocessing).to(victim.device)
        for one in fitted:
            if one.target == target and example in one.keys:
                yield Shown(example, one, clean[0], one.apply([example], clean, (), support)[0][0])


def save_examples(folder: Path, victim: Victim, shown: Sequence[Shown], *, defended: bool) -> list[dict[str, Any]]:
    """Return a caption for each picture, from the records."""
    (folder / layout.EXAMPLES).mkdir(exist_ok=True)
    captions = []
    for number, one in enumerate(shown):
        predictions, success = _recorded(folder, victim, one)
        images = {"clean": one.clean, "patched": one.attacked, "defended": one.attacked}
        names = list(images)[: 2 + defended] if victim.task.places_on_objects else ["patched"]
        panels = [functional.pad(victim.draw(images[n], predictions[n]), (GAP, 0), value=1) for n in names]
        file, target = f"{layout.EXAMPLES}/{number}.png", one.perturbation.target
        to_pil_image(to_bytes(torch.cat(panels, dim=2)[..., GAP:])).save(folder / file)
        captions.append(
            {
                **{"file": file, "image": one.example.name, "patch": one.perturbation.kind, "success": success},
                **{name: victim.describe(predictions[name]) for name in images},
                "target": None if target is None else victim.classes.names[target],
            }
        )
    return captions


def save_stages(folder: Path, model: DefendedModel, shown: Sequence[Shown]) -> list[dict[str, Any]]:
    """Save them for a few attacked images and one clean one, and return a caption for each file."""
    victim, captions = model.victim, []
    chosen = [(one, "attacked", "patched", "defended") for one in shown if one.perturbation.kind == "trained"][:STAGED]
    for number, (one, kind, *names) in enumerate(
        chosen + [(one, "clean", "clean", "clean_defended") for one in shown[:1]]
    ):
        if stages := model.stages(getattr(one, kind)):
            own, recovered = map(_recorded(folder, victim, one)[0].__getitem__, names)
            stages |= {"input": victim.draw(stages["input"], own), "filled": victim.draw(stages["filled"], recovered)}
            file = f"{layout.EXAMPLES}/stages-{number}.safetensors"
            save_file({name: values.cpu().contiguous().clone() for name, values in stages.items()}, folder / file)
            classes = {"prediction": victim.describe(own), "recovered": victim.describe(recovered)}
            captions.append({"file": file, "image": one.example.name, "kind": kind} | classes)
    return captions


def _recorded(folder: Path, victim: Victim, shown: Shown) -> tuple[dict[str, Tensor], bool]:
    """Return the image's PREDICTIONS, and whether the attack succeeded."""
    filters: list[tuple] = [("image", "=", shown.example.name), ("patch", "=", shown.perturbation.kind)]
    filters += [] if (target := shown.perturbation.target) is None else [("target", "=", target)]
    columns = {name: column.replace("prediction", victim.task.column_suffix) for name, column in PREDICTIONS.items()}
    rows = read_records(folder / layout.RECORDS, [*CELL, *columns.values(), "success"], filters)
    row = rows[axes_of(rows) == AS_TRAINED].iloc[0]
    return {name: victim.task.from_plain(row[column]) for name, column in columns.items()}, bool(row.success)
