"""What a scan leaves: scan.csv, a detector's boxes.csv, pictures, and a page."""

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd
import torch
from torch import Tensor
from torchvision.transforms.functional import to_pil_image

from patchsweep.data.example import Example
from patchsweep.defenses.base import DefenseOutput
from patchsweep.errors import some_of
from patchsweep.report.html import write_html
from patchsweep.report.text import write_csv
from patchsweep.runtime import layout
from patchsweep.transforms.boxes import CORNERS, FIELDS
from patchsweep.transforms.patch import to_bytes
from patchsweep.victims.base import Victim

SCAN_COLUMNS = {
    **{"file": object, "prediction": object, "prediction_name": object, "score": float, "flagged": "boolean"},
    **{"recovered": object, "recovered_name": object, "mask": object, "picture_score": float},
}
TINT = torch.tensor([1, 0, 0.6]).view(3, 1, 1)
# These keep the page small; scan.csv and masks/ hold everything.
MOST_PICTURES, MOST_ROWS = 100, 1000


def tinted(image: Tensor, mask: Tensor) -> Tensor:
    return torch.where(mask, 0.4 * image + 0.6 * TINT, image)


@dataclass(frozen=True)
class Finding:
    """What a scan learned of one picture. `image` is the view of it that `mask` belongs to."""

    image: Tensor
    prediction: Tensor
    recovered: Tensor
    score: float | None = None
    flagged: bool | None = None
    mask: Tensor | None = None
    picture_score: float | None = None  # The highest of all its crops, where `score` is that of the victim's.

    @staticmethod
    def of(image: Tensor, output: DefenseOutput, index: int) -> Finding:
        assert output.prediction is not None
        predictions = (output.prediction[index], output.recovered[index])
        mask = None if output.mask is None else output.mask[index]
        if output.score is None or output.flagged is None:
            return Finding(image, *predictions, mask=mask)
        score = float(output.score[index])
        return Finding(image, *predictions, score, bool(output.flagged[index]), mask, score)


class ScanFiles:
    def __init__(self, folder: Path, victim: Victim, *, is_defended: bool) -> None:
        self.folder, self.victim, self.has_boxes = folder, victim, victim.task.places_on_objects
        self.predictions = ["prediction", "recovered"] if is_defended else ["prediction"]
        self.rows: list[dict[str, Any]] = []
        self.boxes: list[tuple] = []

    def add(self, example: Example, finding: Finding) -> None:
        predictions = {name: getattr(finding, name) for name in self.predictions}
        row: dict[str, Any] = {"file": example.name}
        row |= {name: getattr(finding, name) for name in ("score", "flagged", "picture_score")}
        for name, prediction in predictions.items():
            classes = self.victim.task.class_indices(prediction)
            row[name] = " ".join(map(str, classes))
            row[f"{name}_name"] = ", ".join(self.victim.classes.names[number] for number in classes)
            self.boxes += self._located(example, name, prediction) if self.has_boxes else []
        if self.has_boxes or (finding.flagged and finding.mask is not None):
            masked = finding.image if finding.mask is None else tinted(finding.image, finding.mask)
            pairs = zip((finding.image, masked), predictions.values(), strict=False)
            row["mask"] = self._save_picture([self.victim.draw(*pair) for pair in pairs])
        self.rows.append(row)

    def _located(self, example: Example, name: str, boxes: Tensor) -> Iterator[tuple]:
        corners = self.victim.preprocessing.in_photograph(boxes[:, CORNERS], *example.size)
        for sides, (*_, score, index) in zip(corners.tolist(), boxes.tolist(), strict=True):
            place = [round(side, 1) for side in sides]
            yield example.name, name, *place, round(score, 4), int(index), self.victim.classes.names[int(index)]

    def _save_picture(self, panels: list[Tensor]) -> str:
        """Save a finding's picture, named by its row of scan.csv."""
        file = f"{layout.MASKS}/row-{len(self.rows) + 1}.png"
        (self.folder / layout.MASKS).mkdir(exist_ok=True)
        to_pil_image(to_bytes(torch.cat(panels, dim=2))).save(self.folder / file)
        return file

    def write(self, passed_over: Mapping[str, str], notes: Sequence[str], warnings: Sequence[str]) -> str:
        """Return the text for the terminal."""
        folder, table = self.folder, pd.DataFrame(self.rows, columns=list(SCAN_COLUMNS)).astype(SCAN_COLUMNS)
        write_csv(table, folder / layout.SCAN)
        if self.has_boxes:
            write_csv(pd.DataFrame(self.boxes, columns=["file", "answer", *FIELDS, "name"]), folder / layout.BOXES)
        if passed_over:
            names = [os.fsencode(name).decode(errors="backslashreplace") for name in passed_over]
            write_csv(pd.DataFrame({"file": names, "reason": passed_over.values()}), folder / layout.PASSED_OVER)
            notes = [
                *notes,
                f"Passed over: {len(names):,} ({some_of(names, 3)}). {layout.PASSED_OVER} gives the reasons.",
            ]
        is_screened = bool(table.flagged.notna().any())
        unscreened = f"{len(table)} images {'searched' if self.has_boxes else 'classified'}"
        headline = f"{table.flagged.sum()} of {len(table)} images flagged" if is_screened else unscreened
        ranked = table.sort_values("picture_score", ascending=False, kind="stable")
        pictured = ranked.dropna(subset="mask")[:MOST_PICTURES].to_dict("records")
        write_html(
            "scan.html",
            folder,
            headline=headline,
            victim=self.victim.name,
            has_boxes=self.has_boxes,
            notes=notes,
            warnings=warnings,
            is_screened=is_screened,
            is_defended="recovered" in self.predictions,
            count=len(table),
            rows=ranked[:MOST_ROWS].to_dict("records"),
            pictures=[(folder / row["mask"], row) for row in pictured],
        )
        return "\n".join([f"{headline}.", *notes, *(f"Warning. {warning}" for warning in warnings)])
