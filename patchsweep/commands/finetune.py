"""`task=finetune`: make a victim for the classes of a data set."""

import shlex
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import pandas as pd

from patchsweep.commands.settings import Settings
from patchsweep.data.example import batches
from patchsweep.data.splits import Splits, training_record
from patchsweep.errors import InputError, some_of
from patchsweep.metrics.intervals import rates
from patchsweep.report.text import with_interval, write_csv
from patchsweep.runtime import layout, manifest
from patchsweep.runtime.files import write_tensors
from patchsweep.runtime.privacy import public_name
from patchsweep.victims.classes import Classes
from patchsweep.victims.classifier import Classifier
from patchsweep.victims.finetuning import with_head


@dataclass(frozen=True)
class Finetune:
    settings: Settings
    victim: Classifier
    splits: Splits
    classes: list[str]

    @staticmethod
    def checked(config: dict[str, Any]) -> Finetune:
        settings = Settings.parse(config)
        settings.logger.check()
        victim = settings.victim.load()
        if not isinstance(victim, Classifier):
            raise InputError("task=finetune fits classifiers. Choose a timm model as the victim.")
        # The classes are the folders' names, in the sorted order in which the training part meets them.
        indices: dict[str, int] = {}
        splits = settings.splits(victim, lambda folder: indices.setdefault(folder, len(indices)), fitting=True)
        splits = settings.tested(victim, splits)
        _check_classes(list(indices), splits)
        with_head(victim, len(indices))
        settings.runtime()
        return Finetune(settings, victim, splits, list(indices))

    def run(self, folder: Path) -> None:
        settings, victim = self.settings, self.victim
        assert settings.finetune is not None and victim.source is not None
        weights, epochs = settings.finetune.fit(victim, self.splits, len(self.classes), settings.runtime())
        about: dict[str, Any] = {"architecture": public_name(victim.source["name"]), "classes": self.classes}
        about |= training_record(self.splits.train + self.splits.validation, victim.known_images)
        with manifest.publishing(folder) as draft:
            write_tensors(draft / layout.VICTIM, weights, about | {"preprocessing": asdict(victim.preprocessing)})
            epochs.to_parquet(draft / layout.EPOCHS)
            accuracy = self._test_accuracy(draft / layout.VICTIM)
            write_csv(accuracy, draft / layout.ACCURACY)
        usage = shlex.join([f"victim.name={victim.source['name']}", f"victim.checkpoint={folder / layout.VICTIM}"])
        warnings = []
        if epochs.stage[epochs.validation_loss.idxmin()] != settings.finetune.mode:
            warnings.append("No epoch beat the new head alone, which was kept. Lower finetune.learning_rate.")
        print(*self.splits.notes, *(f"Warning. {warning}" for warning in warnings), sep="\n")
        print(f"Accuracy on {len(self.splits.test)} test images, with 95% interval: {with_interval(accuracy)}")
        print(f"Attack this victim with: {usage}")

    def _test_accuracy(self, checkpoint: Path) -> pd.DataFrame:
        """Return the accuracy of the saved file, loaded as a later command will load it."""
        saved = {"checkpoint": checkpoint, "checkpoint_key": None, "class_names": None, "mean": None, "std": None}
        tuned = self.settings.victim.model_copy(update=saved).load()
        tuned.to(self.settings.trainer.device)
        rows = [
            {"part": "test", "source": example.photograph, "eligible": True, "success": example.label == prediction}
            for batch, images in batches(self.splits.test, tuned.preprocessing)
            for example, prediction in zip(batch, map(int, tuned.predict(images.to(tuned.device))), strict=True)
        ]
        return rates(pd.DataFrame(rows), ["part"])


def _check_classes(names: list[str], splits: Splits) -> None:
    if len(names) < 2 or any(example.label is None for example in splits.train + splits.test):
        raise InputError(
            "task=finetune needs labelled images of at least two classes. Add data=cifar10, or data=folder with a "
            "data.root (and any data.test_root) that holds one folder per class."
        )
    if untrained := sorted(set(range(len(names))) - {example.label for example in splits.train}):
        raise InputError(
            f"The split leaves no training image of {some_of(names[index] for index in untrained)}. "
            "Add images, and spell each class folder alike in the training and the test part."
        )
    if not splits.validation:
        raise InputError("The split leaves no validation image. Add images, or raise data.validation_fraction.")
    classes = Classes([[name] for name in names])
    for name in names:
        classes.index(name)  # Two folders that read as one name could not be told apart later.
