"""MAITE's data sets going in, and a patch and a defended model coming out, under MAITE's own evaluation."""

import numpy as np
import pytest
from maite.protocols import image_classification as classification
from maite.protocols import object_detection as detection
from maite.tasks import evaluate
from PIL import Image

import patchsweep
from patchsweep.errors import InputError
from patchsweep.maite import Detections, Model, PatchAugmentation
from tests.detectors import CELL

pytestmark = pytest.mark.command
QUIET = {"test": "as_trained", "trainer.enable_progress_bar": False, "trainer.accelerator": "cpu"}


class Dataset:
    def __init__(self, images, targets, names):
        self.images, self.targets, self.metadata = images, targets, {"id": "own", "index2label": names}

    def __len__(self):
        return len(self.images)

    def __getitem__(self, index):
        return self.images[index], self.targets[index], {"id": index}


class Mean:
    def __init__(self, score):
        self.score, self.metadata = score, {"id": "mean"}

    def reset(self):
        self.scores = []

    def update(self, predictions, targets, _metadata):
        self.scores += map(self.score, predictions, targets, strict=True)

    def compute(self):
        return {"mean": np.mean(self.scores)}


def test_a_classifier_goes_through_maite(tiny_model, tiny_images, tmp_path):
    one_hot = np.eye(5)[tiny_model(tiny_images).argmax(dim=1)]
    dataset = Dataset((tiny_images * 255).round().byte().numpy(), one_hot, dict(enumerate("abcde")))
    keys = QUIET | {"target": "none", "attack.steps": 150, "transform.scale_min": 0.5, "transform.scale_max": 0.6}
    result = patchsweep.evaluate(tiny_model, dataset, settings=keys)
    assert result.summary.query("metric == 'clean_accuracy'").value.item() == 1

    [patch] = result.patches
    accuracy = Mean(lambda scores, target: scores.argmax() == target.argmax())
    for defense in ("none", lambda images: images.clamp(0, 1)):
        model = Model(patchsweep.fit_defense(tiny_model, dataset, defense=defense, store=tmp_path))
        augmentation = PatchAugmentation(patch, model=model)
        assert isinstance(dataset, classification.Dataset) and isinstance(model, classification.Model)
        assert isinstance(augmentation, classification.Augmentation)
        clean, attacked, alone = (
            evaluate(model=model, dataset=dataset, metric=accuracy, augmentation=one, batch_size=size)[0]["mean"]
            for one, size in ((None, 8), (augmentation, 8), (augmentation, 1))
        )
        assert clean == 1 and attacked == alone < 0.6


def test_a_classifiers_scores_take_a_data_sets_own_numbers(tiny_model, tiny_images, tmp_path):
    named = {"victim.class_names": list("abcde")}
    defended = patchsweep.fit_defense(tiny_model, tiny_images, defense="none", store=tmp_path, settings=named)
    own = np.argmax(Model(defended)(tiny_images), axis=1)
    scores = np.array(Model(defended, {0: "b", 1: "a"})(tiny_images))
    assert set(own) == {1, 3} and scores.shape[1] == 3 and (scores.argmax(axis=1) == np.where(own == 1, 0, 2)).all()


def test_a_detector_goes_through_maite(colour_files, tmp_path):
    # Twice the victim's size, and with other class numbers than its own.
    images = [
        np.array(Image.open(colour_files / f"train/{n}.png").resize((192, 192))).transpose(2, 0, 1) for n in range(24)
    ]
    corners = (2 * (np.array([[-8, -14, 24, 30]]) + CELL * np.array([1 + n % 2, 1 + n % 4] * 2)) for n in range(24))
    dataset = Dataset(images, [Detections(box, np.array([5]), np.ones(1)) for box in corners], {5: "person"})
    victim = {"cfg": colour_files / "colour.cfg", "checkpoint": colour_files / "colour.weights"}
    keys = {"victim": victim | {"class_names": colour_files / "colour.names"}}
    sizes = {"attack.steps": 30, "transform.scale_min": 0.3, "transform.scale_max": 0.3}
    result = patchsweep.evaluate("darknet", dataset, settings=keys | QUIET | sizes)
    figures = result.summary.query("patch == 'trained'").set_index("metric").value
    assert figures["clean_ap50"] == pytest.approx(1) and figures["recall"] == 0

    [patch] = result.patches
    model = Model(
        patchsweep.fit_defense("darknet", dataset, defense="none", store=tmp_path, settings=keys), {5: "person"}
    )
    assert model(images[1:2])[0].labels.tolist() == [5]  # That image also shows a car.
    assert isinstance(model, detection.Model) and isinstance(dataset, detection.Dataset)
    found = Mean(lambda own, target: bool((np.abs(own.boxes - target.boxes).max(axis=1) < 1).any()))
    rates = [
        evaluate(model=model, dataset=dataset, metric=found, augmentation=one, batch_size=4)[0]["mean"]
        for one in (None, PatchAugmentation(patch, label=5))
    ]
    assert rates == [1, 0]
    with pytest.raises(InputError, match="Give label"):
        evaluate(model=model, dataset=dataset, augmentation=PatchAugmentation(patch))
