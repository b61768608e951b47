"""`task=scan`: the victim's and the defense's predictions for every image of a folder."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from patchsweep.commands.settings import Settings
from patchsweep.data.example import Example, batches
from patchsweep.data.listing import checked_examples
from patchsweep.data.sample import SampleData
from patchsweep.data.splits import Splits, known_photographs
from patchsweep.data.walk import find_pictures
from patchsweep.defenses.base import DefendedModel
from patchsweep.defenses.none import NoDefense
from patchsweep.errors import InputError
from patchsweep.report.scan import Finding, ScanFiles
from patchsweep.runtime import layout, manifest
from patchsweep.transforms.threat import ThreatModel
from patchsweep.victims.base import Victim

VIEWS_TOGETHER = 16


@dataclass(frozen=True)
class Scan:
    settings: Settings
    victim: Victim
    threat: ThreatModel
    splits: Splits
    examples: list[Example]
    passed_over: dict[str, str]

    @staticmethod
    def checked(config: dict[str, Any]) -> Scan:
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
        return Scan(settings, victim, settings.checked_threat(victim, splits), splits, examples, found.passed_over)

    def run(self, folder: Path) -> None:
        with manifest.publishing(folder) as draft:
            text = self._scan(draft)
        print(f"{text}\n\nTable: {folder / layout.SCAN}\nReport: {folder / layout.PAGE}")

    def _scan(self, folder: Path) -> str:
        runtime, is_defended = self.settings.runtime(), not isinstance(self.settings.defense, NoDefense)
        model = self.settings.defense.fit(self.victim, self.threat, self.splits.without_test(), runtime)
        model.export(folder)
        victim = self.victim.to(runtime.device)
        scanned = ScanFiles(folder, victim, is_defended=is_defended)
        size = self.settings.test.batch_size or runtime.trainer.test_batch_size(victim.bytes_per_image, not is_defended)
        with runtime.progress("Scanning", len(self.examples)) as bar:
            for batch, images in batches(self.examples, victim.preprocessing, size):
                output = model(images.to(victim.device))
                for index, (example, image) in enumerate(zip(batch, images, strict=True)):
                    scanned.add(example, self._whole_picture(model, example, Finding.of(image, output, index)))
                bar.update(len(batch))
        warnings = model.warnings(self.threat)
        if seen := known_photographs(self.examples, self.settings.defense.known_images()):
            warnings.append(f"The defense was trained on {len(seen)} of these images, so their results prove nothing.")
        notes = self.splits.notes + ([summary] if (summary := model.describe().get("summary")) else [])
        if len((defense := self.settings.defense).candidates) > 1:
            notes.append(
                f"A scan has no attacks to tune on, so defense.{defense.hyperparameter} is the usual "
                f"{defense.candidates[0]:g}. The report of a sweep on such images gives the value to set."
            )
        return scanned.write(self.passed_over, notes, warnings)

    def _whole_picture(self, model: DefendedModel, example: Example, central: Finding) -> Finding:
        """Screen what the victim's crop leaves out too. The predictions stay those for its crop."""
        victim = self.victim
        if central.score is None or not len(tiles := example.tiles(victim.preprocessing.tiles)):
            return central
        views = torch.cat([central.image[None], tiles])
        parts = (model.screen(part.to(victim.device)) for part in views.split(VIEWS_TOGETHER))
        scores, flags = map(torch.cat, zip(*parts, strict=True))
        whole = replace(central, picture_score=float(scores.max()), flagged=bool(flags.any()))
        if whole.flagged and central.flagged:
            return whole
        whole = replace(whole, recovered=central.prediction, mask=None)
        if not whole.flagged:
            return whole
        shown = views[int(scores.argmax())]
        return replace(whole, image=shown, mask=Finding.of(shown, model(shown[None].to(victim.device)), 0).mask)
