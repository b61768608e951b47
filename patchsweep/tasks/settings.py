"""The whole typed configuration of a job."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Literal, Self

from pydantic import PositiveInt, ValidationInfo, field_validator, model_validator

from patchsweep.attacks.base import Attack, ImageAttack, Workbench, usual_bound
from patchsweep.attacks.targets import Targets
from patchsweep.attacks.trainer import TrainerSettings
from patchsweep.data.listing import ClassLookup
from patchsweep.data.source import DataSource
from patchsweep.data.splits import Splits
from patchsweep.defenses.base import Defense
from patchsweep.defenses.none import NoDefense
from patchsweep.devices import halvings
from patchsweep.errors import InputError
from patchsweep.evaluation.grid import Grid
from patchsweep.evaluation.tuning import Tuning
from patchsweep.files import make_folder
from patchsweep.geometry.ranges import Location, Ranges, Support
from patchsweep.geometry.scenarios import Scenario
from patchsweep.report.tracking import LoggerSettings
from patchsweep.schema import Component, Schema, UserPath
from patchsweep.tasks.report import ReportSettings
from patchsweep.victims.base import Victim, VictimSource
from patchsweep.victims.finetuning import Finetuning

# The keys of `test` that are no part of its grid.
ALWAYS_USED = {"images", "batch_size", "controls", "timed"}
TEST_BATCH_SIZE = 16


class LocationSettings(Schema):
    name: Location


class ScenarioSettings(Schema):
    name: Scenario
    any_class: bool = False


class Settings(Schema):
    task: Literal["evaluate", "scan", "finetune", "train_detector"]
    seed: int
    store: UserPath
    targets_per_job: PositiveInt | None
    data: Component[DataSource]
    victim: Component[VictimSource]
    attack: Component[Attack | ImageAttack]
    scenario: ScenarioSettings
    defense: Component[Defense]
    transform: Ranges
    location: LocationSettings
    target: Targets
    test: Grid
    tuning: Tuning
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
        if self.trainer.devices > 1 and not (self.task == "evaluate" and self.fits_universal_patches):
            raise InputError(
                "trainer.devices above 1 serves the fitting of universal patches, and this job fits none. Leave it "
                "out; for one job on each GPU, sweep with -m hydra/launcher=ray."
            )
        return self

    @property
    def fits_universal_patches(self) -> bool:
        return isinstance(self.attack, Attack) and self.attack.is_fitted

    @property
    def support(self) -> Support:
        return self.transform.support(self.location.name)

    @property
    def is_tuned(self) -> bool:
        return self.task == "evaluate" and len(self.defense.candidates) > 1

    def test_batch_size(self, victim: Victim) -> int:
        # A defense works image by image, and needs memory of its own.
        fills_gpu = self.trainer.device == "cuda" and isinstance(self.defense, NoDefense)
        usual = self.trainer.images_at_once(victim) if fills_gpu else max(1, TEST_BATCH_SIZE >> halvings.get())
        return self.test.batch_size or usual

    def check_defense_suits_victim(self) -> None:
        name = self.defense.name
        if self.victim.finds_boxes and not self.defense.on_detectors:
            raise InputError(f"defense={name} is for classifiers. On a detector, the certifiable one is objectseeker.")
        if not self.victim.finds_boxes and not self.defense.on_classifiers:
            raise InputError(f"defense={name} is for detectors. On a classifier, the certifiable one is patchcleanser.")

    def check_suits_victim(self) -> None:
        name = self.attack.name
        if not self.victim.finds_boxes:
            if not self.attack.on_classifiers:
                raise InputError(f"attack={name} needs a detector. Add victim=darknet or victim=detr.")
            if self.scenario.name == "multi_object" or self.scenario.any_class:
                raise InputError("This scenario places patches on boxes. Add victim=darknet or victim=detr.")
            if isinstance(self.attack, Attack) and self.scenario.name != "single":
                raise InputError(
                    f"attack={name} makes single patches. For scenario={self.scenario.name}, add attack=per_image."
                )
        elif not self.attack.on_detectors:
            raise InputError(f"attack={name} is for classifiers. Choose hiding, adaptive, file, per_image or folder.")
        elif self.location.name != "random" or self.test.location or self.test.base.location:
            raise InputError("On a detector the boxes give the patches' places. Leave out location and test.location.")
        elif (
            isinstance(self.attack, Attack)
            and self.scenario.name == "triangle"
            and self.attack.patch_shape() != "square"
        ):
            raise InputError("scenario=triangle cuts a square patch in half. Set attack.shape=square.")

    def splits(self, victim: Victim, lookup: ClassLookup, *, fitting: bool) -> Splits:
        """Return the data set's images, with its whole test split."""
        # A detector is judged by its own clean boxes, so folders' names are no labels.
        return (
            (self.data.unlabelled() if victim.finds_boxes else self.data)
            .splits(
                self.seed,
                lookup,
                test_images=self.test.images,
                fitting=fitting or self.defense.is_fitted or self.is_tuned,
            )
            .kept_if_sized(victim.image_size)
        )

    def tested(self, victim: Victim, splits: Splits) -> Splits:
        """Keep up to `test.images` test images, and none that the given patch, defense or victim was trained on."""
        of_patch = self.attack.known_images() if isinstance(self.attack, Attack) else set()
        known = of_patch | self.defense.known_images() | victim.known_images
        return splits.tested_on(self.test.images, known, near_copies=self.data.join_near_copies is not False)

    def checked_bench(self, victim: Victim, splits: Splits) -> Workbench:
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
            self.scenario.any_class,
            defense=self.defense,
        )
        bound = self.attack.patch_bound if self.task == "evaluate" else usual_bound
        bench = replace(bench, patch_bound=bound(bench))
        self.trainer.check_sendable(victim)
        self.defense.check(bench)
        if self.is_tuned:
            self.tuning.check(self.defense, self.attack, bench)
        make_folder(self.store, "store")
        return bench


def check_jobs_differ(jobs: Sequence[Settings]) -> None:
    """Equal rows under different labels would read as a finding: that the swept key has no effect."""
    used = set()
    for job in jobs:
        if not isinstance(job.attack, ImageAttack):
            return
        ignored = dict.fromkeys(job.attack.ignored_settings) | {"test": job.test.model_dump(include=ALWAYS_USED)}
        if job.victim.finds_boxes and job.attack.is_placed_on_boxes:
            del ignored["transform"]
        used.add(repr(dict(job) | ignored))
    if len(used) < len(set(map(repr, jobs))):
        raise InputError(
            f"The sweep varies a key that attack={jobs[0].attack.name} does not use, so its jobs would be the same. "
            "Leave out transform, location and the test grid, and for attack=folder sweep attack.root, not scenario."
        )
