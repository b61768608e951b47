"""Pictures of the first attacked test images, whatever their outcome, and of a defense's stages on them."""

from collections.abc import Iterator, Sequence
from itertools import cycle, islice, takewhile
from pathlib import Path
from typing import Any, NamedTuple

from safetensors.torch import save_file
from torch import Tensor
from torchvision.transforms.functional import to_pil_image

from patchsweep import layout
from patchsweep.data.example import Example, load_batch
from patchsweep.defenses.base import Guard
from patchsweep.evaluation.controls import UNTRAINED
from patchsweep.evaluation.grid import Cell
from patchsweep.evaluation.records import CELL, read_records
from patchsweep.evaluation.summary import AS_TRAINED, axes_of
from patchsweep.evaluation.trials import Subject, Trials
from patchsweep.geometry.patch import to_bytes
from patchsweep.victims.classifier import Classifier

COUNT, STAGED = 4, 2


class Shown(NamedTuple):
    example: Example
    subject: Subject
    clean: Tensor
    attacked: Tensor


def first_attacked(
    victim: Classifier, examples: Sequence[Example], trials: Trials, targets: Sequence[int]
) -> list[Shown]:
    """Placed as in training, with the targets taking turns."""

    def shown() -> Iterator[Shown]:
        for example, target in zip(examples, cycle(targets or [None]), strict=False):
            clean = load_batch([example], victim.preprocessing).to(victim.device)
            for trial in takewhile(lambda trial: trial.cell == Cell(), trials.of([example], clean)):
                for subject in trial.subjects if trial.positions else []:
                    if subject.target == target and subject.patch not in UNTRAINED:
                        yield Shown(example, subject, clean[0], trial.images[0])

    return list(islice(shown(), COUNT))


def save_examples(folder: Path, victim: Classifier, shown: Sequence[Shown]) -> list[dict[str, Any]]:
    """Return a caption for each picture, from the records."""
    (folder / layout.EXAMPLES).mkdir(exist_ok=True)
    names, captions = victim.classes.names, []
    for number, (example, subject, _, attacked) in enumerate(shown):
        filters: list[tuple] = [("image", "=", example.name), ("patch", "=", subject.patch)]
        filters += [] if subject.target is None else [("target", "=", subject.target)]
        outcomes = ["clean_prediction", "undefended_prediction", "prediction", "success"]
        rows = read_records(folder / layout.RECORDS, [*CELL, *outcomes], filters)
        clean, undefended, defended, success = map(int, rows[axes_of(rows) == AS_TRAINED].iloc[0][outcomes])
        file = f"{layout.EXAMPLES}/{number}.png"
        to_pil_image(to_bytes(attacked)).save(folder / file)
        captions.append(
            {
                **{"file": file, "image": example.name, "patch": subject.patch, "success": bool(success)},
                **{"clean": names[clean], "patched": names[undefended], "defended": names[defended]},
                "target": None if subject.target is None else names[subject.target],
            }
        )
    return captions


def save_stages(folder: Path, victim: Classifier, guard: Guard, shown: Sequence[Shown]) -> list[dict[str, Any]]:
    """For a few attacked images and one clean one. Return a caption for each file."""
    chosen = [(one.example, "attacked", one.attacked) for one in shown if one.subject.patch == "trained"][:STAGED]
    captions = []
    for number, (example, kind, image) in enumerate(chosen + [(one.example, "clean", one.clean) for one in shown[:1]]):
        if stages := guard.stages(image):
            file = f"{layout.EXAMPLES}/stages-{number}.safetensors"
            save_file({name: values.cpu().contiguous() for name, values in stages.items()}, folder / file)
            classes = {key: victim.classes.names[int(stages[key])] for key in ("prediction", "recovered")}
            captions.append({"file": file, "image": example.name, "kind": kind} | classes)
    return captions
