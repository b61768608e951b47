"""COCO's average precision, through pycocotools, and nmAP: its mean at an IoU of 0.5 against the clean boxes.

The clean boxes score 1 against themselves, so the Saliuitl paper's division by that figure changes nothing.
"""

import contextlib
import io
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pandas as pd
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from patchsweep.metrics.intervals import ESTIMATE
from patchsweep.runtime.hashing import random_stream
from patchsweep.transforms.boxes import MATCHING_IOU

METRICS = {"adversarial_nmap": "boxes", "clean_nmap": "clean_defended_boxes"}
COLUMNS = ["clean_boxes", *METRICS.values()]
RESAMPLES = 200
# An image's boxes as the records hold them.
StoredBoxes = Sequence[dict[str, float]]


def nmaps(rows: pd.DataFrame, target: int | None, *, with_interval: bool) -> pd.DataFrame:
    """Return one row per metric, over `rows`, which are the effective attacks of one group."""
    sources, truth = rows.source.tolist() if with_interval else None, rows.clean_boxes.tolist()
    results = {metric: nmap(truth, rows[column].tolist(), sources) for metric, column in METRICS.items()}
    if target is not None:
        for metric, column in METRICS.items():
            results[metric.replace("nmap", "nap")] = nmap(truth, rows[column].tolist(), sources, [target])
    table = pd.DataFrame(list(results.values()), columns=ESTIMATE)
    return table.assign(metric=list(results)).astype({"n": "Int64"})


def nmap(
    truth: Sequence[StoredBoxes],
    found: Sequence[StoredBoxes],
    sources: Sequence[str] | None = None,
    classes: Sequence[int] | None = None,
) -> list[float]:
    """Return the ESTIMATE. With `sources`, the interval is a bootstrap's over those photographs."""
    if not truth:
        return [np.nan] * len(ESTIMATE)
    return estimates(Matches(truth, found, [MATCHING_IOU], classes), sources)[0]


def scorer(truth: Sequence[StoredBoxes], found: Sequence[StoredBoxes]) -> Callable[[np.ndarray], float]:
    """Match the boxes once, and return a function from any images' positions to their nmAP."""
    matches = Matches(truth, found, [MATCHING_IOU])
    return lambda images: float(matches.average_precision(images)[0])


class Matches:
    """The boxes of some images, matched once at each of `ious`. The classes are by default those of the truth."""

    def __init__(
        self,
        truth: Sequence[StoredBoxes],
        found: Sequence[StoredBoxes],
        ious: Sequence[float],
        classes: Sequence[int] | None = None,
    ) -> None:
        with contextlib.redirect_stdout(io.StringIO()):  # The library reports every stage.
            self._scoring = COCOeval(_coco(truth), _coco(found), "bbox")
            settings = self._scoring.params
            settings.iouThrs, settings.maxDets = np.array(ious), [10**6]
            settings.areaRng, settings.areaRngLbl = settings.areaRng[:1], settings.areaRngLbl[:1]
            settings.catIds = list(classes or settings.catIds)
            self._scoring.evaluate()
        self.images = len(truth)
        self._matches = np.array(self._scoring.evalImgs, object).reshape(-1, self.images)

    def average_precision(self, images: np.ndarray) -> np.ndarray:
        """Return the mean over the classes at the first IoU and over all IoUs, for the images at these positions."""
        scoring = self._scoring
        scoring.params.imgIds = scoring._paramsEval.imgIds = list(range(len(images)))
        scoring.evalImgs = list(self._matches[:, images].flat)
        with contextlib.redirect_stdout(io.StringIO()):
            scoring.accumulate()
        precision = scoring.eval["precision"]  # It is -1 for a class that has no object.
        if not (known := precision[:, precision[0] >= 0]).size:
            return np.full(2, np.nan)
        return np.array([known[0].mean(), known.mean()])

    def found(self) -> list[int]:
        """Return the positions, among all the true boxes, of those that have a match at the first IoU."""
        rows = (row for row in self._matches.flat if row)
        return [n - 1 for row in rows for n, match in zip(row["gtIds"], row["gtMatches"][0], strict=True) if match]


def estimates(matches: Matches, sources: Sequence[str] | None) -> list[list[float]]:
    """Return an ESTIMATE for each value of `average_precision`. With `sources`, it has a bootstrap's interval."""
    values = matches.average_precision(np.arange(matches.images))
    if np.isnan(values[0]):
        return [[np.nan] * len(ESTIMATE)] * 2
    groups = list(pd.Series(range(matches.images)).groupby(np.array(sources)).indices.values()) if sources else []
    draws: Any = random_stream("nmAP").integers(len(groups), size=(RESAMPLES, len(groups))) if groups else []
    resampled = [matches.average_precision(np.concatenate([groups[index] for index in draw])) for draw in draws]
    # A sample with no variation, as when every image scores 1, does not bound the rate of those that would not.
    return [
        [value, *([np.nan] * 2 if high - low < 1e-9 else [min(low, value), max(high, value)]), matches.images]
        for value, low, high in zip(values, *np.nanquantile(resampled or [values], [0.025, 0.975], axis=0), strict=True)
    ]


def _coco(images: Sequence[StoredBoxes]) -> COCO:
    boxes = [(image, box) for image, own in enumerate(images) for box in own]
    coco = COCO()
    coco.dataset = {
        "images": [{"id": image} for image in range(len(images))],
        "categories": [{"id": index} for index in {int(box["class"]) for _, box in boxes}],
        # COCO reads the id 0 as no match.
        "annotations": [_annotation(box) | {"id": n, "image_id": image} for n, (image, box) in enumerate(boxes, 1)],
    }
    coco.createIndex()
    return coco


def _annotation(box: dict[str, float]) -> dict[str, Any]:
    width, height = box["right"] - box["left"], box["bottom"] - box["top"]
    shape = {
        "bbox": [box["left"], box["top"], width, height],
        "area": width * height,
        "iscrowd": int(box.get("ignored", 0)),
    }
    return shape | {"category_id": int(box["class"]), "score": box.get("score", 1)}
