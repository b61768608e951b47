"""Pictures of patched images, replayed from the records."""

from collections.abc import Sequence
from itertools import cycle
from pathlib import Path
from typing import Any

import torch
from torchvision.transforms.functional import to_pil_image

from patchsweep.attacks.base import Candidate
from patchsweep.data.example import Example, load_batch
from patchsweep.evaluation.records import CELL, read_records
from patchsweep.evaluation.summary import AS_TRAINED, axes_of
from patchsweep.geometry.patch import to_bytes
from patchsweep.geometry.placement import Placements
from patchsweep.geometry.render import render
from patchsweep.victims.classifier import Classifier

COUNT = 4


def save_examples(
    records: Path, victim: Classifier, examples: Sequence[Example], candidates: Sequence[Candidate]
) -> list[dict[str, Any]]:
    """Draw the first test images, whatever their outcome, and return a caption for each picture."""
    shown = examples[:COUNT]
    columns = ["image", "target", "patch", *CELL, *Placements._fields, "clean_prediction", "prediction", "success"]
    rows = read_records(records, columns, [("image", "in", [example.name for example in shown])])
    rows = rows[axes_of(rows) == AS_TRAINED].set_index(["image", "target", "patch"])
    (records.parent / "examples").mkdir(exist_ok=True)
    captions = []
    targets = cycle(dict.fromkeys(candidate.target for candidate in candidates))
    pairs = [(e, c) for e, target in zip(shown, targets, strict=False) for c in candidates if c.target == target]
    for number, (example, candidate) in enumerate(pairs[:COUNT]):
        row = rows.loc[example.name, candidate.target, candidate.kind]
        placements = Placements(*(torch.tensor([float(row[field])]) for field in Placements._fields))
        patched = render(load_batch([example], victim.preprocessing), candidate.patch.rgba[None], placements)
        file = f"examples/{number}.png"
        to_pil_image(to_bytes(patched[0])).save(records.parent / file)
        captions.append(
            {
                "file": file,
                "image": example.name,
                "patch": candidate.kind,
                "target": victim.classes.names[candidate.target],
                "clean": victim.classes.names[row.clean_prediction],
                "patched": victim.classes.names[row.prediction],
                "success": bool(row.success),
            }
        )
    return captions
