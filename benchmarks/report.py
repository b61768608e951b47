"""Time and peak memory of a report over the rotation study's 600 patches × 512 images × 11 cells, and over a tenth."""

import shutil
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import torch

from benchmarks.common import measured_command
from patchsweep.metrics.records import SCHEMA, write_records
from patchsweep.runtime import layout
from patchsweep.runtime.files import read_json, write_json
from patchsweep.transforms.patch import Patch

IMAGES, STEPS, BATCH = 512, 500, 16
ANGLES = [None, *range(-144, 181, 36)]


def records(targets: int, random: np.random.Generator) -> Iterator[pa.Table]:
    """Random outcomes, with the grey and noise controls in every cell, as a real job has them."""
    for start in range(0, IMAGES, BATCH):
        axes = [ANGLES, ["trained", "grey", "noise"], range(targets), [f"{start + n}.jpg" for n in range(BATCH)]]
        rows = pd.MultiIndex.from_product(axes, names=["test_rotation", "patch", "target", "image"]).to_frame(False)
        prediction = rows.target.where(random.random(len(rows)) < (rows.patch == "trained") * 0.6, 999)
        clean = dict.fromkeys(["label", "clean_prediction", "clean_defended_prediction"], 999)
        placed = {name: random.random(len(rows), "float32") for name in ("x", "y", "angle", "scale")}
        rows = rows.assign(
            source=rows.image, prediction=prediction, undefended_prediction=prediction, **clean, **placed
        )
        rows = rows.assign(eligible=True, success=prediction == rows.target)
        empty = {field.name: pa.nulls(len(rows), field.type) for field in SCHEMA}
        yield pa.table(empty | {name: pa.array(rows[name], SCHEMA.field(name).type) for name in rows}, schema=SCHEMA)


def enlarged(small: Path, folder: Path, targets: int) -> None:
    shutil.copytree(small, folder)
    random = np.random.default_rng(0)
    for job in sorted(folder.glob("[0-9]")):
        write_records(job / layout.RECORDS, records(targets, random))
        steps = pd.MultiIndex.from_product([range(targets), range(1, STEPS + 1)], names=["target", "step"])
        curves = pd.DataFrame(random.random((len(steps), 2), "float32"), steps, ["loss", "success"])
        curves.reset_index().assign(patch="trained").to_parquet(job / layout.HISTORY)
        patch = Patch.load(job / layout.patch_file(0))
        for target in range(targets):
            noise = torch.from_numpy(random.integers(0, 256, patch.pixels.shape, "uint8"))
            replace(patch, pixels=noise).save(job / layout.patch_file(target))
        named = [{"index": index, "name": f"class {index}"} for index in range(targets)]
        description = read_json(job / layout.DESCRIPTION) | {"targets": named, "test_images": IMAGES}
        write_json(job / layout.DESCRIPTION, description)


def main() -> None:
    brief = ["victim=resnet18", "target.classes=[0]", "attack.steps=1", "test.images=4", "logger=none"]
    for jobs in (6, 1):
        with tempfile.TemporaryDirectory() as name:
            folder, ranges = Path(name), f"transform.rotation_max=range({jobs})"
            measured_command(folder, "experiment=rotation", ranges, *brief, "hydra.sweep.dir=small")
            for patches in (60, 600):
                enlarged(folder / "small", folder / str(patches), patches // jobs)
                seconds, peak = measured_command(folder, "task=report", f"report.runs={patches}", "hydra.run.dir=out")
                page = (folder / "out" / layout.PAGE).stat().st_size / 2**20
                print(f"{patches} patches in {jobs} job(s): {seconds:.1f} s, {peak:.0f} MB, a page of {page:.1f} MB")


if __name__ == "__main__":
    main()
