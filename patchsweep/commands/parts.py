"""Joining the parts of a job, which each had some of its targets, into the folder that one process would write."""

import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from patchsweep.metrics.records import write_records
from patchsweep.runtime import layout, manifest
from patchsweep.runtime.files import read_json, write_json

# Rows of parts that differ in these would not be one measurement.
AGREED = ("weights", "preprocessing", "images", "precision", "defense", "tuning")
GATHERED = ("targets", "efforts", "notes", "warnings")


def join_parts(parts: Sequence[Path], folder: Path) -> None:
    with manifest.publishing(folder) as draft:
        _join(parts, draft)


def _join(parts: Sequence[Path], folder: Path) -> None:
    """Merge the parts' files. The examples, the timings and the fitted defense are the first part's."""
    first, *others = descriptions = [read_json(part / layout.DESCRIPTION) for part in parts]
    if differing := [key for key in AGREED if any(other[key] != first[key] for other in others)]:
        raise RuntimeError(
            f"The job's parts differ in {', '.join(differing)}, so files or hardware changed between them. "
            "Run the command again; on mixed GPUs, set a trainer.precision that all of them have."
        )
    saved = (layout.DETECTOR, layout.DEFENSE)
    for name in (*saved, *map(layout.victim_note, saved), layout.EPOCHS, layout.COSTS):
        if (parts[0] / name).exists():
            shutil.copyfile(parts[0] / name, folder / name)
    shutil.copytree(parts[0] / layout.EXAMPLES, folder / layout.EXAMPLES, dirs_exist_ok=True)
    for path in (path for part in parts for path in part.iterdir() if layout.PATCH_FILE.fullmatch(path.name)):
        shutil.copyfile(path, folder / path.name)
    if histories := [pd.read_parquet(path) for part in parts if (path := part / layout.HISTORY).exists()]:
        pd.concat(histories, ignore_index=True).to_parquet(folder / layout.HISTORY)
    write_records(folder / layout.RECORDS, _records(parts))

    gathered = {key: [item for description in descriptions for item in description[key]] for key in GATHERED}
    distinct = {key: list(dict.fromkeys(gathered[key])) for key in ("notes", "warnings")}
    write_json(folder / layout.DESCRIPTION, first | gathered | distinct)


def _records(parts: Sequence[Path]) -> Iterator[pa.Table]:
    for part in parts:
        with pq.ParquetFile(part / layout.RECORDS) as file:
            yield from map(file.read_row_group, range(file.num_row_groups))
