"""`task=train_detector`: fit Saliuitl's detector alone, and save it."""

import shlex
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from patchsweep import layout, manifest
from patchsweep.attacks.base import Workbench
from patchsweep.defenses.saliuitl.defense import Saliuitl
from patchsweep.errors import InputError
from patchsweep.tasks.settings import Settings


@dataclass(frozen=True)
class TrainDetector:
    settings: Settings
    defense: Saliuitl
    bench: Workbench
    notes: list[str]

    @staticmethod
    def checked(config: dict[str, Any]) -> "TrainDetector":
        settings = Settings.parse(config)
        if not (isinstance(settings.defense, Saliuitl) and settings.defense.is_fitted):
            raise InputError("task=train_detector fits a new detector. Use defense=saliuitl, without defense.path.")
        settings.logger.check()
        victim = settings.victim.load()
        splits = settings.data.clean_images(settings.seed, victim.image_size)
        if settings.data.test_root:
            data = settings.data.unlabelled()
            splits = data.kept_from(splits, data.read_test_root(settings.seed, int, sys.maxsize).examples)
        return TrainDetector(settings, settings.defense, settings.checked_bench(victim, splits), splits.notes)

    def run(self, folder: Path) -> None:
        guard = self.defense.guard(self.bench)
        with manifest.publishing(folder) as draft:
            guard.export(draft)
        print(*self.notes, guard.describe()["summary"], *(f"Warning. {w}" for w in guard.review()), sep="\n")
        print(f"Use it with: defense=saliuitl {shlex.quote(f'defense.path={folder / layout.DETECTOR}')}")
