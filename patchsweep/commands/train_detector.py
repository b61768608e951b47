"""`task=train_detector`: fit Saliuitl's detector alone, and save it."""

import shlex
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from patchsweep.commands.settings import Settings
from patchsweep.data.splits import Splits
from patchsweep.defenses.saliuitl.defense import Saliuitl
from patchsweep.errors import InputError
from patchsweep.runtime import layout, manifest
from patchsweep.transforms.threat import ThreatModel
from patchsweep.victims.base import Victim


@dataclass(frozen=True)
class TrainDetector:
    settings: Settings
    victim: Victim
    threat: ThreatModel
    splits: Splits

    @staticmethod
    def checked(config: dict[str, Any]) -> TrainDetector:
        settings = Settings.parse(config)
        if not (isinstance(settings.defense, Saliuitl) and settings.defense.is_fitted):
            raise InputError("task=train_detector fits a new detector. Use defense=saliuitl, without defense.path.")
        settings.logger.check()
        victim = settings.victim.load()
        splits = settings.data.clean_images(settings.seed, victim.image_size)
        if settings.data.test_root:
            data = settings.data.unlabelled()
            splits = data.kept_from(splits, data.read_test_root(settings.seed, int, sys.maxsize).examples)
        return TrainDetector(settings, victim, settings.checked_threat(victim, splits), splits)

    def run(self, folder: Path) -> None:
        model = self.settings.defense.fit(self.victim, self.threat, self.splits.without_test(), self.settings.runtime())
        with manifest.publishing(folder) as draft:
            model.export(draft)
        print(
            *self.splits.notes,
            model.describe()["summary"],
            *(f"Warning. {w}" for w in model.warnings(self.threat)),
            sep="\n",
        )
        print(f"Use it with: defense=saliuitl {shlex.quote(f'defense.path={folder / layout.DETECTOR}')}")
