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

from patchsweep.attacks.ascent import METHOD_VERSION as ATTACK_VERSION
from patchsweep.attacks.fitting import METHOD_VERSION as PATCH_VERSION
from patchsweep.attacks.hiding import HidingAttack
from patchsweep.conf import defaults_of
from patchsweep.data.splits import Splits, by_photograph, training_record
from patchsweep.defenses.saliuitl.calibration import DetectorSplits
from patchsweep.defenses.saliuitl.detector import ATTACKED, CLEAN, Detector, made_for
from patchsweep.defenses.saliuitl.ensemble import Ensemble
from patchsweep.defenses.saliuitl.network import DetectorTraining, detector_network, normalised
from patchsweep.defenses.saliuitl.own_attacks import HELD_OUT, OwnAttacks
from patchsweep.defenses.saliuitl.samples import paired_curves
from patchsweep.errors import InputError
from patchsweep.runtime import layout
from patchsweep.runtime.devices import seeded
from patchsweep.runtime.files import write_tensors
from patchsweep.runtime.hashing import digest, random_stream
from patchsweep.runtime.settings import Runtime
from patchsweep.runtime.store import Entry, locked
from patchsweep.schema import qualified_name
from patchsweep.tasks import DETECTION
from patchsweep.victims.base import Victim
from patchsweep.victims.features import FeatureExtractor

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

    def check(self, victim: Victim, splits: Splits, runtime: Runtime) -> None:
        if (photographs := len(by_photograph(splits.train))) < 2 or not splits.validation:
            raise InputError(
                f"The split leaves the detector {photographs} training photographs and {len(splits.validation)} "
                "validation images, and it needs 2 and 1 at the very least. Add images, or raise "
                "data.validation_fraction."
            )
        roles = self._roles(splits)
        self.check_attacks(victim, roles.train + roles.stopping, runtime)

    def _roles(self, splits: Splits) -> DetectorSplits:
        roles, most = DetectorSplits.of(splits.train, splits.validation), max(self.samples, self.attacks)
        return replace(roles, train=roles.train[:most], stopping=roles.stopping[: math.ceil(HELD_OUT * most)])

    def fit(
        self, extractor: FeatureExtractor, ensemble: Ensemble, splits: Splits, runtime: Runtime
    ) -> tuple[Detector, pd.DataFrame]:
        """Return the detector and its epochs, read back from the store so that a first run and a repeat agree."""
        victim, roles = extractor.victim, self._roles(splits)
        recipe = made_for(extractor, ensemble) | {
            "method": [METHOD_VERSION, ATTACK_VERSION],
            "training": self.model_dump(mode="json"),
            "victim": victim.fingerprint,
            "images": digest(
                [[example.identity for example in part] for part in (roles.train, roles.stopping, *roles.calibration)]
            ),
            "seed": runtime.seed,
            "precision": runtime.trainer.arithmetic,
        }
        if victim.task is DETECTION:
            hiding = defaults_of(qualified_name(HidingAttack))
            recipe["universal"] = [PATCH_VERSION, {key: hiding[key] for key in hiding.keys() - {"_target_", "loss"}}]
        entry = Entry(runtime.store, "detectors", recipe)
        with locked([entry]):
            is_stored = entry.is_intact()
            log.info("Detector: %s", "from the store" if is_stored else "to fit")
            if not is_stored:
                detector, epochs = self._learn(extractor, ensemble, roles, runtime)
                with entry.writing() as folder:
                    write_tensors(folder / layout.DETECTOR, detector.tensors(), detector.about)
                    epochs.assign(stage="detector").to_parquet(folder / layout.EPOCHS)
        return Detector.load(entry.folder / layout.DETECTOR), pd.read_parquet(entry.folder / layout.EPOCHS)

    def _learn(
        self, extractor: FeatureExtractor, ensemble: Ensemble, roles: DetectorSplits, runtime: Runtime
    ) -> tuple[Detector, pd.DataFrame]:
        victim, parts = extractor.victim, (roles.train, roles.stopping, roles.calibrating)
        trained_on, held_out = self.pastes(victim, roles.train + roles.stopping, runtime)
        # The last part is seen uncropped, since the threshold has to hold for images as they come.
        views = [
            math.ceil(self.samples / len(roles.train)),
            math.ceil(HELD_OUT * self.samples / len(roles.stopping)),
            1,
        ]
        total = 2 * sum(len(part) * count for part, count in zip(parts, views, strict=True))
        victim.to(runtime.trainer.device)
        with runtime.progress("Collecting attributes", total) as bar:
            for_training, for_stopping, for_threshold = (
                paired_curves(extractor, ensemble, *inputs, runtime.seed, bar)
                for inputs in zip(parts, (trained_on, held_out, held_out), views, strict=True)
            )

        seed = int(random_stream(runtime.seed, "detector").integers(2**63))
        with seeded(seed):
            network = detector_network(len(ensemble.attributes))
        epochs = DetectorTraining(network, self.learning_rate).learn(
            *(_labelled(for_training), _labelled(for_stopping), runtime.trainer.on_cpu()),
            batch_size=self.batch_size,
            max_epochs=self.epochs,
            patience=self.patience,
            seed=seed,
        )
        about = made_for(extractor, ensemble) | {
            "response": victim.response().tolist(),
            "validation_photographs": len(roles.calibration),
            **training_record(example for part in parts for example in part),
        }
        detector = Detector(network.double(), {}, about)
        scores = {name: detector.scores(for_threshold[:, 0, n]) for n, name in enumerate([CLEAN, ATTACKED])}
        detector.validation.update(scores | roles.picture_scores(detector, extractor))
        return detector, epochs


def _labelled(pairs: np.ndarray) -> TensorDataset:
    curves = normalised(pairs).flatten(0, 2)
    return TensorDataset(curves, torch.arange(len(curves)) % 2)
