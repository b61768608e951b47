"""The files of a sweep's folder and of each job's. docs/outputs.md describes them."""

import re
from pathlib import Path

PLAN = "sweep.json"
STATUS = "status.json"
DESCRIPTION = "job.json"
RECORDS = "records.parquet"
HISTORY = "history.parquet"
EPOCHS = "epochs.parquet"
COSTS = "costs.parquet"
EXAMPLES = "examples"
UNTARGETED_PATCH = "patch.png"
DETECTOR = "detector.safetensors"
VICTIM = "victim.safetensors"
SCAN = "scan.csv"
BOXES = "boxes.csv"
MASKS = "masks"
PAGE = "report.html"
PATCH_FILE = re.compile(r"(patch|opaque)-\d+\.png")
MASK_FILE = re.compile(r"row-\d+\.png")


def patch_file(target: int, kind: str = "trained") -> str:
    return f"{'patch' if kind == 'trained' else kind}-{target}.png"


def clear_job(folder: Path) -> None:
    """Remove what an earlier job in this folder wrote, so that none of it passes for the new job's.

    UNTARGETED_PATCH and VICTIM stay until they are replaced, because users give their own files such names.
    """
    patches = [path for path in folder.iterdir() if PATCH_FILE.fullmatch(path.name)]
    masks = [path for path in folder.glob(f"{MASKS}/*") if MASK_FILE.fullmatch(path.name)]
    for path in [
        *patches,
        *masks,
        *(folder / name for name in (DESCRIPTION, RECORDS, HISTORY, EPOCHS, COSTS, DETECTOR, SCAN, BOXES)),
    ]:
        path.unlink(missing_ok=True)
