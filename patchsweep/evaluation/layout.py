"""The files of a sweep's folder and of each job's. docs/outputs.md describes them."""

from pathlib import Path

PLAN = "sweep.json"
STATUS = "status.json"
DESCRIPTION = "job.json"
RECORDS = "records.parquet"
HISTORY = "history.parquet"


def patch_file(target: int) -> str:
    return f"patch-{target}.png"


def clear_job(folder: Path) -> None:
    """Remove what an earlier job in this folder wrote, so that none of it passes for the new job's."""
    patches = (path for path in folder.glob("patch-*.png") if path.stem.removeprefix("patch-").isdigit())
    for path in [*patches, *(folder / name for name in (DESCRIPTION, RECORDS, HISTORY))]:
        path.unlink(missing_ok=True)
