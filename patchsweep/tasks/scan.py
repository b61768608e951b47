"""`task=scan`: the victim's and the defense's answers for every image of a folder."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from patchsweep.attacks.base import Workbench
from patchsweep.data.example import Example, batches
from patchsweep.data.listing import every_image
from patchsweep.data.sample import SampleData
from patchsweep.data.source import Splits, overlap_warnings
from patchsweep.defenses.none import NoDefense
from patchsweep.errors import InputError
from patchsweep.progress import progress_bar
from patchsweep.report.scan import ScanFiles
from patchsweep.tasks.settings import Settings


@dataclass(frozen=True)
class Scan:
    settings: Settings
    bench: Workbench
    examples: list[Example]
    notes: list[str]

    @staticmethod
    def checked(config: dict[str, Any]) -> "Scan":
        settings = Settings.parse(config)
        data, is_fitted = settings.data, settings.defense.is_fitted
        if data.test_root is None:
            raise InputError("task=scan needs the folder to screen. Add data.test_root=/path/to/images.")
        if is_fitted and isinstance(data, SampleData):
            raise InputError(
                "The demonstration photographs cannot calibrate a defense for your images. Give clean images of the "
                "same kind with data=folder data.root=/path/to/clean, or a saved defense with defense.path=."
            )
        settings.logger.check()
        settings.check_defense_suits_victim()
        victim = settings.victim.load()
        # The whole folder, whatever the data set's layout: a screen must not pass over files.
        examples = every_image(data.test_root, victim.image_size)
        splits = data.clean_images(settings.seed, victim.image_size) if is_fitted else Splits()
        splits.check_unseen(examples)
        return Scan(settings, settings.checked_bench(victim, splits), examples, splits.notes)

    def run(self, folder: Path) -> None:
        guard = self.settings.defense.guard(self.bench)
        guard.export(folder)
        scanned = ScanFiles(folder, self.bench.victim, is_defended=not isinstance(self.settings.defense, NoDefense))
        victim, trainer = self.bench.victim.to(self.settings.trainer.device), self.settings.trainer
        with progress_bar("Scanning", len(self.examples), "image", show=trainer.enable_progress_bar) as bar:
            for batch, images in batches(self.examples, victim.preprocessing, self.settings.test_batch_size(victim)):
                scanned.add(batch, images, guard.judge(images.to(victim.device)))
                bar.update(len(batch))
        warnings = guard.review() + overlap_warnings(self.examples, {"defense": self.settings.defense.known_images()})
        notes = self.notes + ([summary] if (summary := guard.describe().get("summary")) else [])
        if len((defense := self.settings.defense).candidates) > 1:
            notes.append(
                f"A scan has no attacks to tune on, so defense.{defense.dial} is the usual {defense.candidates[0]:g}. "
                "The report of a sweep on such images gives the value to set."
            )
        print(scanned.write(notes, warnings))
