"""One job of a sweep as it lies on disk: its settings, its state and its tables."""

from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import pandas as pd

from patchsweep.metrics.summary import (
    AS_TRAINED,
    TRADEOFF_COLUMNS,
    effort_metrics,
    has_threshold_curve,
    summarise,
    tradeoff_curve,
)
from patchsweep.report.text import UNDEFINED, with_interval
from patchsweep.runtime import layout
from patchsweep.runtime.files import read_json
from patchsweep.runtime.privacy import public_name
from patchsweep.tasks import TASKS
from patchsweep.tasks.base import Task
from patchsweep.transforms.axes import AXES

ADDED_SINCE_FORMAT_1: dict[str, Any] = {"defense": None, "stages": [], "tuning": None, "efforts": []}


@dataclass(frozen=True, eq=False)
class Job:
    name: str
    sweep_id: str
    planned: dict[str, Any]
    state: str
    error: str = ""
    folder: Path = Path()
    public_values: dict[str, str] = field(default_factory=dict)  # What stands for each swept path.

    @property
    def finished(self) -> bool:
        return self.state == "finished"

    @property
    def settings(self) -> dict[str, Any]:
        return self.planned["settings"]

    @cached_property
    def description(self) -> dict[str, Any]:
        return ADDED_SINCE_FORMAT_1 | read_json(self.folder / layout.DESCRIPTION)

    @property
    def victim(self) -> str:
        return public_name(self.description["victim"])

    @property
    def attack(self) -> str:
        """The attack that ran, which for a victim without a gradient is not the one in the settings."""
        return ((self.finished and self.description.get("attack")) or self.settings["attack"])["name"]

    @property
    def strongest(self) -> str:
        """The kind of patch by which the job is judged."""
        return "worst" if (self.pooled.patch == "worst").any() else "trained"

    @property
    def is_aware(self) -> bool:
        return bool((self.pooled.patch == "aware").any())

    @property
    def is_annotated(self) -> bool:
        return bool((self.pooled.metric == "clean_ap50").any())

    def is_lower_bound(self, patch: str | None = None) -> bool:
        """Say whether an attack behind these rows, by default the strongest ones, had not converged."""
        kind = patch or self.strongest
        kinds = ("trained", "aware") if kind == "worst" else (kind,)
        return any(one["converged"] is False for one in self.description["efforts"] if one["patch"] in kinds)

    def rates(self, metric: str = "success_rate", patch: str | None = None, cells: str = AS_TRAINED) -> pd.DataFrame:
        """Return a metric, pooled over targets, in the cells that fix the axes named by `cells`."""
        rows = self.pooled
        return rows[(rows.cells == cells) & (rows.patch == (patch or self.strongest)) & (rows.metric == metric)]

    def figure(self, metric: str = "success_rate", patch: str | None = None, cells: str = AS_TRAINED) -> str:
        """Format a rate with its interval, as a bound if the attack had not converged."""
        sign = ("≤ " if metric in ("robust_accuracy", "recall") else "≥ ") * self.is_lower_bound(patch)
        return text if (text := with_interval(self.rates(metric, patch, cells))) == UNDEFINED else sign + text

    @property
    def attacked_defense(self) -> str | None:
        """The defense that the attack knows. attack=adaptive evades Saliuitl, whichever defense the job has."""
        return "saliuitl" if self.settings["attack"]["name"] == "adaptive" else None

    @property
    def test_base(self) -> dict[str, Any]:
        """The ranges of the axes that some cell of the test grid leaves free."""
        test, trained = (
            self.settings["test"],
            self.settings["transform"] | {"location": self.settings["location"]["name"]},
        )
        fixed = [axis.name for axis in AXES if test.get(axis.name) not in (None, [])]
        free = [key for key in test["base"] if any(not key.startswith(axis) for axis in fixed)]
        free = [key for key in free if not (test["joint"] and key.startswith(tuple(fixed)))]
        return {key: trained[key] if test["base"][key] is None else test["base"][key] for key in free}

    @property
    def is_defended(self) -> bool:
        return self.description["defense"] is not None

    @property
    def plans_defense(self) -> bool:
        return self.is_defended if self.finished else self.settings["defense"]["name"] != "none"

    @property
    def task(self) -> Task:
        # Formats 3 to 5 say only whether the victim finds boxes, and the earlier ones know only classifiers.
        return TASKS[
            self.description.get("task") or ("detection" if self.description.get("finds_boxes") else "classification")
        ]

    @cached_property
    def _tables(self) -> tuple[pd.DataFrame, pd.DataFrame]:
        values = self._dial["values"] if self._dial else ()
        records = self.folder / layout.RECORDS
        efforts = [effort_metrics(self.description["efforts"])] if self.description["efforts"] else []
        return summarise(records, defended=self.is_defended, values=values, others=self.task.metrics(records) + efforts)

    @property
    def _dial(self) -> dict[str, Any] | None:
        return (self.description["defense"] or {}).get("dial")

    @property
    def operating_point(self) -> str:
        """The hyperparameter's value that the job ran with, and any size of patch that it assumed."""
        dial, bound = self.description["tuning"] or self._dial, self.description["defense"].get("patch_bound")
        point = f"{dial['key']}={dial['value']:g}" + (f", for {bound} px" if bound else "") if dial else ""
        # Too few clean photographs cannot back a low rate of false alarms.
        if attained := self.description["defense"].get("attained_false_alarm_rate"):
            return f"false_alarm_rate={attained:.2g}"
        return point

    @property
    def summary(self) -> pd.DataFrame:
        return self._tables[0]

    @property
    def pooled(self) -> pd.DataFrame:
        return self._tables[1]

    @cached_property
    def history(self) -> pd.DataFrame | None:
        path = self.folder / layout.HISTORY
        return pd.read_parquet(path) if path.exists() else None

    @cached_property
    def epochs(self) -> pd.DataFrame | None:
        path = self.folder / layout.EPOCHS
        return pd.read_parquet(path) if path.exists() else None

    @cached_property
    def tradeoff(self) -> pd.DataFrame:
        """The trade-off curve, which is empty for a defense with neither a hyperparameter nor a threshold."""
        records = self.folder / layout.RECORDS
        if dial := self._dial:
            return tradeoff_curve(records, dial["value"], dial["values"]).assign(dial=dial["key"])
        chosen = self.description["defense"].get("threshold")
        if chosen is not None and has_threshold_curve(records):
            return tradeoff_curve(records, chosen).assign(dial="score")
        return pd.DataFrame(columns=TRADEOFF_COLUMNS)

    @cached_property
    def costs(self) -> pd.DataFrame:
        path = self.folder / layout.COSTS
        return pd.read_parquet(path) if path.exists() else pd.DataFrame()

    @property
    def is_translucent(self) -> bool:
        return self.history is not None and "gamma" in self.history

    @property
    def obtrusiveness(self) -> float:
        """The mean over the job's patches, or NaN where it is not recorded."""
        return self.summary.query("metric == 'obtrusiveness' and patch == 'trained'").value.mean()

    def has(self, key: str) -> bool:
        group, *inner = key.split(".")
        return not inner or group not in self.settings or inner[0] in self.settings[group]

    def value(self, key: str) -> str:
        """Return the key's value for a label, where a path goes by its last part."""
        if key == "attack" and self.attack != self.settings["attack"]["name"]:
            return f"{self.attack} for {self.typed(key)}"
        return self.public_values.get(key) or self.typed(key)

    def typed(self, key: str) -> str:
        """Return the key's value as it was typed, or else as it was composed."""
        if (typed := (self.planned["choices"] | self.planned["overrides"]).get(key)) is not None:
            return typed
        node: Any = self.settings
        for part in key.split("."):
            node = node.get(part) if isinstance(node, dict) else None
        return "" if node is None else str(node)
