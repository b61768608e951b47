"""Normalised mean average precision (nmAP): COCO's mAP at an IoU of 0.5, with the clean boxes as the truth.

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


def nmaps(rows: pd.DataFrame, *, with_interval: bool) -> pd.DataFrame:
    """Return one row per metric, over `rows`, which are the effective attacks of one group."""
    sources = rows.source.tolist() if with_interval else None
    estimates = [nmap(rows.clean_boxes.tolist(), rows[column].tolist(), sources) for column in METRICS.values()]
    return pd.DataFrame(estimates, columns=ESTIMATE).assign(metric=list(METRICS)).astype({"n": "Int64"})


def nmap(
    truth: Sequence[StoredBoxes], found: Sequence[StoredBoxes], sources: Sequence[str] | None = None
) -> list[float]:
    """Return the ESTIMATE. With `sources`, the interval is a bootstrap's over those photographs."""
    if not truth:
        return [np.nan] * len(ESTIMATE)
    over = scorer(truth, found)
    value = over(np.arange(len(truth)))
    groups = list(pd.Series(range(len(truth))).groupby(np.array(sources)).indices.values()) if sources else []
    draws: Any = random_stream("nmAP").integers(len(groups), size=(RESAMPLES, len(groups))) if groups else []
    resampled = [over(np.concatenate([groups[index] for index in draw])) for draw in draws]
    low, high = np.quantile(resampled or [value], [0.025, 0.975])
    # A sample with no variation, as when every image scores 1, does not bound the rate of those that would not.
    return [value, *([np.nan] * 2 if high - low < 1e-9 else [min(low, value), max(high, value)]), len(truth)]


def scorer(truth: Sequence[StoredBoxes], found: Sequence[StoredBoxes]) -> Callable[[np.ndarray], float]:
    """Match the boxes once, and return a function from any images' positions to their nmAP."""
    with contextlib.redirect_stdout(io.StringIO()):  # The library reports every stage.
        scoring = COCOeval(_coco(truth), _coco(found), "bbox")
        settings = scoring.params
        settings.iouThrs, settings.maxDets = np.array([MATCHING_IOU]), [10**6]
        settings.areaRng, settings.areaRngLbl = settings.areaRng[:1], settings.areaRngLbl[:1]
        scoring.evaluate()
    matches = np.array(scoring.evalImgs, object).reshape(-1, len(truth))

    def over(images: np.ndarray) -> float:
        scoring.params.imgIds = scoring._paramsEval.imgIds = list(range(len(images)))
        scoring.evalImgs = list(matches[:, images].flat)
        with contextlib.redirect_stdout(io.StringIO()):
            scoring.accumulate()
        return float(scoring.eval["precision"][scoring.eval["precision"] >= 0].mean())

    return over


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
    shape = {"bbox": [box["left"], box["top"], width, height], "area": width * height, "iscrowd": 0}
    return shape | {"category_id": int(box["class"]), "score": box["score"]}
