"""What a scan leaves: scan.csv, a picture for each flagged image, and a page."""

from collections.abc import Sequence
from pathlib import Path

import pandas as pd
import torch
from torch import Tensor
from torchvision.transforms.functional import to_pil_image

from patchsweep import layout
from patchsweep.geometry.patch import to_bytes
from patchsweep.report.html import write_html
from patchsweep.report.text import write_csv

SCAN_COLUMNS = {
    **{"file": object, "prediction": int, "prediction_name": object, "score": float, "flagged": "boolean"},
    **{"recovered": "Int64", "recovered_name": object, "mask": object},
}
TINT = torch.tensor([1, 0, 0.6]).view(3, 1, 1)
# These keep the page small; scan.csv and masks/ hold everything.
MOST_PICTURES, MOST_ROWS = 100, 1000


def tinted(image: Tensor, mask: Tensor) -> Tensor:
    return torch.where(mask, 0.4 * image + 0.6 * TINT, image)


def save_mask(folder: Path, row: int, image: Tensor, mask: Tensor) -> str:
    """The image as the victim saw it, beside the same with the masked region tinted. Named by its row of scan.csv."""
    file = f"{layout.MASKS}/row-{row}.png"
    (folder / layout.MASKS).mkdir(exist_ok=True)
    to_pil_image(to_bytes(torch.cat([image, tinted(image, mask)], dim=2))).save(folder / file)
    return file


def write_scan(table: pd.DataFrame, folder: Path, victim: str, notes: Sequence[str], warnings: Sequence[str]) -> str:
    """Return the text for the terminal."""
    write_csv(table, folder / layout.SCAN)
    is_screened = bool(table.flagged.notna().any())
    headline = (
        f"{table.flagged.sum()} of {len(table)} images flagged" if is_screened else f"{len(table)} images classified"
    )
    ranked = table.sort_values("score", ascending=False, kind="stable")
    page = write_html(
        "scan.html",
        folder,
        headline=headline,
        victim=victim,
        notes=notes,
        warnings=warnings,
        is_screened=is_screened,
        count=len(table),
        rows=ranked[:MOST_ROWS].to_dict("records"),
        pictures=[
            (folder / row["mask"], row) for row in ranked.dropna(subset="mask")[:MOST_PICTURES].to_dict("records")
        ],
    )
    lines = [f"{headline}.", *notes, *(f"Warning. {warning}" for warning in warnings)]
    return "\n".join([*lines, "", f"Table: {folder / layout.SCAN}", f"Report: {page}"])
