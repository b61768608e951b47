"""The whole typed configuration of a job."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any, Literal, Self

from pydantic import PositiveInt, ValidationInfo, field_validator, model_validator

from patchsweep.attacks.base import Attack
from patchsweep.commands.report import ReportSettings
from patchsweep.data.listing import ClassLookup
from patchsweep.data.source import DataSource
from patchsweep.data.splits import Splits
from patchsweep.defenses.base import Defense
from patchsweep.errors import InputError, UnsuitableDefense
from patchsweep.evaluation.grid import Grid
from patchsweep.evaluation.targets import Targets
from patchsweep.report.tracking import LoggerSettings
from patchsweep.runtime.files import make_folder
from patchsweep.runtime.settings import Runtime, TrainerSettings
from patchsweep.schema import Component, Schema, UserPath
from patchsweep.transforms.ranges import Location, TransformSettings
from patchsweep.transforms.scenarios import Scenario
from patchsweep.transforms.threat import ThreatModel
from patchsweep.victims.base import Victim, VictimSource
from patchsweep.victims.finetuning import Finetuning

# The keys of `test` that are no part of its grid.
ALWAYS_USED = {"images", "batch_size", "controls", "screen", "timed"}


class TuningSettings(Schema):
    images: PositiveInt


class LocationSettings(Schema):
    name: Location


class ScenarioSettings(Schema):
    name: Scenario | None
    any_class: bool = False


class Settings(Schema):
    task: Literal["evaluate", "scan", "finetune", "train_detector"]
    seed: int
    aware: bool
    store: UserPath
    targets_per_job: PositiveInt | None
    data: Component[DataSource]
    victim: Component[VictimSource]
    attack: Component[Attack]
    scenario: ScenarioSettings
    defense: Component[Defense]
    transform: TransformSettings
    location: LocationSettings
    target: Targets
    test: Grid
    tuning: TuningSettings
    trainer: TrainerSettings
    logger: LoggerSettings
    report: ReportSettings
    finetune: Finetuning | None = None

    @field_validator("trainer")
    @classmethod
    def _suit_victim(cls, trainer: TrainerSettings, known: ValidationInfo) -> TrainerSettings:
        victim = known.data.get("victim")
        if victim and not victim.takes_bfloat16 and trainer.precision in (None, "auto"):
            return trainer.model_copy(update={"precision": "tf32"})
        return trainer

    @model_validator(mode="after")
    def _check_devices(self) -> Self:
        if self.trainer.devices > 1 and not (self.task == "evaluate" and self.attack.is_fitted):
            raise InputError(
                "trainer.devices above 1 serves the fitting of universal patches, and this job fits none. Leave it "
                "out; for one job on each GPU, sweep with -m hydra/launcher=ray."
            )
        return self

    @property
    def threat(self) -> ThreatModel:
        # An average precision with one patch in an image would mostly measure the objects that have none.
        is_annotated = self.task == "evaluate" and self.data.for_task(self.victim.task.name).has_boxes
        scenario = self.scenario.name or ("multi_object" if is_annotated else "single")
        return ThreatModel(self.transform.support(self.location.name), scenario, self.scenario.any_class)

    def runtime(self) -> Runtime:
        make_folder(self.store, "store")
        return Runtime(self.store, self.seed, self.trainer)

    def check_defense_suits_victim(self) -> None:
        if self.victim.task.name not in self.defense.tasks:
            raise UnsuitableDefense(f"defense={self.defense.name} {self.victim.task.defense_advice}")

    def checked_threat(self, victim: Victim, splits: Splits) -> ThreatModel:
        """Check the defense for a job that has no attack, and so assumes the Saliuitl paper's size of patch."""
        bound = victim.task.patch_bound(self.threat, victim.image_size, is_universal=False)
        self.defense.check(victim, threat := replace(self.threat, patch_bound=bound), splits, self.runtime())
        return threat

    def splits(self, victim: Victim, lookup: ClassLookup, *, fitting: bool) -> Splits:
        """Return the data set's images, with its whole test split."""
        data, is_tuned = self.data.for_task(victim.task.name), len(self.defense.candidates) > 1
        fitting = fitting or self.defense.is_fitted or is_tuned
        return data.splits(self.seed, lookup, test_images=self.test.images, fitting=fitting).kept_if_sized(
            victim.image_size
        )

    def tested(self, victim: Victim, splits: Splits) -> Splits:
        """Keep up to `test.images` test images, and none that the given patch, defense or victim was trained on."""
        known = self.attack.known_images() | self.defense.known_images() | victim.known_images
        return splits.tested_on(self.test.images, known, near_copies=self.data.join_near_copies is not False)


def check_each[T](configs: Iterable[dict[str, Any]], check: Callable[[dict[str, Any]], T]) -> Iterator[T]:
    """Check each job. The defenses that do not suit their victim are refused together, after the last."""
    unsuitable = {}
    for config in configs:
        try:
            yield check(config)
        except UnsuitableDefense as error:
            unsuitable[config["defense"]["name"], str(error)] = error
    if len(unsuitable) > 1:
        reasons = "".join(f"\n- {name}: {reason}" for name, reason in unsuitable)
        raise InputError(f"These defenses do not suit the victim:{reasons}")
    if unsuitable:
        raise unsuitable.popitem()[1]


def check_jobs_differ(jobs: Sequence[Settings]) -> None:
    """Refuse a swept key that changes nothing, since equal rows would read as a finding."""
    used = set()
    for job in jobs:
        if job.attack.is_universal:
            return
        ignored = dict.fromkeys(job.attack.unused_settings(job.victim.task))
        ignored["test"] = job.test.model_dump(include=ALWAYS_USED)
        used.add(repr(dict(job) | ignored))
    if len(used) < len(set(map(repr, jobs))):
        raise InputError(
            f"The sweep varies a key that attack={jobs[0].attack.name} does not use, so its jobs would be the same. "
            "Leave out transform, location and the test grid, and for attack=folder sweep attack.root, not scenario."
        )
