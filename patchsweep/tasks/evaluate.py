"""`task=evaluate`: obtain patches, test them over the grid and write the records."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

import pandas as pd

from patchsweep.attacks.base import Candidate, Workbench
from patchsweep.data.source import Splits
from patchsweep.errors import InputError
from patchsweep.evaluation import layout
from patchsweep.evaluation.controls import controls
from patchsweep.evaluation.evaluator import Evaluator
from patchsweep.evaluation.examples import save_examples
from patchsweep.evaluation.records import write_records
from patchsweep.files import make_folder, write_json
from patchsweep.tasks.settings import Settings

RECORDED_VERSIONS = ("patchsweep", "torch", "timm", "pillow", "numpy")


@dataclass(frozen=True)
class Evaluation:
    """A job whose input has passed every check."""

    settings: Settings
    bench: Workbench
    splits: Splits
    targets: list[int]

    @staticmethod
    def checked(config: dict[str, Any]) -> "Evaluation":
        """Raise InputError for whatever is wrong with the job, with the cheap checks first."""
        settings = Settings.parse(config)
        if settings.report.runs:
            raise InputError("report.runs is read only by task=report. Add task=report to the command.")
        support = settings.transform.support(settings.location.name)
        settings.test.check_fit(support, settings.attack.patch_shape())
        settings.logger.check()
        victim = settings.victim.load()
        targets = settings.target.resolve(victim.classes, settings.attack.default_targets)
        splits = settings.data.splits(
            settings.seed,
            victim.classes.index,
            test_images=settings.test.images,
            fitting=settings.attack.is_fitted,
            known=settings.attack.known_images(),
        )
        make_folder(settings.store, "store")
        bench = Workbench(victim, splits.train, support, settings.seed, settings.store, settings.trainer)
        return Evaluation(settings, bench, splits, targets)

    def run(self, folder: Path) -> None:
        settings, victim = self.settings, self.bench.victim
        proposed = settings.attack.propose(self.bench, self.targets)
        _export(proposed, folder)
        evaluator = Evaluator(
            victim,
            settings.defense,
            settings.test.cells(self.bench.support),
            settings.seed,
            settings.test.batch_size,
            settings.store,
            settings.trainer.device,
            settings.trainer.enable_progress_bar,
        )
        trained = [candidate for candidate in proposed if candidate.kind == "trained"]
        candidates = proposed + [control for candidate in trained for control in controls(candidate, settings.seed)]
        write_records(folder / layout.RECORDS, evaluator.records(self.splits.test, candidates))
        examples = save_examples(folder / layout.RECORDS, victim, self.splits.test, proposed)
        findings = {"examples": examples, "warnings": settings.attack.review(self.bench, proposed) + self._overlap()}
        write_json(folder / layout.DESCRIPTION, self._description() | findings)

    def _overlap(self) -> list[str]:
        """Only a folder that the user named as data.test_root can hold a given patch's training images."""
        known = self.settings.attack.known_images()
        seen = sum(example.short_digest in known for example in self.splits.test)
        return [f"The patch was trained on {seen} of these test images, which flatters it."] if seen else []

    def _description(self) -> dict[str, Any]:
        trained_for = self.settings.attack.trained_for(self.bench)
        victim, test = self.bench.victim, self.splits.test
        return {
            "victim": victim.name,
            "preprocessing": asdict(victim.preprocessing),
            "targets": [{"index": index, "name": victim.classes.names[index]} for index in self.targets],
            "training": trained_for and asdict(trained_for),
            "placed_as_trained": trained_for == self.bench.support,
            "training_images": len(self.splits.train),
            "test_images": len(test),
            "test_photographs": len({example.source for example in test}),
            "notes": self.splits.notes,
            "device": self.settings.trainer.device,
            "versions": {package: version(package) for package in RECORDED_VERSIONS},
        }


def _export(candidates: Sequence[Candidate], folder: Path) -> None:
    for candidate in candidates:
        candidate.patch.save(folder / layout.patch_file(candidate.target, candidate.kind))
    histories = [c.history.assign(target=c.target, patch=c.kind) for c in candidates if c.history is not None]
    if histories:
        pd.concat(histories, ignore_index=True).to_parquet(folder / layout.HISTORY)
