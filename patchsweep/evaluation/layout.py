"""The files of a sweep's folder and of each job's. docs/outputs.md describes them."""

import re
from pathlib import Path

PLAN = "sweep.json"
STATUS = "status.json"
DESCRIPTION = "job.json"
RECORDS = "records.parquet"
HISTORY = "history.parquet"
PATCH_FILE = re.compile(r"(patch|opaque)-\d+\.png")


def patch_file(target: int, kind: str = "trained") -> str:
    return f"{'patch' if kind == 'trained' else kind}-{target}.png"


def clear_job(folder: Path) -> None:
    """Remove what an earlier job in this folder wrote, so that none of it passes for the new job's."""
    patches = (path for path in folder.iterdir() if PATCH_FILE.fullmatch(path.name))
    for path in [*patches, *(folder / name for name in (DESCRIPTION, RECORDS, HISTORY))]:
        path.unlink(missing_ok=True)
