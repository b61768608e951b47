"""Judging 8-bit patches, in float32, on images that no fit has seen."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from patchsweep.data.example import Example, batches
from patchsweep.defenses.base import NOT_RUN, Guard, Verdict
from patchsweep.evaluation.grid import Cell
from patchsweep.evaluation.records import CELL, SCHEMA
from patchsweep.evaluation.trials import Subject, Trial, Trials
from patchsweep.progress import progress_bar
from patchsweep.victims.classifier import Classifier

# The records' columns for each field of a Verdict.
OF_CLEAN = {
    "prediction": "clean_prediction",
    "recovered": "clean_defended_prediction",
    "score": "clean_score",
    "flagged": "clean_flagged",
    "if_flagged": "clean_recovered_prediction",
}
OF_ATTACKED = {
    "prediction": "undefended_prediction",
    "recovered": "prediction",
    "score": "score",
    "flagged": "flagged",
    "if_flagged": "recovered_prediction",
    "passes": "recovery_passes",
}


@dataclass(frozen=True)
class Evaluator:
    victim: Classifier
    guard: Guard
    batch_size: int
    device: str = "cpu"
    show_progress: bool = False

    def records(self, examples: Sequence[Example], trials: Trials) -> Iterator[pa.Table]:
        """The records of one batch of images at a time."""
        self.victim.to(self.device)
        with progress_bar("Testing", len(examples) * len(trials), "image", show=self.show_progress) as bar:
            for batch, loaded in batches(examples, self.victim.preprocessing, self.batch_size):
                images, tables = loaded.to(self.device), []
                clean = _columns(self.guard.judge(images, recover_all=True), OF_CLEAN) | {
                    "image": [example.name for example in batch],
                    "source": [example.source for example in batch],
                    "label": pa.array([example.label for example in batch], pa.int32()),
                }
                for trial in trials.of(batch, images):
                    columns = clean | self._outcome(trial, len(batch))
                    tables += [_scored(columns, subject) for subject in trial.subjects]
                    bar.update(len(batch))
                yield pa.concat_tables(tables)

    def _outcome(self, trial: Trial, count: int) -> dict[str, Any]:
        """Columns for the whole batch, which are empty for an image that was not attacked."""
        columns: dict[str, Any] = {name: [value] * count for name, value in zip(CELL, trial.cell, strict=True)}
        if trial.placements:
            columns |= {name: values.numpy() for name, values in trial.placements._asdict().items()}
        if not trial.positions:
            return columns | {"prediction": pa.nulls(count, pa.int32())}
        # Recovery is costly, so only the rows that the trade-off curve is drawn from get it unflagged.
        has_curve = trial.cell == Cell() and any(subject.patch == "trained" for subject in trial.subjects)
        rows = pc.index_in(np.arange(count), pa.array(trial.positions))
        verdict = _columns(self.guard.judge(trial.images, recover_all=has_curve), OF_ATTACKED)
        return columns | {name: values.take(rows) for name, values in verdict.items()}


def _columns(verdict: Verdict, names: dict[str, str]) -> dict[str, Any]:
    given = {name: values.numpy() for field, name in names.items() if (values := getattr(verdict, field)) is not None}
    return {name: pa.array(values, SCHEMA.field(name).type, mask=values == NOT_RUN) for name, values in given.items()}


def _scored(columns: dict[str, Any], subject: Subject) -> pa.Table:
    clean, prediction = columns["clean_prediction"], columns["prediction"]
    if subject.target is None:
        eligible = pc.and_(pc.equal(clean, columns["label"]).fill_null(True), prediction.is_valid())
        fooled = pc.not_equal(prediction, clean)
    else:
        eligible, fooled = pc.not_equal(clean, subject.target), pc.equal(prediction, subject.target)
    columns = columns | {name: [value] * len(clean) for name, value in subject._asdict().items()}
    columns |= {"eligible": eligible, "success": pc.and_kleene(eligible, fooled)}
    return pa.table({field.name: pa.nulls(len(clean), field.type) for field in SCHEMA} | columns, schema=SCHEMA)
