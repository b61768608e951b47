"""Choosing a defense's hyperparameter on attacked validation images, by one rule for all."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa

from patchsweep.attacks.base import Perturbation
from patchsweep.data.example import Example
from patchsweep.defenses.none import Undefended
from patchsweep.evaluation.evaluator import Evaluator
from patchsweep.evaluation.scoring import records
from patchsweep.metrics.recovery import is_effective
from patchsweep.transforms.axes import Cell
from patchsweep.transforms.ranges import Support
from patchsweep.transforms.threat import ThreatModel

FEW_ATTACKS = 10


@dataclass(frozen=True)
class Tuned:
    """How many of the `effective` attacks each of `values` recovered, and how many of their clean originals it lost."""

    key: str
    values: Sequence[float]
    recovered: list[int]
    lost: list[int]
    effective: int

    @property
    def value(self) -> float:
        """The one with the largest recovery rate minus lost prediction rate. A tie goes to the earliest."""
        return self.values[int(np.argmax(np.subtract(self.recovered, self.lost)))]

    def describe(self) -> dict[str, Any]:
        summary = f"Tuning chose defense.{self.key}={self.value:g}, on {self.effective} effective validation attacks."
        if not self.effective:
            summary = f"No validation attack was effective, so defense.{self.key} has its first value, {self.value:g}."
        return vars(self) | {"value": self.value, "summary": summary}

    def warnings(self) -> list[str]:
        if self.effective >= FEW_ATTACKS:
            return []
        return [
            f"The defense was tuned on only {self.effective} effective attacks, so it may not be at its best. "
            "Raise tuning.images or data.validation_fraction."
        ]


def tune(
    evaluator: Evaluator, undefended: Undefended, perturbations: Sequence[Perturbation], threat: ThreatModel
) -> Tuned:
    """Choose the value. The targets take turns on the images, so the cost does not grow with their number."""
    examples, model, cells = evaluator.examples, evaluator.model, dict[Cell, Support]({(): threat.support})
    trained = [one for one in perturbations if one.kind == "trained"][: len(examples)]
    trained = [_only(one, examples[number :: len(trained)]) for number, one in enumerate(trained)]
    plain = pa.concat_tables(records(replace(evaluator, model=undefended), undefended, trained, cells, threat))
    names = set(plain.filter(is_effective(plain.to_pandas()).to_numpy())["image"].to_pylist())
    key, values = str(model.defense.hyperparameter), model.values
    # The defense is costly, and only the attacks that fool the victim enter the rule.
    if not (effective := [example for example in examples if example.name in names]):
        return Tuned(key, values, [0] * len(values), [0] * len(values), 0)
    rows = pa.concat_tables(records(replace(evaluator, examples=effective), undefended, trained, cells, threat))
    rows = rows.filter(rows["eligible"])
    clean = rows["clean_prediction"].to_numpy()[:, None]
    recovered, kept = ((rows[name].to_pylist() == clean).sum(axis=0) for name in ("by_dial", "clean_by_dial"))
    return Tuned(key, values, recovered.tolist(), (len(rows) - kept).tolist(), len(rows))


def _only(perturbation: Perturbation, examples: Sequence[Example]) -> Perturbation:
    keys = {example: perturbation.keys[example] for example in examples if example in perturbation.keys}
    return replace(perturbation, keys=keys, objects={example: perturbation.objects.get(example) for example in keys})
