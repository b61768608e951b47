"""`task=scan`: the victim's and the defense's answers for every image of a folder."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd

from patchsweep.attacks.base import Workbench
from patchsweep.data.example import Example, batches
from patchsweep.data.listing import every_image
from patchsweep.data.sample import SampleData
from patchsweep.data.source import Splits, overlap_warnings
from patchsweep.defenses.base import Guard
from patchsweep.defenses.none import NoDefense
from patchsweep.errors import InputError
from patchsweep.progress import progress_bar
from patchsweep.report.scan import SCAN_COLUMNS, save_mask, write_scan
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
        victim = settings.victim.load()
        examples = every_image(data.test_root, victim.image_size)
        splits = data.clean_images(settings.seed, victim.image_size) if is_fitted else Splits()
        splits.check_unseen(examples)
        return Scan(settings, settings.checked_bench(victim, splits), examples, splits.notes)

    def run(self, folder: Path) -> None:
        guard = self.settings.defense.guard(self.bench)
        guard.export(folder)
        table = pd.DataFrame(self._rows(guard, folder), columns=list(SCAN_COLUMNS)).astype(SCAN_COLUMNS)
        warnings = guard.review() + overlap_warnings(self.examples, {"defense": self.settings.defense.known_images()})
        notes = self.notes + ([summary] if (summary := guard.describe().get("summary")) else [])
        print(write_scan(table, folder, self.bench.victim.name, notes, warnings))

    def _rows(self, guard: Guard, folder: Path) -> Iterator[dict[str, Any]]:
        victim, trainer = self.bench.victim.to(self.settings.trainer.device), self.settings.trainer
        names, done = victim.classes.names, 0
        with progress_bar("Scanning", len(self.examples), "image", show=trainer.enable_progress_bar) as bar:
            for batch, images in batches(self.examples, victim.preprocessing, self.settings.test.batch_size):
                verdict = guard.judge(images.to(victim.device))
                for index, example in enumerate(batch):
                    prediction, recovered = int(verdict.prediction[index]), int(verdict.recovered[index])
                    row: dict[str, Any] = {"file": example.name, "prediction": prediction}
                    row["prediction_name"] = names[prediction]
                    if not isinstance(self.settings.defense, NoDefense):
                        row |= {"recovered": recovered, "recovered_name": names[recovered]}
                    if verdict.score is not None and verdict.flagged is not None:
                        row |= {"score": float(verdict.score[index]), "flagged": bool(verdict.flagged[index])}
                    if row.get("flagged") and verdict.mask is not None:
                        row["mask"] = save_mask(folder, done + index + 1, images[index], verdict.mask[index])
                    yield row
                done += len(batch)
                bar.update(len(batch))
