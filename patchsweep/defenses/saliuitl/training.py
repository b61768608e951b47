"""Fitting the detector, on attacks of its own, once for the store."""

import logging
import math
from dataclasses import replace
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
from patchsweep.data.splits import by_photograph, training_record
from patchsweep.defenses.saliuitl.calibration import Roles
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
METHOD_VERSION = 2


class Training(OwnAttacks):
    """The `defense.training` keys."""

    samples: Annotated[int, Field(ge=2, le=1_000_000)]
    epochs: PositiveInt
    patience: PositiveInt
    batch_size: PositiveInt
    learning_rate: PositiveFloat

    def check(self, bench: Workbench) -> None:
        if (photographs := len(by_photograph(bench.examples))) < 2 or not bench.validation:
            raise InputError(
                f"The split leaves the detector {photographs} training photographs and {len(bench.validation)} "
                "validation images, and it needs 2 and 1 at the very least. Add images, or raise "
                "data.validation_fraction."
            )
        super().check(_without_calibration(bench, self._roles(bench)))

    def _roles(self, bench: Workbench) -> Roles:
        roles, most = Roles.of(bench.examples, bench.validation), max(self.samples, self.attacks)
        return replace(roles, train=roles.train[:most], stopping=roles.stopping[: math.ceil(HELD_OUT * most)])

    def fit(self, bench: Workbench, tap: Tap, ensemble: Ensemble) -> tuple[Detector, pd.DataFrame]:
        """Return the detector and its epochs, read back from the store so that a first run and a repeat agree."""
        roles = self._roles(bench)
        recipe = made_for(tap, ensemble) | {
            "method": [METHOD_VERSION, ATTACK_VERSION],
            "training": self.model_dump(mode="json"),
            "victim": bench.victim.fingerprint,
            "images": digest(
                [[example.identity for example in part] for part in (roles.train, roles.stopping, *roles.calibration)]
            ),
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
                detector, epochs = self._learn(bench, tap, ensemble, roles)
                with entry.writing() as folder:
                    detector.save(folder / layout.DETECTOR)
                    epochs.assign(stage="detector").to_parquet(folder / layout.EPOCHS)
        return Detector.load(entry.folder / layout.DETECTOR), pd.read_parquet(entry.folder / layout.EPOCHS)

    def _learn(self, bench: Workbench, tap: Tap, ensemble: Ensemble, roles: Roles) -> tuple[Detector, pd.DataFrame]:
        parts = (roles.train, roles.stopping, roles.calibrating)
        trained_on, held_out = self.pastes(_without_calibration(bench, roles))
        # The last part is seen uncropped, since the threshold has to hold for images as they come.
        views = [
            math.ceil(self.samples / len(roles.train)),
            math.ceil(HELD_OUT * self.samples / len(roles.stopping)),
            1,
        ]
        total = 2 * sum(len(part) * count for part, count in zip(parts, views, strict=True))
        bench.victim.to(bench.trainer.device)
        with progress_bar("Collecting attributes", total, "image", show=bench.trainer.enable_progress_bar) as bar:
            for_training, for_stopping, for_threshold = (
                paired_curves(tap, ensemble, *inputs, bench.seed, bar)
                for inputs in zip(parts, (trained_on, held_out, held_out), views, strict=True)
            )

        seed = int(random_stream(bench.seed, "detector").integers(2**63))
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            network = detector_network(len(ensemble.attributes))
        epochs = DetectorTraining(network, self.learning_rate).learn(
            *(_labelled(for_training), _labelled(for_stopping)),
            batch_size=self.batch_size,
            max_epochs=self.epochs,
            patience=self.patience,
            seed=seed,
        )
        about = made_for(tap, ensemble) | {
            "response": bench.victim.response().tolist(),
            "validation_photographs": len(roles.calibration),
            **training_record(example for part in parts for example in part),
        }
        detector = Detector(network.double(), {}, about)
        scores = {name: detector.scores(for_threshold[:, 0, n]) for n, name in enumerate([CLEAN, ATTACKED])}
        detector.validation.update(scores | roles.picture_scores(detector, tap))
        return detector, epochs


def _without_calibration(bench: Workbench, roles: Roles) -> Workbench:
    return replace(bench, examples=roles.train + roles.stopping)


def _labelled(pairs: np.ndarray) -> TensorDataset:
    curves = normalised(pairs).flatten(0, 2)
    return TensorDataset(curves, torch.arange(len(curves)) % 2)
