"""Judging 8-bit patches, in float32, on images that no fit has seen."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from torch import Tensor

from patchsweep.data.example import Example, batches
from patchsweep.defenses.base import NOT_RUN, Guard, Verdict
from patchsweep.evaluation.grid import Cell
from patchsweep.evaluation.records import CELL, SCHEMA, stored_boxes
from patchsweep.evaluation.trials import Subject, Trial, Trials
from patchsweep.geometry.boxes import kept
from patchsweep.hashing import pixels_digest
from patchsweep.progress import progress_bar
from patchsweep.victims.base import Victim

# The records' columns for each field of a Verdict.
OF_CLEAN = {
    "prediction": "clean_prediction",
    "recovered": "clean_defended_prediction",
    "score": "clean_score",
    "flagged": "clean_flagged",
    "if_flagged": "clean_recovered_prediction",
    "by_dial": "clean_by_dial",
}
OF_ATTACKED = {
    "prediction": "undefended_prediction",
    "recovered": "prediction",
    "score": "score",
    "flagged": "flagged",
    "if_flagged": "recovered_prediction",
    "passes": "recovery_passes",
    "by_dial": "by_dial",
}


@dataclass(frozen=True)
class Evaluator:
    victim: Victim
    guard: Guard
    batch_size: int
    device: str = "cpu"
    show_progress: bool = False

    def records(self, examples: Sequence[Example], trials: Trials) -> Iterator[pa.Table]:
        """The records of one batch of images at a time."""
        self.victim.to(self.device)
        covered = dict(zip(examples, trials.covers(examples), strict=True))
        with progress_bar("Testing", sum(covered.values()) * len(trials), "image", show=self.show_progress) as bar:
            # Recovery is costly, and an image that nothing attacks is on no trade-off curve.
            for is_covered in (True, False):
                part = [example for example in examples if covered[example] == is_covered]
                for batch, loaded in batches(part, self.victim.preprocessing, self.batch_size):
                    images, tables = loaded.to(self.device), []
                    verdict = self.guard.judge(images, recover_all=is_covered)
                    answers = list(verdict.prediction)
                    clean = self._columns(verdict, OF_CLEAN, answers) | {
                        "image": [example.name for example in batch],
                        "source": [example.photograph for example in batch],
                        "label": pa.array([example.label for example in batch], pa.int32()),
                    }
                    if (certified := self.guard.certify(images)) is not None:
                        clean["certified"] = certified.tolist()
                    for trial in trials.of(batch, images):
                        columns = clean | self._outcome(trial, answers)
                        tables += [self._scored(columns, subject) for subject in trial.subjects]
                        bar.update(len(batch) * is_covered)
                    yield pa.concat_tables(tables)

    def _outcome(self, trial: Trial, clean: Sequence[Tensor]) -> dict[str, Any]:
        """Columns for the whole batch, which are empty for an image that was not attacked."""
        cell: dict[str, Any] = {name: [value] * len(clean) for name, value in zip(CELL, trial.cell, strict=True)}
        if not trial.positions:
            return cell | {"prediction": pa.nulls(len(clean), pa.int32())}
        # Only the rows that the trade-off curve is drawn from are recovered unflagged.
        has_curve = trial.cell == Cell() and any(subject.patch == "trained" for subject in trial.subjects)
        verdict = self.guard.judge(trial.images, recover_all=has_curve)
        columns = self._columns(verdict, OF_ATTACKED, [clean[position] for position in trial.positions])
        if has_curve:
            # In threads, since a GPU judges an image sooner than one core hashes it.
            with ThreadPoolExecutor(torch.get_num_threads()) as pool:
                columns["attacked_digest"] = pa.array([one[:16] for one in pool.map(pixels_digest, trial.images.cpu())])
        if trial.placements:
            columns |= {name: pa.array(values.cpu().numpy()) for name, values in trial.placements._asdict().items()}
        if trial.hosts:
            pairs = zip(trial.hosts, verdict.recovered, strict=True)
            columns["hidden"] = pa.array([not kept(hosts, boxes).all() for hosts, boxes in pairs])
        rows = pc.index_in(np.arange(len(clean)), pa.array(trial.positions))
        return cell | {name: values.take(rows) for name, values in columns.items()}

    def _columns(self, verdict: Verdict, names: dict[str, str], clean: Sequence[Tensor]) -> dict[str, Any]:
        columns = {}
        for field, name in names.items():
            if (values := getattr(verdict, field)) is None:
                continue
            if field == "by_dial":
                tallies = [list(map(self.victim.tally, answers, clean)) for answers in values]
                columns[name] = pa.array(np.transpose(tallies).tolist(), SCHEMA.field(name).type)
                continue
            if name.endswith("prediction") and self.victim.finds_boxes:
                boxes = [None if one.ndim == 0 else one for one in values]
                columns[name.replace("prediction", "boxes")] = stored_boxes(boxes)
                pairs = zip(boxes, clean, strict=True)
                values = [NOT_RUN if one is None else self.victim.tally(one, own) for one, own in pairs]
            values = np.asarray(values)
            columns[name] = pa.array(values, SCHEMA.field(name).type, mask=values == NOT_RUN)
        return columns

    def _scored(self, columns: dict[str, Any], subject: Subject) -> pa.Table:
        clean, prediction = columns["clean_prediction"], columns["prediction"]
        if self.victim.finds_boxes:
            eligible, fooled = pc.and_(pc.greater(clean, 0), prediction.is_valid()), pc.not_equal(prediction, clean)
        elif subject.target is None:
            eligible = pc.and_(pc.equal(clean, columns["label"]).fill_null(True), prediction.is_valid())
            fooled = pc.not_equal(prediction, clean)
        else:
            eligible, fooled = pc.not_equal(clean, subject.target), pc.equal(prediction, subject.target)
        columns = columns | {name: [value] * len(clean) for name, value in subject._asdict().items()}
        columns |= {"eligible": eligible, "success": pc.and_kleene(eligible, fooled)}
        return pa.table({field.name: pa.nulls(len(clean), field.type) for field in SCHEMA} | columns, schema=SCHEMA)
