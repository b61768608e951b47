"""Fitting the detector, on attacks of its own, once for the store."""

import logging
import math
from collections.abc import Sequence
from typing import Annotated

import numpy as np
import pandas as pd
import torch
from pydantic import Field, PositiveFloat, PositiveInt
from torch.utils.data import TensorDataset

from patchsweep import layout
from patchsweep.attacks.ascent import METHOD_VERSION as ATTACK_VERSION
from patchsweep.attacks.base import Workbench
from patchsweep.attacks.fitting import METHOD_VERSION as PATCH_VERSION
from patchsweep.data.example import Example
from patchsweep.defenses.saliuitl.detector import ATTACKED, CLEAN, Detector, made_for
from patchsweep.defenses.saliuitl.ensemble import Ensemble
from patchsweep.defenses.saliuitl.network import DetectorTraining, detector_network, normalised
from patchsweep.defenses.saliuitl.own_attacks import HELD_OUT, OwnAttacks
from patchsweep.defenses.saliuitl.samples import paired_curves
from patchsweep.errors import InputError
from patchsweep.hashing import digest, random_stream
from patchsweep.progress import progress_bar
from patchsweep.schema import shipped
from patchsweep.store import Entry, locked
from patchsweep.victims.tap import Tap

log = logging.getLogger(__name__)
# Raise this with any change to the code that alters a fitted detector, so that the old ones are not reused.
METHOD_VERSION = 1


class Training(OwnAttacks):
    """The `defense.training` keys."""

    samples: Annotated[int, Field(ge=2, le=1_000_000)]
    epochs: PositiveInt
    patience: PositiveInt
    batch_size: PositiveInt
    learning_rate: PositiveFloat

    def check(self, bench: Workbench) -> None:
        if len(bench.examples) < 2 or not bench.validation:
            raise InputError(
                f"The split leaves the detector {len(bench.examples)} training and {len(bench.validation)} validation "
                "images, and it needs 2 and 1 at the very least. Add images, or raise data.validation_fraction."
            )
        super().check(bench)

    def fit(self, bench: Workbench, tap: Tap, ensemble: Ensemble) -> tuple[Detector, pd.DataFrame]:
        """The detector and its epochs, read back from the store so that a first run and a repeat agree."""
        train = bench.examples[: max(self.samples, self.attacks)]
        recipe = made_for(tap, ensemble) | {
            "method": [METHOD_VERSION, ATTACK_VERSION],
            "training": self.model_dump(mode="json"),
            "victim": bench.victim.fingerprint,
            "images": digest([[example.identity for example in part] for part in (train, bench.validation)]),
            "seed": bench.seed,
            "precision": bench.trainer.arithmetic,
        }
        if bench.victim.finds_boxes:
            recipe["universal"] = [PATCH_VERSION, shipped("attack/hiding")]
        entry = Entry(bench.store, "detectors", recipe)
        with locked([entry]):
            is_stored = entry.is_intact()
            log.info("Detector: %s", "from the store" if is_stored else "to fit")
            if not is_stored:
                detector, epochs = self._learn(bench, tap, ensemble, train)
                with entry.writing() as folder:
                    detector.save(folder / layout.DETECTOR)
                    epochs.assign(stage="detector").to_parquet(folder / layout.EPOCHS)
        return Detector.load(entry.folder / layout.DETECTOR), pd.read_parquet(entry.folder / layout.EPOCHS)

    def _learn(
        self, bench: Workbench, tap: Tap, ensemble: Ensemble, train: Sequence[Example]
    ) -> tuple[Detector, pd.DataFrame]:
        parts, patches = (train, bench.validation), self.pastes(bench)
        views = [math.ceil(share * self.samples / len(part)) for share, part in zip((1, HELD_OUT), parts, strict=True)]
        total = 2 * sum(len(part) * count for part, count in zip(parts, views, strict=True))
        bench.victim.to(bench.trainer.device)
        with progress_bar("Collecting attributes", total, "image", show=bench.trainer.enable_progress_bar) as bar:
            for_training, for_validation = (
                paired_curves(tap, ensemble, *inputs, bench.seed, bar)
                for inputs in zip(parts, patches, views, strict=True)
            )

        seed = int(random_stream(bench.seed, "detector").integers(2**63))
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            network = detector_network(len(ensemble.attributes))
        epochs = DetectorTraining(network, self.learning_rate).learn(
            *(_labelled(for_training), _labelled(for_validation)),
            batch_size=self.batch_size,
            max_epochs=self.epochs,
            patience=self.patience,
            seed=seed,
        )
        about = made_for(tap, ensemble) | {
            "response": bench.victim.response().tolist(),
            "validation_photographs": len({example.digest for example in bench.validation}),
            "trained_on": sorted({example.short_digest for part in parts for example in part}),
        }
        detector = Detector(network.double(), {}, about)
        # Uncropped views alone, since the threshold has to hold for images as they come.
        detector.validation.update(
            {name: detector.scores(for_validation[:, 0, n]) for n, name in enumerate([CLEAN, ATTACKED])}
        )
        return detector, epochs


def _labelled(pairs: np.ndarray) -> TensorDataset:
    curves = normalised(pairs).flatten(0, 2)
    return TensorDataset(curves, torch.arange(len(curves)) % 2)
