"""What a scan leaves: scan.csv, a detector's boxes.csv, pictures, and a page."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import pandas as pd
import torch
from torch import Tensor
from torchvision.transforms.functional import to_pil_image

from patchsweep import layout
from patchsweep.data.decode import image_size
from patchsweep.data.example import Example
from patchsweep.defenses.base import Verdict
from patchsweep.evaluation.pictures import with_answer
from patchsweep.geometry.boxes import CLASS, CORNERS, FIELDS
from patchsweep.geometry.patch import to_bytes
from patchsweep.report.html import write_html
from patchsweep.report.text import write_csv
from patchsweep.victims.base import Victim

SCAN_COLUMNS = {
    **{"file": object, "prediction": object, "prediction_name": object, "score": float, "flagged": "boolean"},
    **{"recovered": object, "recovered_name": object, "mask": object},
}
TINT = torch.tensor([1, 0, 0.6]).view(3, 1, 1)
# These keep the page small; scan.csv and masks/ hold everything.
MOST_PICTURES, MOST_ROWS = 100, 1000


def tinted(image: Tensor, mask: Tensor) -> Tensor:
    return torch.where(mask, 0.4 * image + 0.6 * TINT, image)


class ScanFiles:
    def __init__(self, folder: Path, victim: Victim, *, is_defended: bool) -> None:
        self.folder, self.victim = folder, victim
        self.answers = ["prediction", "recovered"] if is_defended else ["prediction"]
        self.rows: list[dict[str, Any]] = []
        self.boxes: list[tuple] = []

    def add(self, batch: Sequence[Example], images: Tensor, verdict: Verdict) -> None:
        for index, (example, image) in enumerate(zip(batch, images, strict=True)):
            answers = {name: getattr(verdict, name)[index] for name in self.answers}
            row: dict[str, Any] = {"file": example.name}
            for name, answer in answers.items():
                classes = (answer[:, CLASS] if self.victim.finds_boxes else answer[None]).long().tolist()
                row[name] = " ".join(map(str, classes))
                row[f"{name}_name"] = ", ".join(self.victim.classes.names[number] for number in classes)
                self.boxes += self._located(example, name, answer) if self.victim.finds_boxes else []
            if verdict.score is not None and verdict.flagged is not None:
                row |= {"score": float(verdict.score[index]), "flagged": bool(verdict.flagged[index])}
            if self.victim.finds_boxes or (row.get("flagged") and verdict.mask is not None):
                masked = image if verdict.mask is None else tinted(image, verdict.mask[index])
                pairs = zip((image, masked), answers.values(), strict=False)
                row["mask"] = self._save_picture([with_answer(self.victim, *pair) for pair in pairs])
            self.rows.append(row)

    def _located(self, example: Example, name: str, boxes: Tensor) -> Iterator[tuple]:
        corners = self.victim.preprocessing.in_photograph(boxes[:, CORNERS], *image_size(example.path))
        for sides, (*_, score, index) in zip(corners.tolist(), boxes.tolist(), strict=True):
            place = [round(side, 1) for side in sides]
            yield example.name, name, *place, round(score, 4), int(index), self.victim.classes.names[int(index)]

    def _save_picture(self, panels: list[Tensor]) -> str:
        """Named by its row of scan.csv."""
        file = f"{layout.MASKS}/row-{len(self.rows) + 1}.png"
        (self.folder / layout.MASKS).mkdir(exist_ok=True)
        to_pil_image(to_bytes(torch.cat(panels, dim=2))).save(self.folder / file)
        return file

    def write(self, notes: Sequence[str], warnings: Sequence[str]) -> str:
        """Return the text for the terminal."""
        folder, table = self.folder, pd.DataFrame(self.rows, columns=list(SCAN_COLUMNS)).astype(SCAN_COLUMNS)
        write_csv(table, folder / layout.SCAN)
        if self.victim.finds_boxes:
            write_csv(pd.DataFrame(self.boxes, columns=["file", "answer", *FIELDS, "name"]), folder / layout.BOXES)
        is_screened = bool(table.flagged.notna().any())
        unscreened = f"{len(table)} images {'searched' if self.victim.finds_boxes else 'classified'}"
        headline = f"{table.flagged.sum()} of {len(table)} images flagged" if is_screened else unscreened
        ranked = table.sort_values("score", ascending=False, kind="stable")
        pictured = ranked.dropna(subset="mask")[:MOST_PICTURES].to_dict("records")
        page = write_html(
            "scan.html",
            folder,
            headline=headline,
            victim=self.victim.name,
            finds_boxes=self.victim.finds_boxes,
            notes=notes,
            warnings=warnings,
            is_screened=is_screened,
            is_defended="recovered" in self.answers,
            count=len(table),
            rows=ranked[:MOST_ROWS].to_dict("records"),
            pictures=[(folder / row["mask"], row) for row in pictured],
        )
        lines = [f"{headline}.", *notes, *(f"Warning. {warning}" for warning in warnings)]
        return "\n".join([*lines, "", f"Table: {folder / layout.SCAN}", f"Report: {page}"])
