"""The files of a sweep's folder and of each job's. docs/outputs.md describes them."""

import re
import shutil
from pathlib import Path

PLAN = "sweep.json"
STATUS = "status.json"
PARTS = "parts"
PART_STATUS = "part.json"
LOCK = ".lock"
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
FIGURE_FILE = re.compile(
    r"((rotation|scale|location|joint|sweep)-(grid|curves|groups|defense)|as-trained|(detector-)?training"
    r"|obtrusiveness(-classes|-defense)?|tradeoff|stages|stealth(-defenses)?|cost|translucent|gamma)(-\d+)?\.png"
)
TABLE_FILE = re.compile(r"(summary|pooled|tradeoff|cost|stealth|location-groups|accuracy)\.csv|table[12]\.(csv|md|tex)")
# What a kill leaves of a file that files.replacing was writing.
PARTIAL_FILE = re.compile(r"\.[0-9a-f]{32}\..+")
# Tells a job which sweep it belongs to.
SWEEP_VARIABLE = "PATCHSWEEP_SWEEP"


def patch_file(target: int, kind: str = "trained") -> str:
    return f"{'patch' if kind == 'trained' else kind}-{target}.png"


def clear_job(folder: Path) -> None:
    """Remove what an earlier job in this folder wrote, so that none of it passes for the new job's.

    UNTARGETED_PATCH and VICTIM stay until they are replaced, because users give their own files such names.
    """
    patches = [
        path for path in folder.iterdir() if PATCH_FILE.fullmatch(path.name) or PARTIAL_FILE.fullmatch(path.name)
    ]
    masks = [path for path in folder.glob(f"{MASKS}/*") if MASK_FILE.fullmatch(path.name)]
    for path in [
        *patches,
        *masks,
        *(folder / name for name in (DESCRIPTION, RECORDS, HISTORY, EPOCHS, COSTS, DETECTOR, SCAN, BOXES)),
    ]:
        path.unlink(missing_ok=True)


def clear_report(folder: Path) -> None:
    """Remove what an earlier sweep wrote beside its jobs."""
    for path in folder.iterdir():
        if path.name == PAGE or any(kind.fullmatch(path.name) for kind in (FIGURE_FILE, TABLE_FILE, PARTIAL_FILE)):
            path.unlink()
    for path in folder.glob(f"{PARTS}/{'[0-9a-f]' * 32}"):
        shutil.rmtree(path, ignore_errors=True)
