"""The whole typed configuration of a job."""

from collections.abc import Sequence, Set
from typing import Literal

from patchsweep.attacks.base import Attack, ImageAttack, Workbench
from patchsweep.attacks.targets import Targets
from patchsweep.attacks.trainer import TrainerSettings
from patchsweep.data.listing import ClassLookup
from patchsweep.data.source import DataSource, Splits
from patchsweep.defenses.base import Defense
from patchsweep.errors import InputError
from patchsweep.evaluation.grid import Grid
from patchsweep.files import make_folder
from patchsweep.geometry.ranges import Location, Ranges, Support
from patchsweep.geometry.scenarios import Scenario
from patchsweep.report.tracking import LoggerSettings
from patchsweep.schema import Component, Schema, UserPath
from patchsweep.tasks.report import ReportSettings
from patchsweep.victims.classifier import Classifier, VictimSource
from patchsweep.victims.finetuning import Finetuning


class LocationSettings(Schema):
    name: Location


class ScenarioSettings(Schema):
    name: Scenario


class Settings(Schema):
    task: Literal["evaluate", "scan", "finetune", "train_detector"]
    seed: int
    store: UserPath
    data: Component[DataSource]
    victim: Component[VictimSource]
    attack: Component[Attack | ImageAttack]
    scenario: ScenarioSettings
    defense: Component[Defense]
    transform: Ranges
    location: LocationSettings
    target: Targets
    test: Grid
    trainer: TrainerSettings
    logger: LoggerSettings
    report: ReportSettings
    finetune: Finetuning | None = None

    @property
    def support(self) -> Support:
        return self.transform.support(self.location.name)

    def splits(
        self,
        victim: Classifier,
        lookup: ClassLookup,
        *,
        fitting: bool,
        known: Set[str] = frozenset(),
        capped: bool = True,
    ) -> Splits:
        """The job's images. `known` adds to the photographs that the test split must leave out."""
        splits = self.data.splits(
            self.seed,
            lookup,
            test_images=self.test.images if capped else None,
            fitting=fitting or self.defense.is_fitted,
            known=known | self.defense.known_images() | victim.known_images,
        )
        return splits.kept_if_sized(victim.image_size)

    def checked_bench(self, victim: Classifier, splits: Splits) -> Workbench:
        """A workbench that suits the defense."""
        bench = Workbench(
            victim,
            splits.train,
            self.support,
            self.seed,
            self.store,
            self.trainer,
            splits.validation,
            self.scenario.name,
        )
        self.defense.check(bench)
        make_folder(self.store, "store")
        return bench


def check_jobs_differ(jobs: Sequence[Settings]) -> None:
    """Equal rows under different labels would read as a finding: that the swept key has no effect."""
    used = set()
    for job in jobs:
        if not isinstance(job.attack, ImageAttack):
            return
        ignored = dict.fromkeys(job.attack.ignored_settings) | {"test": (job.test.images, job.test.batch_size)}
        used.add(repr(dict(job) | ignored))
    if len(used) < len(set(map(repr, jobs))):
        raise InputError(
            f"The sweep varies a key that attack={jobs[0].attack.name} does not use, so its jobs would be the same. "
            "Leave out transform, location and the test grid, and for attack=folder sweep attack.root, not scenario."
        )
