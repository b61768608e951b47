"""The whole typed configuration of a job."""

from typing import Literal

from patchsweep.attacks.base import Attack, ImageAttack, Workbench
from patchsweep.attacks.targets import Targets
from patchsweep.attacks.trainer import TrainerSettings
from patchsweep.data.source import DataSource, Splits
from patchsweep.defenses.base import Defense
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
