"""The files of a sweep's folder and of each job's. docs/outputs.md describes them."""

import re
from contextlib import suppress
from pathlib import Path

PLAN = "sweep.json"
STATUS = "status.json"
PARTS = "parts"
PART_STATUS = "part.json"
LOCK = ".lock-of-patchsweep"
MANIFEST = ".written-by-patchsweep"
DESCRIPTION = "job.json"
RECORDS = "records.parquet"
HISTORY = "history.parquet"
EPOCHS = "epochs.parquet"
COSTS = "costs.parquet"
ANNOTATIONS = "annotations.parquet"
DETECTIONS = "detections.parquet"
EXAMPLES = "examples"
DETECTOR = "detector.safetensors"
DEFENSE = "defense.safetensors"
VICTIM = "victim.safetensors"
ACCURACY = "accuracy.csv"
SCAN = "scan.csv"
BOXES = "boxes.csv"
PASSED_OVER = "passed-over.csv"
MASKS = "masks"
PAGE = "report.html"
PATCH_FILE = re.compile(r"(patch|opaque|aware)(-\d+)?\.png")
REPORT_FILE = re.compile(
    r"((rotation|scale|location|joint|sweep)-(grid|curves|groups|defense)|as-trained|(detector-)?training"
    r"|obtrusiveness(-classes|-defense)?|tradeoff|stages|stealth(-defenses)?|cost|translucent|gamma|recall)(-\d+)?\.png"
    r"|(summary|pooled|tradeoff|cost|stealth|location-groups|checks)\.csv|(table[12]|leaderboard)\.(csv|md|tex)|report\.html"
)
# The files that a job of each task may write, besides its status. A number stands for any.
JOB_FILES = {
    "evaluate": {
        *(DESCRIPTION, RECORDS, HISTORY, EPOCHS, COSTS, DETECTOR, DEFENSE, "patch-0.png", "opaque-0.png"),
        *("aware-0.png", "opaque.png", "aware.png", ANNOTATIONS, DETECTIONS),
        *(EXAMPLES, f"{EXAMPLES}/0.png", f"{EXAMPLES}/stages-0.safetensors"),
    },
    "scan": {SCAN, BOXES, PASSED_OVER, PAGE, DETECTOR, DEFENSE, EPOCHS, MASKS, f"{MASKS}/row-0.png"},
    "finetune": {VICTIM, EPOCHS, ACCURACY},
    "train_detector": {DETECTOR, EPOCHS},
}
# Tells a job which sweep it belongs to.
SWEEP_VARIABLE = "PATCHSWEEP_SWEEP"


def patch_file(target: int | None, kind: str = "trained") -> str:
    return ("patch" if kind == "trained" else kind) + ("" if target is None else f"-{target}") + ".png"


def victim_note(detector: str) -> str:
    """Return the name of the hidden file that says where a saved detector's victim lies on this machine."""
    return f".{detector}.victim.json"


def is_our_json(path: Path) -> bool:
    """Other programs write files of the same names, such as status.json."""
    return re.match(rb'\{\s*"format": \d+,\s*"(id|sweep|recipe)": ', _start_of(path)) is not None


def is_output_folder(folder: Path) -> bool:
    """Say whether it is a run, a job, a report or a store entry. Up to format 4, these had no manifest."""
    header = _start_of(folder / "pooled.csv").partition(b"\n")[0].rstrip()
    is_report = header.startswith(b"job,") and header.endswith(b",test_location,metric,value,low,high,n")
    return is_report or (folder / MANIFEST).exists() or any(is_our_json(folder / n) for n in (PLAN, "entry.json"))


def _start_of(path: Path) -> bytes:
    with suppress(OSError):
        if path.is_file():
            with path.open("rb") as file:
                return file.read(1024)
    return b""
