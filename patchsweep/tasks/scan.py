"""`task=scan`: the victim's and the defense's answers for every image of a folder."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from patchsweep import layout, manifest
from patchsweep.attacks.base import Workbench
from patchsweep.data.example import Example, batches
from patchsweep.data.listing import checked_examples
from patchsweep.data.sample import SampleData
from patchsweep.data.splits import Splits, known_photographs
from patchsweep.data.walk import find_pictures
from patchsweep.defenses.base import Guard
from patchsweep.defenses.none import NoDefense
from patchsweep.errors import InputError
from patchsweep.progress import progress_bar
from patchsweep.report.scan import Finding, ScanFiles
from patchsweep.tasks.settings import Settings

VIEWS_TOGETHER = 16


@dataclass(frozen=True)
class Scan:
    settings: Settings
    bench: Workbench
    examples: list[Example]
    passed_over: dict[str, str]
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
        found = find_pictures(data.test_root)
        listed = checked_examples(data.test_root, found.pictures, data.bit_depth)
        examples = [example.kept_if_sized(victim.image_size) for example in listed]
        splits = (
            data.kept_from(data.clean_images(settings.seed, victim.image_size), examples) if is_fitted else Splits()
        )
        return Scan(settings, settings.checked_bench(victim, splits), examples, found.passed_over, splits.notes)

    def run(self, folder: Path) -> None:
        with manifest.publishing(folder) as draft:
            text = self._scan(draft)
        print(f"{text}\n\nTable: {folder / layout.SCAN}\nReport: {folder / layout.PAGE}")

    def _scan(self, folder: Path) -> str:
        guard = self.settings.defense.guard(self.bench)
        guard.export(folder)
        scanned = ScanFiles(folder, self.bench.victim, is_defended=not isinstance(self.settings.defense, NoDefense))
        victim, trainer = self.bench.victim.to(self.settings.trainer.device), self.settings.trainer
        with progress_bar("Scanning", len(self.examples), "image", show=trainer.enable_progress_bar) as bar:
            for batch, images in batches(self.examples, victim.preprocessing, self.settings.test_batch_size(victim)):
                verdict = guard.judge(images.to(victim.device))
                for index, (example, image) in enumerate(zip(batch, images, strict=True)):
                    scanned.add(example, self._whole_picture(guard, example, Finding.of(image, verdict, index)))
                bar.update(len(batch))
        warnings = guard.review()
        if seen := known_photographs(self.examples, self.settings.defense.known_images()):
            warnings.append(f"The defense was trained on {len(seen)} of these images, so their verdicts prove nothing.")
        notes = self.notes + ([summary] if (summary := guard.describe().get("summary")) else [])
        if len((defense := self.settings.defense).candidates) > 1:
            notes.append(
                f"A scan has no attacks to tune on, so defense.{defense.dial} is the usual {defense.candidates[0]:g}. "
                "The report of a sweep on such images gives the value to set."
            )
        return scanned.write(self.passed_over, notes, warnings)

    def _whole_picture(self, guard: Guard, example: Example, central: Finding) -> Finding:
        """Screen what the victim's crop leaves out too. The answers stay those for its crop."""
        victim = self.bench.victim
        if central.score is None or not len(tiles := example.tiles(victim.preprocessing.tiles)):
            return central
        views = torch.cat([central.image[None], tiles])
        parts = (guard.screen(part.to(victim.device)) for part in views.split(VIEWS_TOGETHER))
        scores, flags = map(torch.cat, zip(*parts, strict=True))
        whole = replace(central, picture_score=float(scores.max()), flagged=bool(flags.any()))
        if whole.flagged and central.flagged:
            return whole
        whole = replace(whole, recovered=central.prediction, mask=None)
        if not whole.flagged:
            return whole
        shown = views[int(scores.argmax())]
        return replace(whole, image=shown, mask=Finding.of(shown, guard.judge(shown[None].to(victim.device)), 0).mask)
