"""A detector against annotated objects: COCO's AP50 and mAP, and recall by the object's size."""

from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from patchsweep.metrics.intervals import ESTIMATE, rates
from patchsweep.metrics.precision import Matches, StoredBoxes, estimates
from patchsweep.metrics.records import CELL, read_records
from patchsweep.metrics.summary import AS_TRAINED, Tables, axes_of
from patchsweep.runtime import layout
from patchsweep.transforms.boxes import CORNERS, FIELDS, MATCHING_IOU

IN_INPUT = [f"input_{side}" for side in FIELDS[CORNERS]]
COCO_IOUS = np.linspace(0.5, 0.95, 10).tolist()
# COCO's limits on an object's area in its photograph.
SIZES = {"small": (0, 32**2), "medium": (32**2, 96**2), "large": (96**2, np.inf)}


def annotated_metrics(folder: Path) -> Tables:
    """Return the figures per target, and their means over the targets."""
    objects = pd.read_parquet(folder / layout.ANNOTATIONS)
    images = read_records(folder / layout.RECORDS, ["image", "source"]).drop_duplicates("image").astype(str)
    images = images.sort_values("image")  # pycocotools breaks ties between scores by the order of the images.
    rows = pd.concat([_precisions(folder, objects, images), _recalls(folder, objects, images)], ignore_index=True)
    rows = rows.astype({"target": float, "n": "Int64"})
    if rows.target.nunique() <= 1:
        return rows, rows
    return rows, rows.groupby(["patch", "cells", *CELL, "metric"], dropna=False, sort=False).value.mean().reset_index()


def _by_image(boxes: pd.DataFrame, images: pd.DataFrame) -> list[StoredBoxes]:
    lists: dict[str, list[Any]] = {name: [] for name in images.image}
    for box in boxes.to_dict("records"):
        lists[box["image"]].append(box)
    return list(lists.values())


def _precisions(folder: Path, objects: pd.DataFrame, images: pd.DataFrame) -> pd.DataFrame:
    truth, sources = _by_image(objects, images), images.source.tolist()
    detections = pd.read_parquet(folder / layout.DETECTIONS)

    def scored(patch: str, of: float, target: float) -> list[list[Any]]:
        """Score the boxes under the patch for the class `of`, for the class `target` or else for all."""
        boxes = detections[(detections.patch == patch) & (pd.isna(of) | (detections.target == of))]
        classes, suffix = (None, "_all") if pd.isna(target) else ([int(target)], "")
        # Resampling all the classes would take longer than the test.
        figures = estimates(Matches(truth, _by_image(boxes, images), COCO_IOUS, classes), sources if classes else None)
        state = "clean" if patch == "clean" else "attacked"
        return [[f"{state}_{name}{suffix}", *one] for name, one in zip(("ap50", "map"), figures, strict=True)]

    def table(rows: list[list[Any]], patch: str, target: float) -> pd.DataFrame:
        if pd.isna(target):  # A patch for any class has them all as its target.
            rows = rows + [[metric.removesuffix("_all"), *estimate] for metric, *estimate in rows]
        return pd.DataFrame(rows, columns=["metric", *ESTIMATE]).assign(patch=patch, target=target, cells=AS_TRAINED)

    tables, clean_of_all = [], scored("clean", np.nan, np.nan)
    attacks = read_records(folder / layout.RECORDS, ["target", "patch"]).drop_duplicates()
    for target, kinds in attacks.groupby("target", dropna=False, sort=False).patch:
        has_class = not pd.isna(target)
        tables.append(table((scored("clean", np.nan, target) if has_class else []) + clean_of_all, "trained", target))
        own = {
            kind: table(
                (scored(kind, target, target) if has_class else []) + scored(kind, target, np.nan), kind, target
            )
            for kind in kinds
            if kind != "worst"
        }
        tables += own.values()
        if "worst" in set(kinds):
            both = pd.concat([own[kind] for kind in ("trained", "aware") if kind in own]).sort_values("value")
            tables.append(both.drop_duplicates("metric").sort_index().assign(patch="worst"))
    return pd.concat(tables)


def _recalls(folder: Path, objects: pd.DataFrame, images: pd.DataFrame) -> pd.DataFrame:
    """Count the objects that a box of their class matches at the victim's own threshold, in every cell."""
    objects = objects.merge(images).assign(area=lambda box: (box.right - box.left) * (box.bottom - box.top))
    # In the order in which Matches numbers them, and in the pixels of the records' boxes.
    objects = (
        images[["image"]].merge(objects).assign(**{s.removeprefix("input_"): lambda t, s=s: t[s] for s in IN_INPUT})
    )
    truth, tables = _by_image(objects, images), []

    def recall(found: pd.Series, target: float, name: str) -> pd.DataFrame:
        classes = None if pd.isna(target) else [int(target)]
        is_found = objects.index.isin(Matches(truth, found.tolist(), [MATCHING_IOU], classes).found())
        counts = ~objects.ignored & (pd.isna(target) | (objects["class"] == target))
        groups = {name: counts} | {f"{name}_{s}": counts & objects.area.between(*SIZES[s], "left") for s in SIZES}
        rows = (objects[["source"]].assign(metric=m, eligible=own, success=own & is_found) for m, own in groups.items())
        return rates(pd.concat(rows), ["metric"])

    for kind in read_records(records := folder / layout.RECORDS, ["patch"]).patch.unique():
        columns = ["image", "target", *CELL, "boxes", "clean_defended_boxes"]
        rows = read_records(records, columns, [("patch", "=", kind)]).astype({"image": str})
        rows["cells"] = axes_of(rows)
        for values, group in rows.groupby(by := ["target", "cells", *CELL], dropna=False, observed=True, sort=False):
            about = dict(zip(by, values, strict=True)) | {"patch": kind}
            group = group.set_index("image").loc[images.image]
            attacked = group.boxes.where(group.boxes.notna(), group.clean_defended_boxes)
            tables.append(recall(attacked, about["target"], "recall").assign(**about))
            if kind == "trained" and about["cells"] == AS_TRAINED:
                tables.append(recall(group.clean_defended_boxes, about["target"], "clean_recall").assign(**about))
    return pd.concat(tables)
