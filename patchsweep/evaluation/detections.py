"""The files behind the average precision: the annotated objects, and the victim's boxes down to a low score."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import pandas as pd
import torch
from torch import Tensor
from torchvision.ops import box_iou

from patchsweep.attacks.base import Perturbation
from patchsweep.data.example import Example
from patchsweep.defenses.none import Undefended
from patchsweep.evaluation.evaluator import Evaluator, Trial
from patchsweep.evaluation.scoring import unattacked
from patchsweep.metrics.annotated import IN_INPUT
from patchsweep.runtime import layout
from patchsweep.transforms.boxes import CLASS, CORNERS, FIELDS, non_max_suppression
from patchsweep.transforms.threat import ThreatModel
from patchsweep.victims.object_detector import MOST_BOXES

SAME_BOX = 0.99


def write_detections(
    folder: Path, evaluator: Evaluator, perturbations: Sequence[Perturbation], threat: ThreatModel
) -> None:
    """Write both files, in each photograph's own pixels. Patches are placed as in training."""
    model, examples = evaluator.model, evaluator.examples
    victim: Any = model.victim
    ranking = model.defense.wrap(victim.for_ranking(), model.state).at(model.value)
    trials = [Trial(one, {(): threat.support}, False) for one in (unattacked(examples), *perturbations)]
    found = _boxes(replace(evaluator, model=ranking), trials)
    if not isinstance(model, Undefended):
        deployed = _boxes(evaluator, trials)
        found = (
            [_joined(*pair, victim.thresholds.nms_iou) for pair in zip(*pairs, strict=True)]
            for pairs in zip(found, deployed, strict=True)
        )
    tables, clean = [], None
    for trial, boxes in zip(trials, found, strict=True):
        clean = clean or boxes
        # An image with nothing to patch stays in the set as it is.
        boxes = [own if one is None else one for one, own in zip(boxes, clean, strict=True)]
        about = {"patch": trial.perturbation.kind, "target": trial.perturbation.target}
        tables.append(_table(victim, examples, boxes).assign(**about))
    pd.concat(tables).astype({"target": "Int32"}).to_parquet(folder / layout.DETECTIONS, index=False)
    _annotations(victim, examples).to_parquet(folder / layout.ANNOTATIONS, index=False)


def _boxes(evaluator: Evaluator, trials: Sequence[Trial]) -> Iterator[list[Any]]:
    task = evaluator.model.victim.task
    for request in evaluator.run(trials).values():
        rows = request.read()
        values = rows["by_value"].to_pylist() if "by_value" in rows.column_names else [None] * len(rows)
        yield [one and task.from_plain(one[0]) for one in values]


def _joined(ranked: Tensor | None, deployed: Tensor, nms_iou: float) -> Tensor | None:
    """Add what a defense recovers at the victim's own threshold, since at a low one a faint box can stop it."""
    if ranked is None:
        return None
    is_same = (box_iou(deployed[:, CORNERS], ranked[:, CORNERS]) > SAME_BOX) & (
        deployed[:, [CLASS]] == ranked[:, CLASS]
    )
    if not len(lacking := deployed[~is_same.any(dim=1)]):
        return ranked
    return non_max_suppression(torch.cat([ranked, lacking]), nms_iou)[:MOST_BOXES]


def _table(victim: Any, examples: Sequence[Example], boxes: Sequence[Tensor]) -> pd.DataFrame:
    rows = torch.cat(list(boxes))
    pairs = zip(examples, boxes, strict=True)
    rows[:, CORNERS] = torch.cat([victim.preprocessing.in_photograph(own[:, CORNERS], *e.size) for e, own in pairs])
    table = pd.DataFrame(rows.numpy(), columns=list(FIELDS)).astype({"class": "int32"})
    table.insert(0, "image", [e.name for e, own in zip(examples, boxes, strict=True) for _ in range(len(own))])
    return table.assign(class_name=[victim.classes.names[index] for index in table["class"]])


def _annotations(victim: Any, examples: Sequence[Example]) -> pd.DataFrame:
    rows = [
        (e.name, *box, victim.classes.names[box.label], *victim.preprocessing.in_input(corners, *e.size).tolist())
        for e in examples
        for box in e.objects or ()
        for corners in [torch.tensor(box[:4])]
    ]
    return pd.DataFrame(rows, columns=["image", *FIELDS[CORNERS], "class", "ignored", "class_name", *IN_INPUT])
