"""Pictures of the first attacked test images, whatever their outcome, and of a defense's stages on them."""

from collections.abc import Iterator, Sequence
from itertools import compress, cycle, takewhile
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors.torch import save_file
from torch import Tensor
from torchvision.transforms.functional import to_pil_image

from patchsweep import layout
from patchsweep.data.example import Example, load_batch
from patchsweep.defenses.base import Guard
from patchsweep.evaluation.controls import UNTRAINED
from patchsweep.evaluation.grid import Cell
from patchsweep.evaluation.pictures import side_by_side, with_answer
from patchsweep.evaluation.records import CELL, read_records
from patchsweep.evaluation.summary import AS_TRAINED, axes_of
from patchsweep.evaluation.trials import Subject, Trials
from patchsweep.geometry.boxes import as_boxes
from patchsweep.geometry.patch import to_bytes
from patchsweep.victims.base import Victim

COUNT, STAGED = 4, 2


class Shown(NamedTuple):
    example: Example
    subject: Subject
    clean: Tensor
    attacked: Tensor


def attacked_images(
    victim: Victim, examples: Sequence[Example], trials: Trials, targets: Sequence[int]
) -> Iterator[Shown]:
    """Placed as in training, with the targets taking turns."""
    covered = compress(examples, trials.covers(examples))
    for example, target in zip(covered, cycle(targets or [None]), strict=False):
        clean = load_batch([example], victim.preprocessing).to(victim.device)
        for trial in takewhile(lambda trial: trial.cell == Cell(), trials.of([example], clean)):
            for subject in trial.subjects if trial.positions else []:
                if subject.target == target and subject.patch not in UNTRAINED:
                    yield Shown(example, subject, clean[0], trial.images[0])


def save_examples(folder: Path, victim: Victim, shown: Sequence[Shown], *, defended: bool) -> list[dict[str, Any]]:
    """Return a caption for each picture, from the records."""
    (folder / layout.EXAMPLES).mkdir(exist_ok=True)
    captions = []
    for number, (example, subject, clean, attacked) in enumerate(shown):
        answers, success = _recorded(folder, victim, example, subject)
        panels = [with_answer(victim, *pair) for pair in zip((clean, attacked, attacked), answers, strict=True)]
        picture = side_by_side(panels[: 3 if defended else 2]) if victim.finds_boxes else attacked
        file = f"{layout.EXAMPLES}/{number}.png"
        to_pil_image(to_bytes(picture)).save(folder / file)
        captions.append(
            {
                **{"file": file, "image": example.name, "patch": subject.patch, "success": success},
                **dict(zip(("clean", "patched", "defended"), map(victim.describe, answers), strict=True)),
                "target": None if subject.target is None else victim.classes.names[subject.target],
            }
        )
    return captions


def _recorded(folder: Path, victim: Victim, example: Example, subject: Subject) -> tuple[list[Tensor], bool]:
    """The clean, the undefended and the defended answer, and the attack's success."""
    filters: list[tuple] = [("image", "=", example.name), ("patch", "=", subject.patch)]
    filters += [] if subject.target is None else [("target", "=", subject.target)]
    columns = [whose + ("boxes" if victim.finds_boxes else "prediction") for whose in ("clean_", "undefended_", "")]
    rows = read_records(folder / layout.RECORDS, [*CELL, *columns, "success"], filters)
    *answers, success = rows[axes_of(rows) == AS_TRAINED].iloc[0][[*columns, "success"]]
    if victim.finds_boxes:
        return [as_boxes([[*box.values()] for box in answer]) for answer in answers], bool(success)
    return [torch.tensor(int(answer)) for answer in answers], bool(success)


def save_stages(folder: Path, victim: Victim, guard: Guard, shown: Sequence[Shown]) -> list[dict[str, Any]]:
    """For a few attacked images and one clean one. Return a caption for each file."""
    chosen = [(one.example, "attacked", one.attacked) for one in shown if one.subject.patch == "trained"][:STAGED]
    captions = []
    for number, (example, kind, image) in enumerate(chosen + [(one.example, "clean", one.clean) for one in shown[:1]]):
        if stages := guard.stages(image):
            file = f"{layout.EXAMPLES}/stages-{number}.safetensors"
            stages["input"] = with_answer(victim, stages["input"], stages["prediction"])
            stages["filled"] = with_answer(victim, stages["filled"], stages["recovered"])
            save_file({name: values.cpu().contiguous().clone() for name, values in stages.items()}, folder / file)
            classes = {key: victim.describe(stages[key]) for key in ("prediction", "recovered")}
            captions.append({"file": file, "image": example.name, "kind": kind} | classes)
    return captions
